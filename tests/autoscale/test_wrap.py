"""A wrapped module gives the plain one's step in any loop."""

import copy
import gc
import inspect
import io
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.metering import Metering
from memfit import Autoscaler, BudgetError, plan_of, wrap
from memfit.autoscale.device.hardware import CPU
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_own_loss import Detector, scenes
from tests.autoscale.test_side_effects import LAYERS, in_blocks
from tests.autoscale.worlds import ROUTES, World, count_plans
from tests.parity import assert_same, cross_entropy, descend, placed, seed_everything, state_of


def usual(model, step):
    inputs, masks = batch(seed=step)
    (loss := cross_entropy(model(inputs), masks)).backward()
    return loss.detach()


def assert_same_loop(build, loop=usual, steps=3, **options):
    """`loop(model, step)` returns whatever else is to be compared."""
    models = []
    for _ in range(2):
        seed_everything(100)
        models.append(placed(build()))
    assert wrap(models[1], **options) is models[1]
    for step in range(steps):
        states = []
        for model in models:
            seed_everything(step)
            states.append(World(model).state(None, loop(model, step)))
            descend(model)
        assert_same(states[1], states[0])
    return plan_of(models[1])


def dropping():
    return net(nn.Dropout(0.2), nn.Tanh())


def two_views(model, step):
    (first, masks), (second, _) = batch(seed=step), batch(seed=step + 9)
    (cross_entropy(model(first), masks) + model(second).square().mean()).backward()


def twice_backward(model, step):
    inputs, masks = batch(seed=step)
    logits = model(inputs)
    cross_entropy(logits, masks).backward(retain_graph=True)
    logits.square().mean().backward()


def without_backward(model, step):
    model(batch(seed=7)[0])
    with torch.no_grad():
        predicted = model(batch(seed=8)[0])
    return predicted, usual(model, step)


def behind_another_layer(model, step):
    scale = placed(torch.ones(3, 1, 1, dtype=torch.float64)).requires_grad_()
    inputs = batch(seed=step)[0] * scale
    (model(inputs).square().mean() + inputs.mean()).backward()
    return scale.grad


def on_its_own_output(model, step):
    model(model(batch(seed=step)[0])).square().mean().backward()


def by_grad(model, step):
    inputs = batch(seed=step)[0].requires_grad_()
    return torch.autograd.grad(model(inputs).square().sum(), [inputs, model[0].weight])


def with_a_hooks_map(model, step):
    maps = []
    hook = model[1].register_forward_hook(lambda module, args, output: maps.append(output))
    (model(batch(seed=step)[0]).mean() + maps[0].tanh().square().mean()).backward()
    hook.remove()
    return maps


def changing_the_output(model, step):
    logits = model(batch(seed=step)[0])
    logits[:, 0] *= 2
    logits.square().mean().backward()


def changing_shapes(model, step):
    model(batch(3 + step % 2, side=8 + 2 * step)[0]).square().mean().backward()


def with_gradient_hooks(model, step):
    seen = []
    hooks = (
        model[0].weight.register_hook(lambda gradient: gradient * 2),
        (model[0].weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))),
    )
    usual(model, step), usual(model, step + 5)
    for hook in hooks:
        hook.remove()
    return seen


def evaluating_in_between(model, step):
    first = model.eval()(batch(seed=step)[0])
    first.square().mean().backward()
    with torch.inference_mode():
        predicted = model(batch(seed=5)[0])
    return predicted.clone(), usual(model.train(), step)


def frozen(model, step):
    return model.requires_grad_(False)(batch(seed=step)[0])


LOOPS = [usual, two_views, twice_backward, without_backward, behind_another_layer, by_grad, frozen]
LOOPS += [on_its_own_output, with_a_hooks_map, changing_the_output, changing_shapes]
LOOPS += [with_gradient_hooks, evaluating_in_between]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
@pytest.mark.usefixtures("device")
def test_a_loop(loop, route):
    plan = assert_same_loop(dropping, loop, **ROUTES[route])
    assert route != "micro-batches" or (plan.micro_batch, plan.notes) == (2, ())
    assert route != "bands" or plan.bands == 3


@pytest.mark.parametrize("name", [n for n in LAYERS if "reentrant" not in n and "watched" not in n])
@pytest.mark.usefixtures("device")
def test_a_layer_with_an_effect(name):
    assert assert_same_loop(lambda: in_blocks(LAYERS[name]()), micro_batch=2).micro_batch == 2


@dataclass
class Heads:
    main: torch.Tensor
    unused: torch.Tensor
    labels: torch.Tensor
    given: torch.Tensor


