"""A GPU gets channels-last where that is timed to be faster, and is seen to be right."""

import time

import pytest
import torch
from torch import nn

from memfit import Autoscaler
from memfit.autoscale.device import accelerator
from memfit.autoscale.device.calibration import calibrate
from memfit.autoscale.device.hardware import GPU, MB
from memfit.autoscale.device.memory import memory_of
from memfit.autoscale.driver import self_check
from memfit.autoscale.passes.layout import Rewriter
from tests.autoscale.test_tuning import calls_of
from tests.parity import assert_parity, cross_entropy, images, labels, placed
from tests.simulated import fixed_rates, set_counters


@pytest.fixture
def prefers_channels_last(gpu, monkeypatch):
    if gpu.type == "sim":
        set_counters(keeps_layout=1)
    monkeypatch.setattr(accelerator, "_accelerators", {})
    monkeypatch.setattr(accelerator, "calibrate", fixed_rates((2, 3)))
    self_check.staging_fault.cache_clear()
    yield gpu
    self_check.staging_fault.cache_clear()


def problem(rank, norm):
    torch.manual_seed(0)
    convolution, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", norm))
    layers = [convolution(3, 6, 3, padding=1)]
    for _ in range(4):
        layers += [norm(6, affine=True), nn.LeakyReLU(), convolution(6, 6, 3, padding=1)]
    shape = (12, 6, 4)[:rank]
    model = placed(nn.Sequential(*layers, convolution(6, 3, 1)).double())
    return model, (images(5, 3, *shape), labels(5, shape, 3))


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("norm", ["BatchNorm", "InstanceNorm"])
@pytest.mark.parametrize("rank", [2, 3])
def test_the_step_is_the_same_in_channels_last(rank, norm, bands, prefers_channels_last):
    model, batch = problem(rank, norm)
    auto = assert_parity(model, cross_entropy, *batch, micro_batch=2, bands=bands)
    assert all(calls_of(auto, *batch).channels_last)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_layout_that_fails_its_trial_is_not_used(rank, prefers_channels_last, monkeypatch):
    monkeypatch.setattr(Rewriter, "run", lambda self: 1 / 0)
    assert self_check.staging_fault(prefers_channels_last, rank, True)
    model, batch = problem(rank, "BatchNorm")
    auto = Autoscaler(model, cross_entropy, micro_batch=2)
    assert not any(calls_of(auto, *batch).channels_last)
    assert auto.plan.micro_batch == 2


@pytest.mark.parametrize(
    ("slow", "error", "ranks"),
    [
        (lambda x: x.is_contiguous(), 0, (2, 3)),
        (lambda x: x.is_contiguous() == (x.ndim == 5), 0, (3,)),
        (lambda x: not x.is_contiguous(), 0, ()),
        (lambda x: x.is_contiguous(), 0.1, ()),
    ],
)
def test_calibration_times_and_compares_both_layouts(slow, error, ranks, sim, monkeypatch):
    now = [0.0]

    def clock():
        now[0] += 1
        return now[0]

    def convolve(x, *args, plain=torch.convolution):
        now[0] += 10 * slow(x)
        return plain(x, *args) * (1 + error * x.is_contiguous())

    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(torch, "convolution", convolve)
    assert calibrate(memory_of(sim), torch.float32, GPU, 4 * MB).channels_last_ranks == ranks
