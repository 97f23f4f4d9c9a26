"""What the code reads may change between steps, wherever it is kept."""

import copy
import sys
import types
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

from memfit import Autoscaler, plan_of, wrap
from tests import simulated
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.worlds import World, assert_same_world, count_plans
from tests.parity import (
    assert_fully_split,
    assert_parity,
    assert_same,
    cross_entropy,
    plain_step,
    state_of,
)

WEIGHT = 1.0
SETTINGS = types.SimpleNamespace(nested={"weight": 1.0})
config = types.ModuleType("config")
config.weight = 1.0


class Holder:
    weight = 1.0


class Slotted:
    __slots__ = ("weight",)


class Deep:
    def __init__(self, inner):
        self.inner = inner

    @property
    def weight(self):
        return self.inner.weight


def weighted(logits, masks, weight):
    return cross_entropy(logits, masks) + weight * logits.square().mean()


def reading(read):
    return lambda logits, masks: weighted(logits, masks, read())


def in_a_closure():
    weight = 1.0

    def change(value):
        nonlocal weight
        weight = value

    return reading(lambda: weight), change


def on(holder, convert=float):
    holder.weight = convert(1.0)
    return reading(lambda: holder.weight), lambda value: setattr(holder, "weight", convert(value))


def behind_properties():
    holder = types.SimpleNamespace(weight=1.0)
    outer = Deep(Deep(Deep(Deep(Deep(holder)))))
    return reading(lambda: outer.weight), partial(setattr, holder, "weight")


def by_a_computed_name():
    holder, stem = types.SimpleNamespace(term7=1.0), "term"
    return reading(lambda: getattr(holder, f"{stem}{7}")), partial(setattr, holder, "term7")


def hiding_the_class():
    holder = Holder()
    return reading(lambda: holder.weight), partial(setattr, holder, "weight")


def in_a_container(container, key=0):
    return reading(lambda: container[key]), partial(container.__setitem__, key)


def in_a_partial():
    loss_fn = partial(weighted, weight=1.0)
    return loss_fn, partial(loss_fn.keywords.__setitem__, "weight")


