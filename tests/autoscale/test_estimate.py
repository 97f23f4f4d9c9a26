"""Plans for a card that is not there."""

import pytest
import torch
from torch import nn

from memfit import Autoscaler
from memfit.autoscale.device.hardware import GPU
from memfit.autoscale.estimate import CudaEstimator, fake_card
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_recovery import untraceable
from tests.parity import cross_entropy, labels


@pytest.fixture(autouse=True, params=["fake CUDA tensors", "the CPU's imitation"])
def _each_way(request, monkeypatch):
    if "CPU" in request.param:
        monkeypatch.setattr(fake_card, "is_possible", lambda: False)
    elif not fake_card.is_possible():
        pytest.skip("this torch cannot trace on fake CUDA tensors")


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


def smallest(model, loss_fn=cross_entropy, size=64):
    inputs, targets = batch(size, side=16)
    return CudaEstimator(model.float(), loss_fn, budget="min").prepare(inputs.float(), targets)


def test_dropouts_draw_for_the_whole_batch_is_in_the_estimate():
    draw = 9 * 64 * 6 * 16 * 16
    without, dropping = (smallest(net(layer)).peak_bytes for layer in (nn.Tanh(), nn.Dropout()))
    assert without < GPU.context_bytes + draw < dropping


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_is_promised_a_split_only_where_a_card_gets_one(dropout):
    def layer(x, m):
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)

    assert ("efficient_attention" in str(smallest(net(Apply(layer))))) == bool(dropout)


def test_code_that_cannot_be_traced_is_measured_on_the_cpu():
    def masked(logits, masks):
        return logits[:, 0][masks == 1].mean()

    assert "runs as it is" in smallest(net(nn.Dropout(), untraceable())).notes[0]
    assert "runs as it is" in smallest(net(), masked).notes[0]


def test_the_plain_steps_tensors_are_freed_as_in_a_real_backward_pass():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(20)))
    inputs = torch.randn(256, 256)
    plan = CudaEstimator(model, nn.MSELoss(), budget="9GB").prepare(inputs, inputs)
    weights_and_gradients = 2 * sum(weight.nbytes for weight in model.parameters())
    live = GPU.allocator.live(plan.plain_peak_bytes - GPU.context_bytes - weights_and_gradients)
    assert 20 * inputs.nbytes < live < 30 * inputs.nbytes
