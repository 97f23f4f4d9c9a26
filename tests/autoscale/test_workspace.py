"""The memory that the rules allow inside a call, against what the system counts."""

import sys
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.gauge import FOR_MEMORY, HostGauge
from benchmarks.measure import in_fresh_process
from benchmarks.verdict.constants import Workspaces
from memfit import Autoscaler
from memfit.autoscale.device.hardware import CPU, MB
from memfit.autoscale.ir.graph import aten
from memfit.autoscale.ops.batch_norm import bn_input_gradient, bn_moments

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's high-water mark")
NARROW = torch.bfloat16, torch.float16
LAYOUTS = torch.contiguous_format, torch.channels_last


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("of_weight", "samples"), [(True, 2), (False, 1)])
def test_the_gradient_of_a_1_by_1_convolution_stays_within_its_workspace(
    threads, layout, of_weight, samples, request
):
    """A sample is past the size from which glibc returns what is freed."""
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    grad, x = (
        torch.ones(samples, c, 128, 128).contiguous(memory_format=layout) for c in (16, 1024)
    )
    settings = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, of_weight, False]
    op, args = aten.convolution_backward.default, (grad, x, torch.ones(16, 1024, 1, 1), *settings)
    op(*args)
    gauge = HostGauge()
    gauge.start()
    with Workspaces(gauge, CPU) as watch:
        op(*args)
    call = watch.worst["convolution_backward"]
    measured, allowed = call["measured"], call["predicted"]
    assert measured <= allowed + 8 * MB
    if layout == torch.channels_last:
        assert allowed <= x[0].nbytes * (threads == 1) + MB


def excess_of_each_layer():
    """Return the bytes that calls take beyond their rules, where that is over a megabyte."""
    layers = {
        "3 x 3": (nn.Conv2d(16, 16, 3, padding=1), 16, 192),
        "1 x 1": (nn.Conv2d(128, 32, 1), 128, 128),
        "one class": (nn.Conv2d(16, 1, 1), 16, 256),
        "transposed": (nn.ConvTranspose2d(16, 16, 2, 2), 16, 128),
        "resize": (nn.Upsample(scale_factor=2, mode="bilinear"), 512, 32),
        "mean": (nn.AdaptiveAvgPool2d(1), 16, 256),
        "float32 weight": (lambda x: x * torch.ones(16, 1, 1), 16, 256),
    }
    gauge, excess = HostGauge(), {}
    gauge.start()
    for dtype, layout, name in product(NARROW, LAYOUTS, layers):
        layer, channels, side = layers[name]
        layer = layer.to(dtype) if isinstance(layer, nn.Module) else layer
        x = torch.ones(1, channels, side, side, dtype=dtype).contiguous(memory_format=layout)
        for _ in range(2):  # The first pass generates the kernels.
            with Workspaces(gauge, CPU) as watch:
                y = layer(x.requires_grad_())
                y.backward(y.detach())
        for op, call in watch.worst.items():
            if call["measured"] > call["predicted"] + MB:
                excess[dtype, layout, name, op] = call
    return excess


def peaks_of_16_bit_steps():
    """Return the measured and the predicted peak, with BatchNorm and with GroupNorm in bands."""
    peaks = []
    for norm, bands in ((partial(nn.BatchNorm2d, 32), 1), (partial(nn.GroupNorm, 4, 32), 2)):
        model = nn.Sequential(nn.Conv2d(3, 32, 1), norm(), nn.ReLU(), nn.Conv2d(32, 3, 1))
        options = dict(micro_batch=1, bands=bands, checkpointing=False, offload=False)
        auto, gauge = Autoscaler(model, F.mse_loss, precision="bf16", **options), HostGauge()
        x = torch.randn(2, 3, 384, 384)
        auto.backward(x, x)
        gauge.start()
        auto.backward(x, x)
        peaks.append((gauge.peak(), auto.plan.peak_bytes))
    return peaks


def kept_by_linear_layers():
    """Return what a step through layers of many sizes leaves behind in the libraries' caches."""
    model = nn.Sequential(*(nn.Linear(size, size + 8) for size in range(64, 160, 8)))
    auto, gauge = Autoscaler(model, F.mse_loss, precision="bf16", micro_batch=1), HostGauge()
    batch = torch.randn(2, 256, 64), torch.randn(2, 256, 160)
    auto.prepare(*batch)
    gauge.start()
    auto.backward(*batch)
    return gauge.live()


def in_16_bits():
    return excess_of_each_layer(), peaks_of_16_bit_steps(), kept_by_linear_layers()


@on_linux
def test_16_bit_calls_and_steps_stay_within_what_is_predicted():
    excess, peaks, kept = in_fresh_process(FOR_MEMORY, in_16_bits)
    assert not excess
    assert all(measured <= predicted for measured, predicted in peaks), peaks
    assert peaks[0][1] <= 1.1 * peaks[0][0]
    assert kept < 8 * MB


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", NARROW)
def test_batch_norm_in_16_bits_computes_in_float32_and_rounds_once(dtype, layout):
    """The maps are cut into several slices, the last of them shorter."""
    x, grad = (torch.randn(2, 5, 201, 190).add(3).to(dtype, memory_format=layout) for _ in range(2))
    moments = bn_moments(x)
    variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(moments, torch.stack([mean, variance]).float(), rtol=1e-4, atol=0)
    vectors = moments[0], *torch.randn(3, 5)
    result = bn_input_gradient(grad, x, *vectors, torch.ones(5))
    mean, gain, slope, shift = (vector.double().view(5, 1, 1) for vector in vectors)
    expected = gain * grad + slope * (x - mean) + shift
    assert (result.dtype, result.stride()) == (dtype, x.stride())
    rounding = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(result.double(), expected, rtol=rounding, atol=1e-5)
