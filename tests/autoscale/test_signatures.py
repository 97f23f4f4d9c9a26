"""Shape inference by shortcut gives FakeTensorMode's result, or for a view the real one."""

import random

import pytest
import torch
from torch.nn import functional as F

from memfit import Autoscaler
from memfit.autoscale.capture import signature as inference
from memfit.autoscale.capture.shadow import Meta, interned
from memfit.autoscale.capture.signature import Signatures
from memfit.autoscale.device.hardware import CPU
from memfit.autoscale.estimate import fake_gpu
from memfit.models import FCHarDNet70

aten = torch.ops.aten
SIZES = 2, 3, 4, 5, 7, 15, 16, 18, 40, 200
PATTERNS = 8
LAYOUTS = (
    *[lambda x: x] * 4,
    lambda x: x.movedim(1 % x.ndim, -1).contiguous().movedim(-1, 1 % x.ndim),
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: torch.cat([x, x], 1 % x.ndim).narrow(1 % x.ndim, 1, x.shape[1 % x.ndim]),
    lambda x: torch.cat([x, x], -1)[..., ::2],
    lambda x: x[:1].expand(x.shape),
)


def calls(sizes, choices):
    """Yield calls whose pattern comes from `choices`. In a few, the sizes do not match."""
    pool = [1, *sizes.sample(SIZES, 7)]
    n, c, h, w, k = (choices.choice(pool) for _ in range(5))

    def mostly(size):
        return size if choices.random() > 0.02 else choices.choice(pool)

    dtype = choices.choice([torch.float32, torch.float32, torch.bfloat16])

    def t(*shape, dtype=dtype):
        shape = list(map(mostly, shape))
        return choices.choice(LAYOUTS)(torch.empty(shape, dtype=dtype, device="meta"))

    def v(size):
        return torch.empty(mostly(size), dtype=dtype, device="meta")

    x, g, y = t(n, c, h, w), t(n, c, h, w), t(n, k, h, w)
    kernel, stride, groups = choices.choice([(1, 1, 1), (3, 1, 1), (3, 2, 1), (1, 1, 2)])
    weight = t(k, max(1, c // groups), kernel, kernel)
    settings = [stride] * 2, [0, 1], [1, 1], False, [0, 0], groups
    yield aten.convolution.default, (x, weight, choices.choice([None, v(k)]), *settings)
    yield aten.convolution_backward.default, (y, x, weight, [0], *settings, [True, True, False])
    training = choices.random() < 0.7
    yield aten.native_batch_norm.default, (x, v(c), v(c), v(c), v(c), training, 0.1, 1e-5)
    statistics = [v(c) for _ in range(5)]
    yield aten.native_batch_norm_backward.default, (g, x, *statistics, True, 1e-5, [True] * 3)
    yield aten.native_layer_norm.default, (x, [w], v(w), v(w), 1e-5)
    moments = t(n, c, h, 1), t(n, c, h, 1)
    yield aten.native_layer_norm_backward.default, (g, x, [w], *moments, v(w), v(w), [True] * 3)
    yield aten.add.Tensor, (x, g)
    yield aten.mul.Tensor, (t(c, 1, 1, dtype=torch.float32), g)
    yield aten.add_.Tensor, (x, g)
    yield aten.threshold_backward.default, (g, x, 0)
    yield aten.clone.default, (x,)
    yield aten._to_copy.default, (x,)
    yield aten.cat.default, ([x, y], 1)
    yield aten.roll.default, (x, [3, -2], [2, 3])
    yield aten.sum.dim_IntList, (x, [0, 2], True)
    yield aten._log_softmax.default, (x, 1, False)
    yield aten._softmax_backward_data.default, (g, x, -1, dtype)
    yield aten.addmm.default, (v(k), t(h, c), t(c, k))
    yield aten.bmm.default, (t(n, h, c), t(n, c, k))
    yield aten.upsample_bilinear2d.default, (x, [k, 2 * w], False)
    yield aten.upsample_nearest2d.default, (x, [k, 2 * w])
    yield aten.upsample_bilinear2d_backward.default, (g, [h, w], [n, c, k, k], False)
    yield aten.slice_backward.default, (g, [n, c, h + k, w], 2, 1, h + 1, 1)


def inferred(signatures, op, args, device):
    tensors = []
    key = inference.key_of(args, tensors)
    layouts = ((tuple(x.shape), x.stride(), x.storage_offset(), x.dtype) for x in tensors)
    operands = tuple(interned(*layout, device, False) for layout in layouts)
    return signatures.add((op, key, operands), op, args, {}, operands, "")


def count_inferences(monkeypatch):
    """Return a list that gets the operator of each call that runs on fake or meta tensors."""
    ops, infer = [], Signatures._note_results

    def counted(self, signature, shapes):
        ops.append(signature.op)
        infer(self, signature, shapes)

    monkeypatch.setattr(Signatures, "_note_results", counted)
    return ops


@pytest.mark.parametrize("device", [torch.device("cpu"), fake_gpu.DEVICE], ids=str)
def test_a_known_pattern_gives_the_results_and_refusals_of_fake_tensors(device, monkeypatch):
    if device.type == "cuda" and not fake_gpu.is_possible():
        pytest.skip("this build of torch has no fake CUDA tensors")
    inferences = count_inferences(monkeypatch)
    learning, sizes, reused, refused, every = Signatures(CPU), random.Random(0), set(), 0, set()
    for trial in range(4 * PATTERNS):
        for op, args in calls(sizes, random.Random(trial // 4)):
            inferences.clear()
            found = inferred(learning, op, args, device)
            every.add(op)
            refused += bool(found.refusal)
            if not inferences:
                reused.add(op)
                expected = inferred(Signatures(CPU), op, args, device)
                assert (expected.refusal, expected.container) == (None, found.container), found
                assert found.results == expected.results, found
    assert reused == every
    assert refused > 0


@pytest.mark.parametrize("layout", LAYOUTS[3:])
def test_a_common_view_has_the_layout_or_the_refusal_of_the_real_one(layout):
    x = layout(torch.empty(1, 6, 4, 5))
    for op, *args in (
        (aten.view.default, [1, 6, 20]),
        (aten._unsafe_view.default, [24, 1, 5]),
        (aten.slice.Tensor, 2, 1, 3),
        (aten.select.int, 1, 6),
        (aten.select.int, 1, 5),
        (aten.permute.default, [0, 2, 3, 1]),
        (aten.expand.default, [3, 6, 4, 5]),
        (aten.unsqueeze.default, 2),
    ):
        found = inferred(Signatures(CPU), op, (x, *args), fake_gpu.DEVICE)
        try:
            real = op(x, *args)
        except (RuntimeError, IndexError):
            assert found.refusal
            continue
        (meta,), ((step,),) = found.results, found.views
        assert isinstance(meta, Meta)
        assert (meta.shape, meta.strides) == (real.shape, real.stride())
        assert meta.offset == real.storage_offset()
        assert meta.device == step.output.device == fake_gpu.DEVICE


def test_a_new_image_size_infers_almost_nothing_on_fake_tensors(monkeypatch):
    def prepare(side):
        auto.prepare(torch.empty(2, 3, side, side), torch.zeros(2, side, side, dtype=torch.int64))

    auto = Autoscaler(FCHarDNet70(19), F.cross_entropy, budget="100GB")
    inferences = count_inferences(monkeypatch)
    prepare(352)
    first = len([op for op in inferences if not op.is_view])
    inferences.clear()
    prepare(416)
    assert len([op for op in inferences if not op.is_view]) < first / 2
    assert aten.native_batch_norm.default not in inferences
