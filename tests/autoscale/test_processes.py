"""Two processes over loopback take the step of their joint batch, or stop together."""

import copy
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from memfit import Autoscaler, BudgetError
from memfit.autoscale.device.group import Group, Replicated
from memfit.autoscale.state.step import own_loss
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_losses import GATHERED, SPLIT
from tests.autoscale.test_operators import ACROSS_SAMPLES, LAYERS
from tests.autoscale.test_own_loss import Detector, scenes
from tests.autoscale.test_recovery import CONVOLUTION_BACKWARD, Failing
from tests.forks import process_context
from tests.parity import assert_same, cross_entropy, descend, plain_step, seed_everything, state_of


def join(rank, file):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", file.as_uri(), timedelta(seconds=60), 2, rank)


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    """Calls `function(rank, *args)` in each process, and returns the futures."""
    file, context = tmp_path_factory.mktemp("group") / "store", process_context(__name__)
    with ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, join, (rank, file)))
            for rank in (0, 1)
        ]
        yield lambda function, *args: [
            pool.submit(function, rank, *args) for rank, pool in enumerate(pools)
        ]


def results(futures):
    return [future.result() for future in futures]


def part(rank, tensors, first=3):
    return [tensor[first:] if rank else tensor[:first] for tensor in tensors]


def check_parity(rank, model, loss_fn, data, first=3, disturbance=None, **options):
    twins = copy.deepcopy((model, loss_fn))
    auto = Autoscaler(DistributedDataParallel(model), loss_fn, **options)
    for step in range(2):
        seed_everything(step)
        expected = state_of(plain_step(*twins, *data), *twins)
        seed_everything(step + 100 * rank)  # The first process's generator decides.
        with (step and disturbance) or nullcontext():
            actual = state_of(auto.backward(*part(rank, data, first)), model, loss_fn)
        assert_same(actual, expected | ({"generator": actual["generator"]} if rank else {}))
        descend(*twins, model, loss_fn)
    return auto.plan


def with_layers(rank, names):
    for name in names:
        seed_everything(0)
        layers = LAYERS[name]() if name in LAYERS else [Apply(ACROSS_SAMPLES[name])]
        plan = check_parity(rank, net(*layers), cross_entropy, batch(), micro_batch=2)
    return plan


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [[name for name in LAYERS if "Sync" not in name][::4], list(ACROSS_SAMPLES)],
    ids=["split", "whole"],
)
def test_layers(on_both, names):
    first, second = results(on_both(with_layers, names))
    assert first == second
    assert (first.batch_size, first.processes, first.exact) == (5, 2, True)


def with_losses(rank):
    for build in (SPLIT | GATHERED).values():
        seed_everything(0)
        plan = check_parity(rank, net(nn.Dropout(0.3)), build(), batch(), first=4)
    return plan


@pytest.mark.slow
def test_losses_with_dropout_and_a_share_of_one_sample(on_both):
    assert "runs eagerly" in results(on_both(with_losses))[0].notes[0]


def smallest(rank):
    seed_everything(0)
    return check_parity(rank, net(), cross_entropy, batch(47, side=16), first=23, budget="min")


def test_offload(on_both):
    assert all(plan.offloaded_bytes for plan in results(on_both(smallest)))


def in_bands(rank):
    seed_everything(0)
    layers = nn.GroupNorm(2, 6), nn.Dropout(0.2), Apply(lambda x, m: x * x.mean((2, 3), True))
    data = batch(3, side=16)
    return check_parity(rank, net(*layers), cross_entropy, data, first=1, bands=3, budget="min")


def test_bands(on_both):
    assert [(plan.bands, plan.notes) for plan in results(on_both(in_bands))] == [(3, ())] * 2


def short_of_memory(rank, name, call):
    seed_everything(0)
    operator = getattr(torch.ops.aten, name).default
    failing = Failing(RuntimeError("CUDA out of memory"), [call] * rank, operator)
    data = batch(12, side=16)
    return check_parity(rank, net(nn.Dropout(0.3)), cross_entropy, data, 6, failing), failing.calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("convolution", 0),
        ("new_zeros", 1),
        ("convolution_backward", 1),
        ("any", 0),
    ],
    ids=["forward", "pooling", "backward", "after the last pool"],
)
def test_both_retry_when_one_runs_out_of_memory(on_both, name, call):
    (first, _), (second, calls) = results(on_both(short_of_memory, name, call))
    assert calls > call
    assert first == second
    assert first.micro_batch < 6


