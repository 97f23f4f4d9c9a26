"""Budgets on a card: the CPU stands in for it, behind torch's own questions about memory."""

import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from memfit import Autoscaler, BudgetError
from memfit.autoscale.device import card as cards
from memfit.autoscale.device.calibration import calibrate
from memfit.autoscale.device.hardware import EXPANDABLE_SEGMENTS, FIXED_SEGMENTS, GPU, MB
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.plan_cache import Entry
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.step import Step
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_recovery import CONVOLUTION_BACKWARD, Failing
from tests.parity import assert_parity, cross_entropy

GB = 1000 * MB
CPU = torch.device("cpu")


@pytest.fixture
def driver(monkeypatch):
    """An 8 GB card with 6 GB free beside the context, on Linux."""
    state = SimpleNamespace(free=6 * GB, fraction=1.0, settings=[], rates=GPU, calibrations=0)

    def measure(device, dtype, nominal):
        state.calibrations += 1
        return replace(state.rates, allocator=nominal.allocator)

    answers = {
        "mem_get_info": lambda device: (state.free, 8 * GB),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=8 * GB),
        "memory_reserved": lambda device: 0,
        "get_per_process_memory_fraction": lambda device: state.fraction,
        "set_per_process_memory_fraction": lambda share, d: setattr(state, "fraction", share),
        "empty_cache": lambda: None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    for name in cards._ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cards.platform, "system", lambda: "Linux")
    monkeypatch.setattr(cards.platform, "release", lambda: "6.8.0-generic")
    monkeypatch.setattr(cards.private, "configure_allocator", state.settings.append)
    monkeypatch.setattr(cards, "calibrate", measure)
    state.cap = lambda: round(state.fraction * 8 * GB) + GPU.context_bytes + cards.PAGE_BYTES
    return state


@pytest.fixture
def card(driver, monkeypatch):
    monkeypatch.setattr(Step, "card", cards.Card(CPU))
    return driver


def noting_the_cap(card, caps):
    """It cannot be traced, so it runs for real in planning too."""

    def layer(x, m):
        x = x - x[x > 0].mean()
        caps(card.cap())
        return x

    return Apply(layer)


@pytest.mark.parametrize(
    ("budget", "cap"), [("2GB", 2 * GB), ("min", 6.5 * GB), ("auto", 5850 * MB)]
)
def test_planning_and_the_step_are_capped_and_nothing_else(budget, cap, card, capsys):
    auto = Autoscaler(net(noting_the_cap(card, print)), cross_entropy, budget=budget)
    for call in (auto.prepare, auto.backward):
        call(*batch())
        assert set(map(int, capsys.readouterr().out.split())) == {cap}
        assert card.fraction == 1


@pytest.mark.parametrize("budget", ["12GB", "100%"])
def test_a_budget_is_cut_to_what_the_card_has_free(budget, card, caplog):
    auto = Autoscaler(net(), cross_entropy, budget=budget)
    for size in (3, 5):
        auto.backward(*batch(size))
        assert auto.plan.budget_bytes == 6.5 * GB
    assert caplog.text.count("Keeping to its 6.5 GB") == 1


def test_a_refusal_says_that_the_card_is_full(card):
    card.free = 0
    with pytest.raises(BudgetError, match="all that the card has free"):
        Autoscaler(net(), cross_entropy, budget="4GB").prepare(*batch())


def test_a_budget_too_small_to_measure_in_still_gets_its_figure(card):
    def allocate(cap):
        if cap < 600 * MB:
            raise torch.OutOfMemoryError("CUDA out of memory")

    auto = Autoscaler(net(noting_the_cap(card, allocate)), cross_entropy, budget="100MB")
    with pytest.raises(BudgetError, match="the smallest needs") as caught:
        auto.prepare(*batch())
    assert caught.value.minimum_bytes > GPU.context_bytes


def test_running_out_takes_a_quarter_off_the_step_and_nothing_off_the_context():
    entry = Entry(None, choice=Choice(None, Plan(8, 8, 900 * MB, 900 * MB, GB), 100 * MB, 500 * MB))
    entry.shrink()
    assert entry.ceiling == 825 * MB


