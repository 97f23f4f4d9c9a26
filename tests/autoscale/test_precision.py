"""Autocast, the loss scale, and steps that are not finite."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from memfit import Autoscaler
from memfit.autoscale.device import memory
from memfit.tasks.segmentation.losses import BootstrappedCrossEntropy, CrossEntropy
from tests.autoscale.small import Apply, batch, net
from tests.parity import assert_same, cross_entropy, plain_step, state_of

ROUTES = {
    "plain": ([], {}),
    "staged": ([], {"micro_batch": 2}),
    "offloaded": ([], {"budget": "min"}),
    "eager": (
        [nn.Sequential(Apply(lambda x, m: x if x.sum() < 1e30 else -x))],
        {"checkpointing": True},
    ),
}


def problem(route):
    layers, options = ROUTES[route]
    inputs, targets = batch(side=16)
    return net(*copy.deepcopy(layers)).float(), inputs.float(), targets, options


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def error_against_float32(model, twin, inputs, targets):
    plain_step(twin, cross_entropy, inputs, targets)
    return (gradient(model) - gradient(twin)).norm() / gradient(twin).norm()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.15), ("fp16", 0.05)])
def test_gradients_come_out_unscaled_and_close_to_float32(route, precision, tolerance):
    def loss_fn(logits, masks):
        assert logits.dtype == torch.float32
        return cross_entropy(logits, masks)

    model, inputs, targets, options = problem(route)
    twin = copy.deepcopy(model)
    auto = Autoscaler(model, loss_fn, precision=precision, **options)
    assert auto.backward(inputs, targets).dtype == torch.float32
    assert 1e-5 < error_against_float32(model, twin, inputs, targets) < tolerance
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()), atol=5e-3, rtol=5e-3)
    assert f"{precision} autocast" in str(auto.plan)


def test_the_callers_autocast_is_followed():
    model, inputs, targets, options = problem("staged")
    auto = Autoscaler(model, cross_entropy, **options)
    with torch.autocast("cpu", torch.bfloat16):
        loss = auto.backward(inputs, targets)
        assert auto.plan.autocast == "bf16"
        torch.testing.assert_close(loss, cross_entropy(model(inputs), targets), atol=2e-3, rtol=0)
    auto.backward(inputs, targets)
    assert auto.plan.autocast is None


@pytest.mark.parametrize(("is_native", "autocast"), [(False, None), (True, "bf16")])
def test_auto_does_not_emulate_16_bits_on_a_cpu(is_native, autocast, monkeypatch):
    monkeypatch.setattr(memory, "has_bf16_instructions", lambda: is_native)
    model, inputs, targets, _ = problem("plain")
    auto = Autoscaler(model, cross_entropy, precision="auto")
    assert auto.prepare(inputs, targets).autocast == autocast


@pytest.mark.parametrize("route", ROUTES)
def test_an_overflow_is_repeated_at_a_lower_scale(route):
    model, inputs, targets, options = problem(route)
    twin = copy.deepcopy(model)
    auto = Autoscaler(model, cross_entropy, precision="fp16", **options)
    auto.load_state_dict(auto.state_dict() | {"loss_scale": 2.0**30})
    auto.backward(inputs, targets)

    assert not auto.skipped
    assert model[1].num_batches_tracked == 1
    assert error_against_float32(model, twin, inputs, targets) < 0.05
    assert 2**8 <= auto.state_dict()["loss_scale"] < 2**30


def test_the_scale_grows_after_many_clean_steps():
    model, inputs, targets, _ = problem("plain")
    auto = Autoscaler(model, cross_entropy, precision="fp16")
    auto.load_state_dict({"format": 1, "loss_scale": 8.0, "clean_steps": 1999})
    auto.backward(inputs, targets)
    assert auto.state_dict() == {"format": 1, "loss_scale": 16.0, "clean_steps": 0}


def with_a_nan_gradient(logits, masks):
    return cross_entropy(logits, masks) + (logits * (masks == 255).all()).abs().sum().sqrt()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fault", ["an infinite activation", "a NaN loss", "a NaN gradient"])
def test_a_step_that_stays_non_finite_leaves_no_trace(route, fault, caplog):
    model, inputs, targets, options = problem(route)
    plain_step(model, cross_entropy, inputs, targets)
    loss_fn = with_a_nan_gradient if fault == "a NaN gradient" else cross_entropy
    auto = Autoscaler(model, loss_fn, precision="fp16", **options)
    before, scale = state_of(None, model), auto.state_dict()

    bad_inputs, bad_targets = inputs.clone(), targets.clone()
    if fault == "an infinite activation":
        bad_inputs[3, 0, 0, 0] = 1e6
    elif fault == "a NaN loss":
        bad_targets[:] = 255
    auto.backward(bad_inputs, bad_targets)

    assert auto.skipped
    assert "Skipped a step" in caplog.text
    assert_same(state_of(None, model), before, tolerance=0)
    assert auto.state_dict() == scale
    assert auto.predict(inputs).isfinite().all()
    auto.backward(inputs, targets.masked_fill(targets == 255, 0))
    assert auto.skipped == (fault == "a NaN gradient")


def test_a_buffer_that_is_infinite_by_design_skips_nothing():
    model, inputs, targets, options = problem("staged")
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    auto = Autoscaler(model, cross_entropy, **options)
    auto.backward(inputs, targets)
    assert not auto.skipped


@pytest.mark.parametrize(
    "loss_fn",
    [CrossEntropy(None, 255), BootstrappedCrossEntropy(10, 0.3, ignore_index=255)],
    ids=str,
)
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_our_losses_give_zero_when_every_pixel_is_ignored(loss_fn, micro_batch):
    model, (inputs, targets) = net(), batch()
    auto = Autoscaler(model, loss_fn, micro_batch=micro_batch)
    assert auto.backward(inputs, torch.full_like(targets, 255)) == 0
    assert not auto.skipped
    assert not gradient(model).any()


class AsOnCuda(TorchFunctionMode):
    """Counts the calls that would wait for a card, and lacks the kernel that a card lacks."""

    waits = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.waits += func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__")
        fused = func is torch._amp_foreach_non_finite_check_and_unscale_
        if fused and any(tensor.dtype == torch.bfloat16 for tensor in args[0]):
            raise NotImplementedError("not implemented for 'BFloat16'")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("route", ["plain", "staged"])
@pytest.mark.parametrize("finite", [True, False])
def test_a_bf16_model_is_checked_without_the_fused_kernel(route, finite):
    model, inputs, targets, options = problem(route)
    auto = Autoscaler(model.bfloat16(), cross_entropy if finite else with_a_nan_gradient, **options)
    auto.prepare(inputs.bfloat16(), targets)
    with AsOnCuda():
        auto.backward(inputs.bfloat16(), targets)
    assert auto.skipped == (model[0].weight.grad is None) == (not finite)


@pytest.mark.parametrize("route", ["plain", "staged", "offloaded"])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_step_reads_from_the_device_once(route, precision):
    model, inputs, targets, options = problem(route)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    auto = Autoscaler(model, cross_entropy, precision=precision, **options)
    auto.backward(inputs, targets)
    with AsOnCuda() as card:
        loss = auto.backward(inputs, targets)
    assert (card.waits, auto.loss_value) == (1, float(loss))
