"""Rewrites for speed leave the step as it is, also in float32, which has kernels of its own."""

import copy
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from memfit import Autoscaler
from memfit.autoscale.device.hardware import CPU
from memfit.autoscale.ops.batch_norm import bn_gradient_sums
from tests.autoscale.small import Apply, batch, net
from tests.parity import assert_parity, assert_same, cross_entropy, plain_step, state_of


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.channels_last, self.strided_channels_last = set(), [], False
        self.masked_widths, self.masked_slices = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        if op is torch.ops.aten.threshold_backward.default:
            self.masked_widths.add(args[1].shape[-1])
            self.masked_slices.add(args[0].stride(-1) > args[0].shape[1])
        if op is torch.ops.aten.convolution.default:
            self.channels_last.append(args[0].stride(1) == 1)
            self.strided_channels_last |= self.channels_last[-1] and max(args[3]) > 1
        return op(*args, **(kwargs or {}))


def calls_of(auto, *data):
    auto.prepare(*data)
    with Calls() as calls:
        auto.backward(*data)
    return calls


def between_convolutions(*layers):
    """With enough of them for channels-last to pay."""
    convolutions = [nn.Conv2d(6, 6, 3, padding=1) for _ in range(6)]
    return net(*convolutions[:3], *layers, *convolutions[3:])


def up(mode="nearest"):
    return nn.Upsample((8, 12), mode=mode)


def skip(x, m):
    return torch.cat([x[:, :2], F.interpolate(F.avg_pool2d(x[:, 2:], 2), x.shape[2:])], 1)


LAYERS = {
    "strided 1x1": lambda: [nn.Conv2d(6, 6, 1, 2), up()],
    "strided 1x1, wide": lambda: [nn.Conv2d(6, 32, 1), nn.Conv2d(32, 6, 1, 2), up()],
    "strided 3x3": lambda: [nn.Conv2d(6, 6, 3, 2), up("bilinear")],
    "depthwise": lambda: [nn.Conv2d(6, 6, 3, padding=1, groups=6)],
    "grouped": lambda: [nn.Conv2d(6, 6, 3, padding=1, groups=2)],
    "dilated": lambda: [nn.Conv2d(6, 6, 3, padding=2, dilation=2)],
    "transposed": lambda: [nn.MaxPool2d(2), nn.ConvTranspose2d(6, 6, 2, 2)],
    "one channel": lambda: [nn.Conv2d(6, 1, 1), nn.BatchNorm2d(1), nn.Conv2d(1, 6, 1)],
    "one row": lambda: [nn.AvgPool2d((8, 1)), nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), up()],
    "one column": lambda: [nn.AvgPool2d((1, 12)), nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), up()],
    "slices": lambda: [Apply(skip), nn.BatchNorm2d(6)],
    "gate": lambda: [Apply(lambda x, m: x * x.mean((2, 3), keepdim=True).sigmoid())],
    "dropout": lambda: [nn.Dropout(0.3)],
    "group norm": lambda: [nn.GroupNorm(2, 6)],
    "frozen": lambda: [nn.Conv2d(6, 6, 1).requires_grad_(False), nn.BatchNorm2d(6).eval()],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_channels_last_gives_the_plain_step(name):
    torch.manual_seed(0)
    model, (images, masks) = between_convolutions(*LAYERS[name]()), batch()
    auto = assert_parity(model, cross_entropy, images, masks, micro_batch=2)
    assert (sum(calls_of(auto, images, masks).channels_last) > 6) == bool(CPU.channels_last_ranks)

    model.float().zero_grad()
    twin, images = copy.deepcopy(model), images.float()
    torch.manual_seed(0)
    expected = state_of(plain_step(twin, cross_entropy, images, masks), twin)
    torch.manual_seed(0)
    loss = Autoscaler(model, cross_entropy, micro_batch=2).backward(images, masks)
    assert_same(state_of(loss, model), expected, 1e-4)
    assert all(p.grad.stride() == p.stride() for p in model.parameters() if p.requires_grad)


def test_the_faulty_strided_kernel_is_avoided():
    model = between_convolutions(*LAYERS["strided 1x1"]())
    auto = Autoscaler(model, cross_entropy, micro_batch=5, checkpointing=True)
    assert not calls_of(auto, *batch()).strided_channels_last


@pytest.mark.skipif(not CPU.channels_last_ranks, reason="channels-last is used on x86 only")
@pytest.mark.parametrize(("width", "converted"), [(6, True), (128, False)])
def test_the_layout_stays_where_arithmetic_outweighs_the_copies(width, converted, monkeypatch):
    monkeypatch.setitem(vars(CPU), "channels_last_below", 30)
    wide = [nn.Conv2d(width, width, 3, padding=1) for _ in range(3)]
    model = between_convolutions(nn.Conv2d(6, width, 1), *wide, nn.Conv2d(width, 6, 1))
    auto = assert_parity(model, cross_entropy, *batch(), micro_batch=2)
    assert any(calls_of(auto, *batch()).channels_last) == converted