PLACES = {
    "closure": in_a_closure,
    "module attribute": lambda: on(nn.Module()),
    "NumPy scalar": lambda: on(nn.Module(), np.float64),
    "rebound tensor": lambda: on(nn.Module(), torch.tensor),
    "slot": lambda: on(Slotted()),
    "class attribute": lambda: on(type("Fresh", (), {})),
    "hidden class attribute": hiding_the_class,
    "Python module": lambda: on(config),
    "properties": behind_properties,
    "computed name": by_a_computed_name,
    "list": lambda: in_a_container([1.0]),
    "array": lambda: in_a_container(np.ones(2)),
    "tensor, in place": lambda: in_a_container(torch.ones(2)),
    "partial": in_a_partial,
    "global": lambda: (reading(lambda: WEIGHT), partial(setattr, sys.modules[__name__], "WEIGHT")),
    "inside a global": lambda: (
        reading(lambda: SETTINGS.nested["weight"]),
        partial(SETTINGS.nested.__setitem__, "weight"),
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_loss_weight_that_changes_by_epoch(place):
    loss_fn, change = PLACES[place]()
    model, twin, (inputs, targets) = net(), net(), batch()
    twin.load_state_dict(model.state_dict())
    auto = Autoscaler(model, loss_fn, micro_batch=2)
    auto.backward(inputs, targets)
    loss_fn(twin(inputs), targets).backward()

    change(0.25)
    expected = weighted(twin(inputs), targets, 0.25)
    expected.backward()
    assert_same(state_of(auto.backward(inputs, targets), model), state_of(expected.detach(), twin))
    assert_fully_split(auto.plan, 2)


class Ramp(nn.Module):
    weight = 0.0

    def forward(self, logits, masks):
        return weighted(logits, masks, self.weight)


@pytest.mark.parametrize("kind", [float, np.float64, torch.tensor])
def test_a_weight_that_changes_every_step_costs_no_new_plan(kind, monkeypatch):
    def ramp(step, model, loss_fn):
        loss_fn.weight = kind(step / 10)

    plans = count_plans(monkeypatch)
    auto = assert_parity(net(), Ramp(), *batch(), steps=6, between=ramp, micro_batch=2)
    assert_fully_split(auto.plan, 2)
    assert len(plans) == 1


def test_so_does_a_dropout_rate_or_a_cumulative_average(monkeypatch):
    def anneal(step, model, loss_fn):
        model[2].p = (1 + step) / 10

    plans, model = count_plans(monkeypatch), net(nn.Dropout(), nn.BatchNorm2d(6, momentum=None))
    auto = assert_parity(model, cross_entropy, *batch(), steps=5, between=anneal, micro_batch=2)
    assert_fully_split(auto.plan, 2)
    assert len(plans) == 1


def test_each_branch_is_planned_once(monkeypatch):
    def alternate(step, model, loss_fn):
        model[2].odd = step % 2

    plans = count_plans(monkeypatch)
    model = net(Apply(lambda x, m: x.tanh() if m.odd else x.sin()))
    assert_parity(model, cross_entropy, *batch(), steps=6, between=alternate, micro_batch=2)
    assert len(plans) == 2


def test_an_attribute_that_the_step_never_reads_may_change():
    def count(step, model, loss_fn):
        model.samples_seen_so_far = step

    auto = assert_parity(net(), cross_entropy, *batch(), steps=6, between=count, micro_batch=2)
    assert_fully_split(auto.plan, 2)


CHANGES = {
    "eval mode": lambda model: model[1].eval(),
    "momentum": lambda model: setattr(model[1], "momentum", 0.5),
    "freezing": lambda model: model[0].requires_grad_(False),
    "a new layer": lambda model: model.insert(2, nn.Tanh()),
    "a new weight": lambda model: setattr(
        model[0], "bias", nn.Parameter(model[0].bias.detach() + 1)
    ),
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight.data * 2),
    "a patched forward": lambda model: setattr(model[4], "forward", torch.tanh),
    "a hook": lambda model: model[0].register_forward_hook(
        lambda module, args, output: output.tanh()
    ),
    "a gradient hook": lambda model: model[0].weight.register_hook(lambda gradient: gradient * 3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model(name):
    def change(step, model, loss_fn):
        if step == 1:
            CHANGES[name](model)

    assert_parity(net(), cross_entropy, *batch(), steps=3, between=change, checkpointing=True)


def test_arguments_that_are_not_tensors():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = net()

        def forward(self, images, gain):
            return self.body(images) * gain

    model, (inputs, targets) = Scaled(), batch()
    auto = Autoscaler(model, cross_entropy, micro_batch=2)
    for arguments, gain in (
        ((inputs, 1.0), 1),
        ((inputs, 2.0), 2),
        ({"gain": 3, "images": inputs}, 3),
    ):
        expected = cross_entropy(model(inputs, gain), targets)
        torch.testing.assert_close(auto.backward(arguments, targets), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("reads", [False, True])
def test_planning_leaves_no_trace(reads):
    def meddle(x, m):
        m.seen.append(x)
        m.latest = x * np.random.rand() * torch.rand(1, generator=m.generator)  # noqa: NPY002
        m.state += x.detach().mean()
        m.bank[0] = x.detach()[0]
        m.weight.data = m.weight.data * 2
        m.inner.bias.data.add_(1)
        return x - x[x > 0].mean() if reads else x

    def loss_fn(logits, masks):
        return cross_entropy(logits, masks.clamp_(max=2))

    parts = dict(seen=[], bank=torch.zeros(2, 6, 16, 24), generator=torch.Generator())
    layer = Apply(meddle, inner=nn.Linear(1, 1), **parts)
    model = nn.Sequential(nn.ReLU(inplace=True), net(nn.Dropout(), layer))
    given = batch(side=16)

    def everything():
        tensors = *given, *model.parameters(), layer.bank, layer.generator.get_state()
        return state_of(None, model) | {str(i): t.detach().clone() for i, t in enumerate(tensors)}

    before, attributes = everything(), [list(vars(module)) for module in model.modules()]
    numpy_position = np.random.get_state()[2]  # noqa: NPY002
    Autoscaler(model, loss_fn, budget="min").prepare(*given)

    assert_same(everything(), before, tolerance=0)
    assert [list(vars(module)) for module in model.modules()] == attributes
    assert layer.seen == []
    assert np.random.get_state()[2] == numpy_position  # noqa: NPY002


def test_what_planning_leaves_in_a_closure_is_real():
    model, maps, (inputs, targets) = net(), [], batch()
    model[0].register_forward_hook(lambda module, args, output: maps.append(output))
    Autoscaler(model, cross_entropy, budget="min").prepare(inputs, targets)
    assert type(maps[0]) is torch.Tensor
    torch.testing.assert_close(maps.pop(), model[0](inputs))


def test_a_cached_function_is_not_left_holding_a_fake_tensor():
    @cache
    def ramp(length):
        return torch.zeros(length) + torch.linspace(0, 1, length)

    model = net(Apply(lambda x, m: x * ramp(x.shape[-1])))
    auto = Autoscaler(model, cross_entropy, micro_batch=2)
    assert_fully_split(auto.prepare(*batch()), 2)
    assert (type(ramp(12)), ramp.cache_info().misses) == (torch.Tensor, 1)
    assert ramp(12).sum() == pytest.approx(6)


@pytest.mark.parametrize("wraps", [False, True])
def test_a_step_that_fitted_keeps_to_the_budget_when_a_branch_is_switched_on(wraps, sim):
    def branching(x, m):
        return m.branch(x) if m.is_on else x

    branch = [nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), nn.Tanh()) for _ in range(12)]
    plain = net(Apply(branching, branch=nn.Sequential(*branch), is_on=False))
    model, (inputs, masks) = copy.deepcopy(plain).to(sim), batch(16, side=32)
    given = inputs.to(sim), masks.to(sim)
    budget = int(1.5 * Autoscaler(model, cross_entropy).prepare(*given).peak_bytes)
    auto = Autoscaler(model, cross_entropy, budget=budget)
    step = auto.backward
    if wraps:
        step = partial(plain_step, wrap(model, budget=budget), cross_entropy)
    simulated.reset_peak()
    for is_on in (False, False, True, True):
        plain[2].is_on = model[2].is_on = is_on
        plain_step(plain, cross_entropy, inputs, masks), step(*given)
        torch.testing.assert_close(model[0].weight.grad.cpu(), plain[0].weight.grad)
    plan = plan_of(model) if wraps else auto.plan
    assert simulated.counter("peak") <= budget < plan.plain_peak_bytes


def test_one_target_with_other_strides_changes_no_later_step():
    inputs, masks = batch()
    turned = masks.transpose(1, 2).contiguous().transpose(1, 2)
    world = partial(World, batch=lambda step: (inputs, turned if step == 1 else masks))
    assert_fully_split(assert_same_world(lambda: world(net()), micro_batch=2).plan, 2)


def test_a_fallback_for_changing_sizes_ends_when_they_settle():
    def loss_fn(logits, boxes):
        return (logits.mean((0, 2, 3)) - boxes).square().mean()

    auto, notes = Autoscaler(net(), loss_fn, micro_batch=2), []
    for count in (2, 3, 4, *[6] * 10):
        auto.backward(batch()[0], torch.ones(count, 3))
        notes.append(auto.plan.notes)
    assert ("its sizes change" in notes[3][0], notes[-1]) == (True, ())
