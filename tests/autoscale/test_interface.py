"""Budgets, plans, and how a step's results reach the caller."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from memfit import Autoscaler, BudgetError
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.device.host import host_memory
from memfit.autoscale.driver import plan_cache, self_check
from memfit.autoscale.ops.reductions import Sum
from memfit.models import UNet
from tests import simulated
from tests.autoscale.small import Apply, batch, net
from tests.parity import assert_parity, assert_same, cross_entropy, plain_step, state_of

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (1234, 1234),
        (6e9, 6 * 10**9),
        ("6GB", 6 * 10**9),
        (" 6 gb", 6 * 10**9),
        ("7.5GiB", 15 * 2**29),
        ("400M", 4 * 10**8),
        ("1kB", 1000),
        ("min", None),
    ],
)
def test_budgets_as_people_write_them(text, count):
    assert Budget.parse(text).in_bytes(None, 0) == count


def test_a_share_is_of_the_whole_device():
    assert Budget.parse("50%").in_bytes(None, 0) == host_memory()[1] // 2


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"budget": budget}
            for budget in ("lots", "6 gigs", "-1GB", 0, 0.8, "120%", None, True, float("inf"))
        ),
        *({"micro_batch": size} for size in (0, 1.5, "2", True)),
        {"checkpointing": "yes"},
        {"precision": "fp8"},
    ],
    ids=str,
)
def test_bad_arguments_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Autoscaler(net(), cross_entropy, **options)


def test_a_loss_that_is_not_one_number_is_explained():
    auto = Autoscaler(net(), nn.CrossEntropyLoss(reduction="none", ignore_index=255))
    with pytest.raises(TypeError, match=r"one-element tensor.*\(5, 8, 12\)"):
        auto.backward(*batch())


@pytest.mark.parametrize("offload", [True, False])
def test_the_minimum_in_a_budget_error_is_enough(offload):
    model, (inputs, targets) = net(), batch(side=32)
    with pytest.raises(BudgetError, match=r"1000 bytes.*the smallest needs") as caught:
        Autoscaler(model, cross_entropy, budget="1KB", offload=offload).backward(inputs, targets)
    minimum = pickle.loads(pickle.dumps(caught.value)).minimum_bytes
    assert all(weight.grad is None for weight in model.parameters())

    auto = assert_parity(
        model, cross_entropy, inputs, targets, steps=2, budget=minimum, offload=offload
    )
    assert auto.plan.peak_bytes <= minimum


@pytest.mark.slow
def test_a_budget_for_one_sample_gives_the_step_of_eight():
    model, (inputs, targets) = UNet(3, width=8, depth=2).double(), batch(8, side=48)
    budget = Autoscaler(model, cross_entropy).prepare(inputs[:1], targets[:1]).peak_bytes
    plan = assert_parity(model, cross_entropy, inputs, targets, budget=budget).plan
    assert plan.peak_bytes <= budget < plan.plain_peak_bytes
    assert "gradient accumulation 8 × 1" in str(plan)


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda weights: torch.optim.SGD(weights, 0.1), 0),
        (lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), 1),
        (torch.optim.AdamW, 2),
        (lambda weights: torch.optim.Adam(weights, amsgrad=True), 3),
    ],
)
@pytest.mark.parametrize("given", [True, False])
def test_optimiser_state_is_counted(make, copies, given):
    model, inputs = nn.Linear(500, 500, bias=False), torch.randn(2000, 500)
    bare = Autoscaler(model, nn.MSELoss()).prepare(inputs, inputs).peak_bytes
    optimizer = make(model.parameters())
    auto = Autoscaler(model, nn.MSELoss(), optimizer=optimizer if given else None)
    auto.backward(inputs, inputs)
    assert auto.plan.peak_bytes - bare == copies * 10**6 * given
    optimizer.step(), optimizer.zero_grad()
    auto.backward(inputs, inputs)
    assert auto.plan.peak_bytes - bare == pytest.approx(copies * 10**6, abs=100)


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}, {"weight_decay": 0.1}])
def test_the_update_is_counted_and_the_gradients_once(options, sim):
    model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(12))).to(sim)
    optimizer, inputs = torch.optim.Adam(model.parameters(), **options), torch.randn(4, 300)
    auto = Autoscaler(model, nn.MSELoss(), optimizer=optimizer)
    auto.prepare(inputs, inputs)
    simulated.reset_peak()
    for _ in range(2):
        auto.backward(inputs, inputs)
        optimizer.step(), optimizer.zero_grad()
    assert 1 <= auto.plan.peak_bytes / simulated.counter("peak") < 1.05


@pytest.mark.slow
def test_state_that_appears_later_leads_to_a_new_plan():
    model, (inputs, targets) = UNet(3, width=16, depth=2).double(), batch(side=32)
    budget = Autoscaler(model, cross_entropy).prepare(inputs, targets).peak_bytes
    auto, optimizer = (
        Autoscaler(model, cross_entropy, budget=budget),
        torch.optim.Adam(model.parameters()),
    )
    auto.backward(inputs, targets)
    assert auto.plan.micro_batch == 5
    optimizer.step()
    auto.backward(inputs, targets)
    assert auto.plan.peak_bytes <= budget < auto.plan.plain_peak_bytes


@pytest.mark.parametrize(("options", "traces"), [({"micro_batch": 2}, 2), ({}, 1)])
def test_plans_are_cached_by_shape(options, traces, monkeypatch):
    calls, choose = [], plan_cache.choose_route
    monkeypatch.setattr(
        plan_cache, "choose_route", lambda *a, **k: calls.append(1) or choose(*a, **k)
    )
    auto = Autoscaler(net(), cross_entropy, **options)
    for size in (5, 5, 3, 5, 3):
        auto.backward(*batch(size))
    assert len(calls) == traces


ROUTES = [
    ({}, nn.Tanh),
    ({"micro_batch": 2}, nn.Tanh),
    ({"budget": "min"}, lambda: Apply(lambda x, m: x * x.max().item())),
]


@pytest.mark.parametrize(("options", "layer"), ROUTES)
def test_gradients_add_up_and_flow_on_into_the_inputs(options, layer):
    before, model, (inputs, targets) = nn.Conv2d(3, 3, 1).double(), net(layer()), batch()
    twins = copy.deepcopy(nn.Sequential(before, model))
    auto = Autoscaler(model, cross_entropy, **options)
    for _ in range(2):
        expected, loss = (
            plain_step(twins, cross_entropy, inputs, targets),
            auto.backward(before(inputs), targets),
        )
    assert_same(state_of(loss, before, model), state_of(expected, *twins))


@pytest.mark.parametrize(("options", "layer"), ROUTES)
def test_gradient_hooks_fire_once_a_step(options, layer):
    model, seen = net(layer()), []
    model[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad))
    Autoscaler(model, cross_entropy, **options).backward(*batch())
    assert len(seen) == 2
    assert torch.equal(*seen)


def test_the_trial_on_a_new_device_notices_a_wrong_reduction(monkeypatch):
    assert self_check.staging_fault.__wrapped__(CPU) is None
    monkeypatch.setattr(Sum, "result", lambda self: self._total * 1.001)
    assert "was off by" in self_check.staging_fault.__wrapped__(CPU)


def test_the_trial_runs_in_float32_on_a_device_without_float64(monkeypatch):
    class WithoutFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (kwargs or {}).get("dtype") == torch.float64:
                raise TypeError("the MPS framework doesn't support float64")
            return op(*args, **(kwargs or {}))

    monkeypatch.setattr(self_check, "has_float64", lambda device: False)
    with WithoutFloat64():
        assert self_check.staging_fault.__wrapped__(CPU) is None
        monkeypatch.setattr(Sum, "result", lambda self: self._total * 1.01)
        assert "was off by" in self_check.staging_fault.__wrapped__(CPU)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_grad_scaler_cannot_divide_the_autoscalers_gradients(enabled):
    model, (inputs, targets) = net().float(), batch()
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].weight.detach().clone()
    scaler, auto = torch.amp.GradScaler("cpu", enabled=enabled), Autoscaler(model, cross_entropy)
    scaler.scale(auto.backward(inputs.float(), targets))
    with pytest.raises(RuntimeError, match=r"GradScaler .*wrap") if enabled else nullcontext():
        scaler.step(optimizer)
    assert torch.equal(model[0].weight, before) == enabled