@pytest.mark.skipif(not CPU.channels_last_ranks, reason="channels-last is used on x86 only")
@pytest.mark.parametrize(("side", "converted"), [(8, True), (10, False)])
def test_the_layout_stays_where_the_maps_are_large(side, converted, monkeypatch):
    monkeypatch.setitem(vars(CPU), "channels_last_pixels", 8 * 12)
    auto = Autoscaler(between_convolutions(), cross_entropy, micro_batch=2)
    assert any(calls_of(auto, *batch(side=side)).channels_last) == converted


def test_the_layout_stays_where_every_map_would_be_converted():
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(6, 6, 3, 1, 1), nn.GroupNorm(2, 6))]
    auto = Autoscaler(net(*layers), cross_entropy, micro_batch=2)
    assert not any(calls_of(auto, *batch()).channels_last)


def test_an_activation_is_fused_unless_its_input_is_read_again():
    fused = assert_parity(net(nn.ReLU()), cross_entropy, *batch(), micro_batch=2)
    assert "relu" not in calls_of(fused, *batch()).names
    model = net(Apply(None))
    model[2].forward = lambda x: x.relu() + x
    apart = assert_parity(model, cross_entropy, *batch(), micro_batch=2)
    assert "relu" in calls_of(apart, *batch()).names


def pooled_and_read_again(x):
    return F.max_pool2d(x, 2) + F.avg_pool2d(x, 2)


POOLS = {
    "plain": lambda x: F.max_pool2d(x.relu(), 2),
    "overlapping": lambda x: F.max_pool2d(x.relu_(), 3, 2, 1, ceil_mode=True),
    "dilated": lambda x: F.max_pool2d(x.relu(), 2, 1, dilation=3),
    "changed in place": lambda x: F.max_pool2d(x.relu(), 2).sub_(1),
    "3-D": lambda x: F.max_pool3d(x[:, None].relu(), (1, 2, 2))[:, 0],
    "read again": lambda x: pooled_and_read_again(x.relu()),
    "shifted between": lambda x: F.max_pool2d(x.relu() - 1, 2),
}


@pytest.mark.parametrize("name", POOLS)
def test_maxima_stand_in_for_a_relu_that_only_a_max_pool_reads(name):
    model = between_convolutions(Apply(lambda x, m: POOLS[name](x)), up())
    auto = assert_parity(model, cross_entropy, *batch(), budget="min")
    masked_when_pooled = min(calls_of(auto, *batch()).masked_widths) < 12
    assert masked_when_pooled == (name not in ("read again", "shifted between"))


ENLARGEMENTS = {
    "fourfold": dict(scale_factor=4),
    "by a rounded scale": dict(scale_factor=2.9),
    "to a size": dict(size=(19, 37)),
    "corner to corner": dict(size=(15, 45), align_corners=True),
}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("name", ENLARGEMENTS)
def test_blending_rows_enlarges_as_torch_does(name, bands):
    model = nn.Sequential(net(), nn.Upsample(mode="bilinear", **ENLARGEMENTS[name]))
    images, _ = batch()
    target = torch.randn_like(model(images))
    auto = assert_parity(model, F.mse_loss, images, target, micro_batch=2, bands=bands)
    assert not any("upsample" in name for name in calls_of(auto, images, target).names)


@pytest.mark.parametrize("shape", [(2, 6, 4, 8), (1, 7, 3, 2), (3, 5, 3, 3), (2, 12, 2, 4, 3)])
@pytest.mark.parametrize("is_a_slice", [False, True])
def test_batch_norms_sums_over_pixels_abreast(shape, is_a_slice):
    x, grad = (torch.randn(shape).double().movedim(1, -1).contiguous().movedim(-1, 1) for _ in "ab")
    grad = torch.cat([grad, grad], 1)[:, : shape[1]] if is_a_slice else grad
    mean, invstd = torch.rand(2, shape[1]).double()
    normalised = (x.movedim(1, -1) - mean) * invstd
    sums = [(grad.movedim(1, -1) * each).flatten(0, -2).sum(0) for each in (normalised, 1)]
    torch.testing.assert_close(list(bn_gradient_sums(grad, x, mean, invstd)), sums)


@pytest.mark.skipif(not CPU.channels_last_ranks, reason="channels-last is used on x86 only")
@pytest.mark.parametrize("bands", [1, 3])
def test_a_slice_of_a_few_channels_is_copied_before_elementwise_work(bands):
    own = nn.Sequential(nn.Conv2d(6, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU())
    joined = Apply(None, own=own)
    joined.forward = MethodType(lambda self, x: torch.cat([x, self.own(x)], 1), joined)
    model = between_convolutions(joined, nn.Conv2d(11, 6, 1))
    auto = assert_parity(model, cross_entropy, *batch(), micro_batch=2, bands=bands)
    assert calls_of(auto, *batch()).masked_slices == {False}
