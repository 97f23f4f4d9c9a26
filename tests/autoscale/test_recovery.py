"""Running out of memory, or of disk, costs time and nothing else."""

import copy
import errno
import io
import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from memfit import Autoscaler, BudgetError
from tests.autoscale.small import Apply, batch, net
from tests.parity import assert_parity, assert_same, cross_entropy, plain_step, state_of

MESSAGES = [
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "CUDA error: out of memory",
    "[enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "Allocation on device 0 would exceed allowed memory",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "MPS backend out of memory",
]


class Failing(TorchDispatchMode):
    """Raises at some of the operator calls that really allocate, counted from zero."""

    def __init__(self, error=None, when=(), only=None):
        super().__init__()
        self.error, self.when, self.only, self.calls = error, when, only, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        real = not any(isinstance(arg, torch._subclasses.FakeTensor) for arg in args)
        allocates = not (op.is_view or op._schema.is_mutable or op.namespace == "prim")
        if (
            real
            and allocates
            and args
            and isinstance(args[0], torch.Tensor)
            and self.only in (None, op)
        ):
            self.calls += 1
            if self.calls - 1 in self.when:
                raise copy.copy(self.error)
        return op(*args, **(kwargs or {}))


def undisturbed(model, inputs, targets):
    """Two steps, so that the second has gradients to add to."""
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    plain_step(twin, cross_entropy, inputs, targets)
    return state_of(plain_step(twin, cross_entropy, inputs, targets), twin)


def disturbed(model, inputs, targets, failing, **options):
    model = copy.deepcopy(model)
    auto = Autoscaler(model, cross_entropy, **options)
    torch.manual_seed(1)
    auto.backward(inputs, targets)
    first = auto.plan
    with failing:
        loss = auto.backward(inputs, targets)
    return state_of(loss, model), first, auto.plan


def untraceable():
    return Apply(lambda x, m: x - x[x > 0].mean())


@pytest.mark.parametrize(
    ("layer", "options"),
    [(nn.Tanh, {}), (nn.Tanh, {"micro_batch": 3}), (nn.Tanh, {"bands": 2}), (untraceable, {})],
    ids=["plain", "staged", "bands", "in part"],
)
@pytest.mark.usefixtures("device")
def test_an_error_at_any_point_gives_the_undisturbed_step(layer, options):
    model, (inputs, targets) = net(nn.Dropout(0.3), layer()), batch()
    expected, counter = undisturbed(model, inputs, targets), Failing()
    disturbed(model, inputs, targets, counter, **options)
    assert counter.calls > 20
    for point in range(0, counter.calls, 1 + counter.calls // 25):
        failing = Failing(torch.OutOfMemoryError("out of memory"), {point})
        assert_same(disturbed(model, inputs, targets, failing, **options)[0], expected)
        assert failing.calls > point


CONVOLUTION_BACKWARD = torch.ops.aten.convolution_backward.default


@pytest.mark.parametrize("error", [*map(RuntimeError, MESSAGES), MemoryError()], ids=str)
@pytest.mark.usefixtures("device")
def test_each_form_of_the_error_leads_to_a_smaller_plan(error, caplog):
    model, (inputs, targets) = net(), batch(side=64)
    state, first, second = disturbed(
        model, inputs, targets, Failing(error, {1}, CONVOLUTION_BACKWARD)
    )
    assert_same(state, undisturbed(model, inputs, targets))
    assert second.peak_bytes < first.peak_bytes
    assert "Out of memory" in caplog.text


@pytest.mark.usefixtures("device")
def test_other_errors_pass_through_unchanged_and_untried():
    failing = Failing(
        RuntimeError("mat1 and mat2 shapes cannot be multiplied"), {0}, CONVOLUTION_BACKWARD
    )
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes cannot be multiplied$"):
        disturbed(net(), *batch(), failing)
    assert failing.calls == 1


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}, {"budget": "1KB"}], ids=str)
def test_a_fault_in_the_model_is_shown_as_torch_words_it(options):
    with pytest.raises(RuntimeError, match="to have 7 channels, but got 6"):
        Autoscaler(net(nn.Conv2d(7, 6, 1)), cross_entropy, **options).backward(*batch())


@pytest.mark.usefixtures("device")
def test_memory_that_never_suffices_ends_in_a_budget_error():
    model = net()
    before = state_of(None, model)
    failing = Failing(RuntimeError(MESSAGES[0]), range(10**6), CONVOLUTION_BACKWARD)
    with pytest.raises(BudgetError, match="even under the smallest plan"), failing:
        Autoscaler(model, cross_entropy).backward(*batch())
    assert_same(state_of(None, model), before)


class FullDisk(io.BytesIO):
    def write(self, data):
        if self.tell() + len(data) > 20_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)


@pytest.mark.parametrize("layer", [nn.Tanh, untraceable])
def test_a_full_disk_switches_offload_off(layer, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: FullDisk())
    plan = assert_parity(
        net(layer()), cross_entropy, *batch(24, side=16), steps=2, budget="min"
    ).plan
    assert plan.offloaded_bytes == 0
    assert caplog.text.count("No space left on device") == 1


def test_the_scratch_file_has_no_name_that_could_outlive_the_process(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    auto = assert_parity(net(), cross_entropy, *batch(24, side=16), budget="min")
    assert auto.plan.offloaded_bytes
    assert list(tmp_path.iterdir()) == [] or sys.platform == "win32"
