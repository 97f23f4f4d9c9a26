"""A new size takes a known schedule, and planning grows with depth no faster than it must."""

import pytest
import torch
from torch import nn

from memfit import Autoscaler, BudgetError
from memfit.autoscale.schedule import scheduler
from memfit.autoscale.schedule.known import KnownSchedules
from memfit.autoscale.schedule.simulation import Simulation
from memfit.autoscale.schedule.stored import schedules_kept_in
from memfit.models import FCHarDNet70, UNet
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_compiler import Remembering
from tests.parity import (
    assert_parity,
    assert_same,
    cross_entropy,
    images,
    labels,
    plain_step,
    state_of,
)


@pytest.fixture
def searches(monkeypatch):
    """It gets an item for each search."""
    calls, searched = [], scheduler._searched
    monkeypatch.setattr(scheduler, "_searched", lambda *a: calls.append(a) or searched(*a))
    return calls


def unet():
    torch.manual_seed(0)
    return UNet(3, width=4, depth=2).double()


def data(height, samples=4, width=64):
    return images(samples, 3, height, width), labels(samples, (height, width), 3)


def exact_plan(auto, model, loss_fn, inputs, targets):
    """Take a step with a used autoscaler, compare it with the plain one, and return its plan."""
    buffers, states = [buffer.clone() for buffer in model.buffers()], []
    for step in (lambda *both: plain_step(model, loss_fn, *both), auto.backward):
        model.zero_grad()
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        states.append(state_of(step(inputs, targets), model))
    assert_same(states[1], states[0])
    return auto.plan


def share_of_plain(model, share, inputs, targets, loss_fn=cross_entropy):
    """Return a budget with that share of the way from the smallest plan to the plain step."""
    plan = Autoscaler(model, loss_fn, budget="min").prepare(inputs, targets)
    return int(plan.peak_bytes + share * (plan.plain_peak_bytes - plan.peak_bytes))


@pytest.mark.parametrize(
    "options",
    [{}, {"offload": False}, {"bands": 2}, {"micro_batch": 2}, {"checkpointing": True}],
    ids=str,
)
def test_nearby_sizes_are_exact_fit_and_need_no_search(searches, options):
    model = unet()
    options = options | {"budget": share_of_plain(model, 0.5, *data(128))}
    auto = Autoscaler(model, cross_entropy, **options)
    auto.prepare(*data(128))
    for height in (112, 144):
        searches.clear()
        plan = exact_plan(auto, model, cross_entropy, *data(height))
        assert not searches
        assert plan.peak_bytes <= options["budget"] < plan.plain_peak_bytes
        assert plan.bands == options.get("bands", plan.bands)
        fresh = Autoscaler(model, cross_entropy, **options).prepare(*data(height))
        assert plan.relative_time <= 1.15 * fresh.relative_time


def test_another_batch_and_other_bands_take_a_known_schedule(searches):
    model = unet()
    auto = Autoscaler(model, cross_entropy, budget=share_of_plain(model, 0.1, *data(256, 1)))
    assert auto.prepare(*data(256, 1)).bands > 1
    searches.clear()
    assert exact_plan(auto, model, cross_entropy, *data(248, 1)).bands > 1
    assert not searches
    auto = Autoscaler(model, cross_entropy, micro_batch=2)
    auto.prepare(*data(16, 4))
    assert exact_plan(auto, model, cross_entropy, *data(16, 5)).micro_batch == 2
    assert len(searches) == 1


def padded_to_eight(x, m):
    """Only some heights are padded, as in a windowed transformer."""
    if extra := -x.shape[2] % 8:
        return m.block(nn.functional.pad(x, (0, 0, 0, extra)).tanh())[:, :, :-extra]
    return m.block(x)


