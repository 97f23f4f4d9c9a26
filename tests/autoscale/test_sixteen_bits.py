"""The kernels that are chosen for 16 bits lose no more than torch's own, and move few bytes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler, wrap
from memfit.autoscale.estimate import CudaEstimator, fake_gpu
from memfit.autoscale.passes import resizing
from tests.replay import planned, replay


def gradients(model):
    return torch.cat([weight.grad.double().cpu().flatten() for weight in model.parameters()])


def assert_as_close_as_the_plain_step(model, x, y, **options):
    true, plain = copy.deepcopy(model).double(), copy.deepcopy(model)
    F.mse_loss(true(x.double()), y.double()).backward()
    with torch.autocast("cpu"):
        F.mse_loss(plain(x), y).backward()
    Autoscaler(model, F.mse_loss, precision="bf16", **options).backward(x, y)
    ours, theirs = ((gradients(each) - gradients(true)).norm() for each in (model, plain))
    assert ours < 2 * theirs < 0.2 * gradients(true).norm()


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resizing_by_blends(layout, align_corners, bands, monkeypatch):
    calls, resized = [], resizing._resized
    monkeypatch.setattr(resizing, "_resized", lambda *a, **k: calls.append(1) or resized(*a, **k))
    resize = nn.Upsample((27, 41), mode="bilinear", align_corners=align_corners)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), resize).to(memory_format=layout)
    x, y = torch.randn(3, 3, 9, 12), torch.randn(3, 4, 27, 41).contiguous(memory_format=layout)
    assert_as_close_as_the_plain_step(model, x, y, micro_batch=2, bands=bands)
    assert bool(calls) == (layout == torch.contiguous_format)


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("channels", [5, 12, 32])
def test_batch_norm_in_channels_last_far_from_zero(channels, bands):
    layers = nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.Tanh()
    model = nn.Sequential(*layers, nn.Conv2d(channels, 2, 1)).to(memory_format=torch.channels_last)
    x, y = torch.randn(3, 3, 12, 10) + 1, torch.randn(3, 2, 12, 10)
    assert_as_close_as_the_plain_step(model, x, y, micro_batch=2, bands=bands)


def with_instance_norm(affine=True):
    first, last = nn.Conv3d(1, 8, 3, padding=1, bias=False), nn.Conv3d(8, 2, 1)
    return nn.Sequential(first, nn.InstanceNorm3d(8, affine=affine), nn.Tanh(), last)


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("affine", [True, False])
def test_instance_norm_far_from_zero(affine, bands):
    x, y = torch.randn(3, 1, 12, 6, 6) + 3, torch.randn(3, 2, 12, 6, 6)
    assert_as_close_as_the_plain_step(with_instance_norm(affine), x, y, micro_batch=2, bands=bands)


def test_a_gradient_through_instance_norm_can_be_differentiated(gpu):
    model, x = with_instance_norm().double().to(gpu), torch.randn(2, 1, 4, 4, 4).double().to(gpu)
    twin = copy.deepcopy(model)
    for each in (wrap(model, micro_batch=1), twin):
        own = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(each(own).square().sum(), own, create_graph=True)
        slope.square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-9, atol=1e-9)


@pytest.mark.skipif(not fake_gpu.is_possible(), reason="this torch cannot fake a GPU")
@pytest.mark.parametrize("bands", [1, 4])
@pytest.mark.parametrize("norm", [nn.InstanceNorm3d, nn.BatchNorm3d])
def test_a_norm_moves_no_more_bytes_on_cuda_than_torchs_own(norm, bands):
    from benchmarks.cards import Priced  # It needs more than the library does.

    def moved(*layers):
        model = nn.Sequential(nn.Conv3d(1, 64, 1), *layers, nn.Conv3d(64, 1, 1))
        options = dict(budget="1TB", precision="fp16", micro_batch=1, bands=bands)
        replay(planned(CudaEstimator(model, F.mse_loss, **options), x, x), work := Priced())
        return work.moved.total()

    x = torch.zeros(2, 1, 64, 64, 64)
    # Torch's moves 6 bytes an element forwards, and 10 backwards.
    assert moved(norm(64, affine=True)) - moved() < 17 * 64 * x.numel()