def stopping(rank, fault):
    seed_everything(0)
    model = net()
    data = part(rank, batch(side=8 + 4 * rank * (fault == "shape")))
    weight = 1 + rank * (fault == "constant")
    auto = Autoscaler(DistributedDataParallel(model), lambda x, y: weight * cross_entropy(x, y))
    error = {"error": KeyError("a fault"), "memory": RuntimeError("CUDA out of memory")}.get(fault)
    with Failing(error, range(10**6 * rank * bool(error)), CONVOLUTION_BACKWARD):
        auto.backward(*data)


@pytest.mark.parametrize(
    ("fault", "kinds", "words"),
    [
        ("error", (RuntimeError, KeyError), "a fault"),
        ("memory", (BudgetError, BudgetError), "even under the smallest plan"),
        ("shape", (RuntimeError, RuntimeError), "do not join into one"),
        ("constant", (RuntimeError, RuntimeError), "differs between the processes"),
    ],
)
def test_both_stop(on_both, fault, kinds, words):
    for future, kind in zip(on_both(stopping, fault), kinds, strict=True):
        with pytest.raises(kind, match=words):
            future.result()


def with_a_nan(rank):
    seed_everything(0)
    model, (inputs, targets) = net(), batch()
    inputs[4, 0, 0, 0] = torch.nan
    auto = Autoscaler(DistributedDataParallel(model), cross_entropy)
    auto.backward(*part(rank, (inputs, targets)))
    return auto.skipped, model[0].weight.grad, int(model[1].num_batches_tracked)


def test_a_nan_in_one_share_skips_the_step_everywhere(on_both):
    assert results(on_both(with_a_nan)) == [(True, None, 0)] * 2


def synchronised_with_input_gradients(rank):
    seed_everything(0)
    plain, (inputs, targets) = net(), batch()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    own, own_targets = part(rank, (inputs.clone(), targets))
    auto = Autoscaler(Replicated(model, Group()), cross_entropy)
    actual = state_of(auto.backward(own.requires_grad_(), own_targets), model)
    expected = state_of(plain_step(plain, cross_entropy, inputs.requires_grad_(), targets), plain)
    assert_same(actual | {"x": own.grad}, expected | {"x": part(rank, [inputs.grad])[0]})
    return auto.plan.exact


def test_sync_batch_norm_and_input_gradients(on_both):
    assert all(results(on_both(synchronised_with_input_gradients)))


def averaged(rank):
    seed_everything(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 1), Apply(lambda x, m: x * (x[x > 0].sum() > 0))).double()
    twin, inputs, loss_fn = copy.deepcopy(model), batch(16, side=32)[0], nn.MSELoss()
    data = inputs, inputs.repeat(1, 2, 1, 1)
    shared = DistributedDataParallel(model)
    least = Autoscaler(shared, loss_fn, budget="min").prepare(*part(rank, data, 9)).peak_bytes
    auto = Autoscaler(shared, loss_fn, budget=least - 10**6, exact=False)
    actual = state_of(auto.backward(*part(rank, data, 9)), model)
    assert_same(actual, state_of(plain_step(twin, loss_fn, *data), twin))
    return auto.plan.exact


def detecting(rank):
    seed_everything(0)
    model = Detector()
    twin, auto = copy.deepcopy(model), Autoscaler(DistributedDataParallel(model), micro_batch=2)
    for step in range(4):
        given = scenes(step)[0]
        own = tuple(items[5:] if rank else items[:5] for items in given)
        actual = state_of(auto.backward(own), model)
        assert_same(actual, state_of(plain_step(twin, own_loss, given, None), twin))
    return auto.plan.batch_size, auto.plan.micro_batch, model.calls


@pytest.mark.slow
def test_a_detector_on_lists_of_images(on_both):
    assert results(on_both(detecting)) == [(8, 2, 4)] * 2


def test_plain_data_parallelism_is_on_request_and_labelled(on_both):
    assert results(on_both(averaged)) == [False, False]
