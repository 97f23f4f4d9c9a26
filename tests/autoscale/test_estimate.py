"""Plans for a card that is not there, and the cap on one that is."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from memfit import Autoscaler
from memfit.autoscale.budget import allocator_capped
from memfit.autoscale.estimate import CudaEstimator
from memfit.autoscale.hardware import GPU
from tests.parity import cross_entropy, labels


def plain_peak(kind, precision):
    model = nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.Upsample(256), nn.Tanh())
    data = torch.randn(8, 3, 256, 256), labels(8, (256, 256), 64)
    auto = kind(model, lambda x, y: x.mean(), budget="9GB", precision=precision)
    return auto.prepare(*data).plain_peak_bytes


def test_the_estimate_counts_the_context_and_cudas_float32_resize():
    on_cpu, on_cuda = (
        [plain_peak(kind, precision) for precision in (None, "bf16")]
        for kind in (Autoscaler, CudaEstimator)
    )
    assert on_cuda[0] > on_cpu[0] + GPU.context_bytes
    assert on_cpu[1] < 0.9 * on_cpu[0]
    assert on_cuda[1] == pytest.approx(on_cuda[0], rel=0.02)


def test_the_estimate_still_splits_the_batch():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.GroupNorm(2, 8))
    auto = CudaEstimator(model, cross_entropy, budget="min", precision="bf16")
    plan = auto.prepare(torch.randn(8, 3, 64, 64), labels(8, (64, 64), 8))
    assert (plan.micro_batch, plan.notes) == (1, ())


def test_a_card_that_would_spill_is_capped_during_our_calls_only(monkeypatch):
    fractions = [1.0]
    card = SimpleNamespace(total_memory=8 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda d: fractions[-1])
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, d: fractions.append(share)
    )
    with allocator_capped(torch.device("cuda", 0), 6 * 10**9):
        assert fractions[-1] * card.total_memory + GPU.context_bytes == pytest.approx(6e9)
    assert fractions[-1] == 1