@pytest.mark.parametrize("options", [{"bands": 1}, {"offload": False}], ids=str)
def test_a_schedule_carries_over_to_a_size_that_makes_other_calls(searches, options):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
    model, (first, second) = net(Apply(padded_to_eight, block=block)), map(data, (128, 124))
    budget = share_of_plain(model, 0.5, *first)
    auto = Autoscaler(model, cross_entropy, budget=budget, **options)
    auto.prepare(*first)
    searches.clear()
    plan = exact_plan(auto, model, cross_entropy, *second)
    assert not searches
    assert plan.peak_bytes <= budget
    assert plan.recomputed or plan.offloaded_bytes


@pytest.mark.parametrize("bands", [1, 2])
def test_a_sketch_of_another_network_still_gives_an_exact_step(monkeypatch, bands):
    """Its labels match the wrong actions, which may cost memory and time but never the result."""

    def sketch_of(model):
        Autoscaler(model, cross_entropy, **options).prepare(*batch(side=16))
        return sketches[-1]

    def adapted(planner, sketch, load, limit):
        return sketch.applied_to(planner.plain, planner.space.micro_batches)

    sketches, options = [], dict(budget="min", bands=bands)
    monkeypatch.setattr(KnownSchedules, "add", lambda _, kind, sketch: sketches.append(sketch))
    foreign = sketch_of(residual_blocks(4))
    monkeypatch.setattr(KnownSchedules, "nearest", lambda *_: foreign)
    monkeypatch.setattr(scheduler._Planner, "adapted", adapted)
    model = net(nn.ReLU(), nn.Conv2d(6, 6, 1), nn.GroupNorm(2, 6), *residual_blocks(2)[2:4])
    plan = assert_parity(model, cross_entropy, *batch(side=16), **options).plan
    assert plan.recomputed or plan.offloaded_bytes


@pytest.mark.parametrize(("first", "second"), [(512, 128), (128, 512)])
def test_a_far_size_gets_the_plan_of_a_search(first, second):
    model = unet()
    budget = share_of_plain(model, 0.9, *data(128))
    used, fresh = (Autoscaler(model, cross_entropy, budget=budget) for _ in range(2))
    used.prepare(*data(first))
    assert used.prepare(*data(second)) == fresh.prepare(*data(second))


def test_the_same_sizes_in_the_same_order_give_the_same_plans():
    model = unet()
    budget = share_of_plain(model, 0.3, *data(128))
    autos = [Autoscaler(model, cross_entropy, budget=budget) for _ in range(2)]
    for height in (128, 160, 96, 144):
        assert autos[0].prepare(*data(height)) == autos[1].prepare(*data(height))


def test_the_smallest_plan_of_a_nearby_size_is_exact_and_about_as_small(searches):
    model = unet()
    auto = Autoscaler(model, cross_entropy, budget="min")
    auto.prepare(*data(80))
    plan = exact_plan(auto, model, cross_entropy, *data(88))
    assert len(searches) == 1
    fresh = Autoscaler(model, cross_entropy, budget="min").prepare(*data(88))
    assert plan.peak_bytes <= 1.05 * fresh.peak_bytes


def test_the_budget_that_a_refusal_offers_works_after_another_size():
    model, options = unet(), dict(offload=False, bands=1)
    budget = Autoscaler(model, cross_entropy, budget="min", **options).prepare(*data(64)).peak_bytes
    auto = Autoscaler(model, cross_entropy, budget=budget, **options)
    auto.prepare(*data(64))
    with pytest.raises(BudgetError) as refusal:
        auto.prepare(*data(80))
    for heights in ((80,), (64, 80)):
        auto = Autoscaler(model, cross_entropy, budget=refusal.value.minimum_bytes, **options)
        for height in heights:
            assert auto.prepare(*data(height)).peak_bytes <= refusal.value.minimum_bytes