class TwoHeads(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.body, self.spare = net(middle), nn.Conv2d(3, 3, 1).double()

    def forward(self, pixels, *, gain, name="a"):
        logits = self.body(pixels) * gain
        return Heads(logits.permute(0, 2, 3, 1), self.spare(logits), logits.argmax(1), gain)


@pytest.mark.parametrize("name", ["a counter", "a mask"])
@pytest.mark.usefixtures("device")
def test_any_arguments_and_outputs(name):
    def loop(model, step):
        gain = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        heads = model(pixels=batch(seed=step)[0], gain=gain * 2, name="b")
        (heads.main.div_(2).square().mean() + heads.given).backward()
        return vars(heads), gain.grad

    assert assert_same_loop(lambda: TwoHeads(LAYERS[name]()), loop, micro_batch=2).micro_batch == 2


def test_a_detector():
    def loop(model, step):
        sum(model(*scenes(step)[0]).values()).backward()

    assert "runs as it is" in assert_same_loop(Detector, loop, micro_batch=2).notes[0]


@pytest.mark.parametrize("backward_too", [False, True])
def test_autocast_and_a_grad_scaler(backward_too, device):
    def gradient(dtype, **options):
        seed_everything(0)
        model, (inputs, masks) = net(nn.Tanh()).float(), batch()
        model, scaler = (
            wrap(model, **options) if options else model,
            torch.amp.GradScaler(device.type, 256),
        )
        for _ in range(2):
            model.zero_grad()
            with torch.autocast(device.type, dtype, enabled=bool(dtype)):
                logits = model(inputs.float())
            with torch.autocast(device.type, dtype, enabled=bool(dtype) and backward_too):
                scaler.scale(cross_entropy(logits.float(), masks)).backward()
        assert logits.dtype == (dtype or torch.float32)
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    exact = gradient(None)
    for dtype in (torch.bfloat16, torch.float16):
        rounding = (gradient(dtype) - exact).norm()
        assert (gradient(dtype, micro_batch=2) - exact).norm() < 2 * rounding < exact.norm()


def test_a_known_step_plans_nothing_and_computes_its_forward_pass_once(monkeypatch):
    plans, model = count_plans(monkeypatch), wrap(net(), micro_batch=3, checkpointing=False)
    usual(model, 0)
    plans.clear()
    with torch.profiler.profile() as profile:
        usual(model, 1)
    assert sum(event.name == "aten::_convolution" for event in profile.events()) == 3 * 2
    assert plans == []


def test_the_budget_covers_the_loss_and_validation():
    model, (inputs, masks) = in_blocks(nn.Tanh(), nn.Tanh()), batch(16, side=32)
    budget = Autoscaler(model, cross_entropy).prepare(inputs, masks).plain_peak_bytes * 0.45
    wrap(model, budget=budget)
    gc.disable()
    try:
        with Metering(torch.device("cpu"), CPU) as meter:
            for _ in range(2):
                cross_entropy(model(inputs), masks).backward()
            plan = plan_of(model)
            with torch.no_grad():
                model.eval()(inputs.repeat(2, 1, 1, 1))
    finally:
        gc.enable()
    assert meter.peak <= budget >= plan.peak_bytes
    assert (plan.micro_batch < 16, plan_of(model).micro_batch < 32) == (True, True)
    with pytest.raises(BudgetError, match="No plan fits"):
        usual(wrap(model.train(), budget="1MB"), 0)


@pytest.mark.usefixtures("device")
def test_a_forward_pass_that_is_dropped_holds_nothing():
    model, inputs = wrap(net(), micro_batch=2), batch()[0]
    usual(model, 0)
    storage, output = weakref.ref(inputs.untyped_storage()), model(inputs)
    del inputs, output
    gc.collect()
    assert storage() is None


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, saved_and_loaded])
@pytest.mark.usefixtures("device")
def test_it_stays_the_same_module_and_a_copy_has_its_own_weights(twin_of):
    plain = net()
    model = wrap(copy.deepcopy(plain), micro_batch=2)
    assert (type(model), list(model.state_dict())) == (type(plain), list(plain.state_dict()))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert plan_of(model) is None
    usual(model, 0), usual(plain, 0)
    twin = twin_of(model)
    for each in (model, twin, plain):
        each.zero_grad()
    assert_same(state_of(usual(twin, 1), twin), state_of(usual(plain, 1), plain))
    assert (plan_of(twin).micro_batch, model[0].weight.grad) == (2, None)


def test_compiling_exporting_and_autoscaling_go_on_working():
    plain, (inputs, masks) = net(), batch()
    expected = state_of(usual(twin := copy.deepcopy(plain), 0), twin)
    model = wrap(copy.deepcopy(plain), micro_batch=2)
    assert_same(state_of(usual(torch.compile(model, backend="eager"), 0), model), expected)
    model = wrap(copy.deepcopy(plain), micro_batch=2)
    loss = Autoscaler(model, cross_entropy, micro_batch=3).backward(inputs, masks)
    assert_same(state_of(loss, model), expected)
    exported = torch.export.export(model.eval(), (inputs,), strict=False).module()
    torch.testing.assert_close(exported(inputs), twin.eval()(inputs))


def test_what_would_give_another_gradient_is_refused():
    model, inputs = wrap(net(), micro_batch=2), batch()[0]
    loss = model(inputs).square().mean()
    with torch.no_grad():
        model[0].bias.add_(1)
    with pytest.raises(RuntimeError, match=r"A weight, .* modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(model(inputs).sum(), model[0].weight, create_graph=True)
    (loss := model(inputs).sum()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()

    whole, part = wrap(Apply(lambda x, m: (x, x[:, 0])), micro_batch=2)(torch.rand(4, 6, 2, 2))
    whole.mul_(2)
    with pytest.raises(RuntimeError, match="outputs that share memory"):
        part.sum().backward()
    probabilities = wrap(Apply(lambda x, m: F.softmax(x, 1)), micro_batch=2)(torch.rand(4, 6, 2, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        probabilities.mul_(2).sum().backward()
    with pytest.raises(ValueError, match="has not been given to memfit"):
        plan_of(net())