@pytest.mark.parametrize(
    ("budget", "remedy"), [("2GB", "memory.budget=2500MB"), ("auto", "Close other programs")]
)
def test_the_remedy_depends_on_whether_our_cap_was_the_cause(budget, remedy, card):
    failing = Failing(RuntimeError("CUDA out of memory"), range(10**6), CONVOLUTION_BACKWARD)
    with pytest.raises(BudgetError, match=re.escape(remedy)), failing:
        Autoscaler(net(), cross_entropy, budget=budget).backward(*batch())


@pytest.mark.parametrize(
    ("system", "release", "given", "settings", "expands"),
    [
        ("Linux", "6.8", "", ["expandable_segments:True"], True),
        ("Linux", "6.8", "key:value", ["key:value,expandable_segments:True"], True),
        ("Linux", "6.8", "expandable_segments: True", [], True),
        ("Linux", "6.8", "expandable_segments:False", [], False),
        ("Linux", "6.8", "backend:cudaMallocAsync", [], False),
        ("Linux", "6.6-microsoft-standard-WSL2", "", [], False),
        ("Windows", "11", "", [], False),
    ],
)
def test_expandable_segments_are_used_where_they_work(
    system, release, given, settings, expands, driver, monkeypatch
):
    monkeypatch.setattr(cards.platform, "system", lambda: system)
    monkeypatch.setattr(cards.platform, "release", lambda: release)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", given)
    allocator = cards.Card(CPU).hardware(torch.float32).allocator
    assert driver.settings == settings
    assert allocator == (EXPANDABLE_SEGMENTS if expands else FIXED_SEGMENTS)


def test_a_driver_that_refuses_them_gets_fixed_segments_back(driver, monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("CUDA driver error: operation not supported")

    monkeypatch.setattr(torch, "empty", refuse)
    assert not cards.Card(CPU).has_expandable_segments
    assert driver.settings[-1] == "expandable_segments:False"


@pytest.mark.parametrize("allocator", [EXPANDABLE_SEGMENTS, FIXED_SEGMENTS])
@pytest.mark.parametrize("live", [MB, 400 * MB, 700 * MB, 20 * GB])
def test_the_allocators_reserve_converts_both_ways(allocator, live):
    assert allocator.live(allocator.reserved(live)) == pytest.approx(live)


def test_fixed_segments_leave_room_for_a_block_that_a_small_tensor_pins():
    """600 MB freed, then 100 MB cut from it, then 600 MB more."""
    assert FIXED_SEGMENTS.reserved(700 * MB) >= 1200 * MB


def test_the_plan_follows_the_cards_own_rates(driver, monkeypatch):
    def offloaded(**rates):
        driver.rates = replace(GPU, **rates)
        monkeypatch.setattr(Step, "card", cards.Card(CPU))
        model, data = net(*(nn.Conv2d(6, 6, 3, 1, 1) for _ in range(6))), batch(16, side=32)
        plain = Autoscaler(model, cross_entropy).prepare(*data).peak_bytes - GPU.context_bytes
        budget = GPU.context_bytes + plain // 2
        auto = assert_parity(model, cross_entropy, *data, budget=budget, micro_batch=8)
        return auto.plan.offloaded_bytes

    fast_bus = offloaded(flops_per_second=1e8, offload_bytes_per_second=1e12)
    assert fast_bus > offloaded(flops_per_second=1e15, offload_bytes_per_second=1e6)
    assert driver.calibrations == 2


def test_calibration_times_the_device_and_draws_nothing(monkeypatch):
    convolve, state = torch.nn.functional.conv2d, torch.get_rng_state()
    monkeypatch.setattr("memfit.autoscale.device.calibration._MAPS", (1, 8, 16, 16))
    quick = calibrate(CPU, torch.float32, GPU)
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda *a, **k: (time.sleep(0.05), convolve(*a, **k))[1]
    )
    slow = calibrate(CPU, torch.float32, GPU)
    assert slow.heavy_call_seconds > 0.04 > quick.heavy_call_seconds
    assert slow.flops_per_second < quick.flops_per_second != GPU.flops_per_second
    assert torch.equal(state, torch.get_rng_state())