def along_the_rows(x, m):
    y, _ = m.lstm(x.permute(0, 2, 3, 1).flatten(0, 1))
    return y.unflatten(0, (len(x), -1)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("budget", ["min", "1GB"])
def test_an_lstm_keeps_its_chunks_in_a_known_and_in_a_stored_schedule(searches, budget):
    model = net(Apply(along_the_rows, lstm=nn.LSTM(6, 6, batch_first=True)))
    options = dict(budget=budget, micro_batch=2)
    with schedules_kept_in(Remembering()):
        first = Autoscaler(model, cross_entropy, **options).prepare(*batch(side=16))
        auto = assert_parity(model, cross_entropy, *batch(side=16), **options)
        assert auto.plan == first
        exact_plan(auto, model, cross_entropy, *batch(side=18))
    assert len(searches) == 1


def residual_blocks(count):
    def block():
        branch = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
        return Apply(lambda x, m: x + m.branch(x), branch=branch)

    return net(*(block() for _ in range(count)))


def test_recomputed_chains_are_exact_and_their_cost_is_linear_in_depth(monkeypatch):
    def costs(depth):
        simulated.clear()
        plan = Autoscaler(residual_blocks(depth), cross_entropy, micro_batch=1).prepare(*batch())
        return plan.recomputed, sum(simulated)

    def counted(self, stage, micro, indices):
        simulated.append(len(indices))
        return run(self, stage, micro, indices)

    simulated, run = [], Simulation.run
    monkeypatch.setattr(Simulation, "run", counted)
    for short, long in zip(costs(24), costs(96), strict=True):
        assert 0 < long < 5 * short
    assert_parity(residual_blocks(16), cross_entropy, *batch(), micro_batch=2)


def with_logits(logits, masks):
    return cross_entropy(logits, masks), {"logits": logits}


def without_late_gathers(monkeypatch, model, inputs, targets, **options):
    monkeypatch.setattr(scheduler, "large_outputs", lambda partition: [])
    return Autoscaler(model, with_logits, **options).prepare(inputs, targets)


@pytest.mark.parametrize("options", [{"offload": False, "bands": 1}, {"bands": 2}], ids=str)
def test_logits_that_the_caller_keeps_are_recomputed_and_gathered_last(options):
    model = net(nn.AvgPool2d(4)).append(nn.Upsample(scale_factor=4))
    inputs, targets = data(32, 48, 32)
    expected = model(inputs).detach()
    options = options | {"budget": "min"}
    auto = assert_parity(model, with_logits, inputs, targets, **options)
    torch.testing.assert_close(auto.extras["logits"], expected, rtol=1e-9, atol=1e-9)
    last_stage = auto.explain(inputs, targets).rpartition("stage ")[2]
    assert "gather" in last_stage
    assert "backward" not in last_stage
    assert "recompute upsample" in last_stage or "load" in last_stage


def test_gathering_last_gives_a_faster_plan_under_the_same_budget(monkeypatch):
    model, batch = FCHarDNet70(19), (torch.empty(16, 3, 256, 256), labels(16, (256, 256), 19))
    late = Autoscaler(model, with_logits, budget="330MB", bands=1).prepare(*batch)
    early = without_late_gathers(monkeypatch, model, *batch, budget="330MB", bands=1)
    assert late.relative_time < early.relative_time


def test_logits_are_offloaded_until_they_are_gathered_where_they_cannot_be_recomputed():
    model, options = net(nn.ReLU()), dict(checkpointing=False, bands=1)
    inputs, targets = data(32, 48, 32)
    expected = model(inputs).detach()
    auto = assert_parity(model, with_logits, inputs, targets, budget="min", **options)
    torch.testing.assert_close(auto.extras["logits"], expected, rtol=1e-9, atol=1e-9)
    last_stage = auto.explain(inputs, targets).rpartition("stage ")[2]
    assert "load" in last_stage
    assert "gather" in last_stage


@pytest.mark.parametrize("options", [{"micro_batch": 1}, {"budget": "min"}], ids=str)
def test_logits_are_gathered_at_once_where_their_pieces_would_double_the_peak(monkeypatch, options):
    model, options = (
        nn.Conv2d(3, 40, 1).double(),
        options | dict(checkpointing=False, offload=False),
    )
    plan = assert_parity(model, with_logits, *data(64, 16), **options).plan
    early = without_late_gathers(monkeypatch, model, *data(64, 16), **options)
    assert (plan.peak_bytes, plan.stages) == (early.peak_bytes, early.stages)
