"""Plans for a GPU that is not there."""

import pytest
import torch
from torch import nn

from memfit import Autoscaler, BudgetError, estimate
from memfit.autoscale.device.hardware import GPU
from memfit.autoscale.estimate import CudaEstimator, fake_gpu
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_recovery import untraceable
from tests.parity import assert_same, cross_entropy, labels, state_of


@pytest.fixture(autouse=True, params=["fake CUDA tensors", "the CPU's imitation"])
def _each_way(request, monkeypatch):
    if "CPU" in request.param:
        monkeypatch.setattr(fake_gpu, "is_possible", lambda: False)
    elif not fake_gpu.is_possible():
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

    assert "runs eagerly" in smallest(net(nn.Dropout(), untraceable())).notes[0]
    assert "runs eagerly" in smallest(net(), masked).notes[0]


def test_the_plain_steps_tensors_are_freed_as_in_a_real_backward_pass():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(20)))
    inputs = torch.randn(256, 256)
    plan = CudaEstimator(model, nn.MSELoss(), budget="9GB").prepare(inputs, inputs)
    weights = sum(weight.nbytes for weight in model.parameters())
    live = GPU.allocator.live(plan.plain_peak_bytes - GPU.context_bytes - weights)
    assert 20 * inputs.nbytes < live < 35 * inputs.nbytes  # The gradients would add 20 more.


def dense(device="cpu"):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(512, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 512))
        return model, torch.randn(64, 512)


OPTIMISERS = {
    "SGD": (lambda weights: torch.optim.SGD(weights, 0.1), 0),
    "fused SGD with momentum": (lambda weights: torch.optim.SGD(weights, 0.1, 0.9, fused=True), 1),
    "AdamW": (torch.optim.AdamW, 2),
}


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_the_optimisers_state_is_counted_once(name, has_stepped):
    (model, inputs), (build, copies) = dense(), OPTIMISERS[name]
    optimizer = build(model.parameters())
    if has_stepped:
        model(inputs).sum().backward()
        optimizer.step()
    inputs = inputs.new_empty(8192, inputs.shape[1])  # Then the step needs more than the update.
    bare, full = (
        estimate(model, inputs, inputs, loss_fn=nn.MSELoss(), optimizer=each).peak_bytes
        for each in (None, optimizer)
    )
    assert full - bare == copies * sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("precision", [None, "auto", "fp16"])
@pytest.mark.parametrize("place", ["meta", "sim"])
def test_it_is_the_same_wherever_the_model_and_the_batch_are(place, precision, request):
    plans = []
    for device in ("cpu", request.getfixturevalue("sim") if place == "sim" else place):
        model, inputs = dense(device)
        options = dict(optimizer=torch.optim.AdamW(model.parameters()), precision=precision)
        plans.append(estimate(model, inputs, inputs, loss_fn=nn.MSELoss(), **options))
        assert model[0].weight.device == inputs.device
    assert plans[0] == plans[1]
    assert plans[0].autocast == {"auto": "bf16"}.get(precision, precision)
    assert plans[0].budget_bytes == 8 * 10**9


def test_a_model_on_the_meta_device_may_read_values_and_nothing_changes():
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv2d(3, 6, 1), untraceable(), nn.Conv2d(6, 3, 1))
        data = torch.empty(8, 3, 16, 16), torch.empty(8, 16, 16, dtype=torch.int64)
    before = state_of(None)
    plan = estimate(model, *data, loss_fn=cross_entropy, budget="min")
    assert "runs eagerly" in plan.notes[0]
    assert "with the CPU's operators" in plan.notes[-1]
    assert_same(state_of(None), before)
    assert all(weight.is_meta and weight.grad is None for weight in model.parameters())


def test_what_cannot_be_estimated_is_refused_with_a_remedy():
    model, inputs = dense()
    for budget in ("auto", "50%"):
        with pytest.raises(ValueError, match="Give a size such as '8GB'"):
            estimate(model, inputs, inputs, loss_fn=nn.MSELoss(), budget=budget)
    with pytest.raises(TypeError, match=r"AdamW\(model.parameters\(\)\)"):
        estimate(model, inputs, inputs, loss_fn=nn.MSELoss(), optimizer=torch.optim.AdamW)
    with pytest.raises(BudgetError) as caught:
        estimate(model, inputs, inputs, loss_fn=nn.MSELoss(), budget="100MB")
    least = caught.value.minimum_bytes
    assert estimate(model, inputs, inputs, loss_fn=nn.MSELoss(), budget=least).peak_bytes <= least
