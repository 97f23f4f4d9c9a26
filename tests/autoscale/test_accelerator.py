"""Budgets, caps and calibration, on the simulated GPU and by its own counters."""

import re
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

from memfit import Autoscaler, BudgetError, plan_of, wrap
from memfit.autoscale.device import accelerator as accelerators
from memfit.autoscale.device.accelerator import accelerator_of
from memfit.autoscale.device.calibration import calibrate
from memfit.autoscale.device.hardware import EXACT, EXPANDABLE_SEGMENTS, FIXED_SEGMENTS, GPU, MB
from memfit.autoscale.device.memory import DeviceMemory, memory_of
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.plan_cache import Entry
from memfit.autoscale.plan import Plan
from memfit.models import UNet
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_recovery import CONVOLUTION_BACKWARD, Failing
from tests.parity import assert_parity, assert_same, cross_entropy, plain_step, state_of
from tests.simulated import counter, reset_peak, set_counters

GB = 1000 * MB
CONTEXT = 1 << 29

pytestmark = pytest.mark.usefixtures("sim", "gpu")


@pytest.fixture
def with_a_context(sim):
    """The GPU has 6 GB free beside its context."""
    set_counters(capacity=6 * GB + CONTEXT, outside=CONTEXT)


def noting_the_cap(note):
    """It cannot be traced, so it runs for real in planning too."""

    def layer(x, m):
        x = x - x[x > 0].mean()
        note(counter("cap") + CONTEXT)
        return x

    return Apply(layer)


@pytest.mark.usefixtures("with_a_context")
@pytest.mark.parametrize(
    ("budget", "cap"),
    [("2GB", 2 * GB), ("min", 5800 * MB + CONTEXT), ("auto", 0.9 * (6 * GB + CONTEXT))],
)
def test_planning_and_the_step_are_capped_and_nothing_else(budget, cap):
    caps = []
    auto = Autoscaler(net(noting_the_cap(caps.append)), cross_entropy, budget=budget)
    for call in (auto.prepare, auto.backward):
        caps.clear()
        call(*batch())
        assert caps == [pytest.approx(cap, abs=2)]
        assert torch.sim.get_per_process_memory_fraction() == 1


@pytest.mark.usefixtures("with_a_context")
@pytest.mark.parametrize("budget", ["12GB", "100%"])
def test_a_budget_is_cut_to_what_is_free_less_a_margin(budget, caplog):
    auto = Autoscaler(net(), cross_entropy, budget=budget)
    for size in (3, 5):
        auto.backward(*batch(size))
        assert auto.plan.budget_bytes == 5800 * MB + CONTEXT
    assert caplog.text.count("Keeping to its 6.34 GB") == 1


@pytest.mark.usefixtures("with_a_context")
def test_what_the_libraries_take_in_calibration_is_not_promised(monkeypatch):
    def loading(memory, dtype, nominal, room):
        set_counters(outside=2 * GB)
        return nominal

    monkeypatch.setattr(accelerators, "calibrate", loading)
    caps = []
    Autoscaler(net(noting_the_cap(caps.append)), cross_entropy, budget="8GB").backward(*batch())
    free = counter("capacity") - 2 * GB
    assert caps[0] - CONTEXT == pytest.approx(free - 200 * MB, abs=2)


@pytest.mark.parametrize(
    ("outside", "counted"), [(0, 0), (20 * MB, 20 * MB), (700 * MB, 700 * MB), (5 * GB, GB)]
)
def test_the_memory_outside_the_allocator_is_measured(outside, counted):
    model, data = net(), batch()
    bare = Autoscaler(model, cross_entropy).prepare(*data).peak_bytes
    set_counters(outside=outside)
    extra = Autoscaler(model, cross_entropy).prepare(*data).peak_bytes - bare
    assert bare < MB
    assert counted <= extra <= 1.04 * counted + 1000


def test_auto_and_shares_are_of_the_gpu_and_not_of_the_host():
    set_counters(capacity=100 * MB)
    for budget, expected in (("auto", 90 * MB), ("25%", 25 * MB)):
        plan = Autoscaler(net(), cross_entropy, budget=budget).prepare(*batch())
        assert plan.budget_bytes == expected


def test_a_refusal_says_that_the_gpu_is_full():
    model, data = net(), batch(side=64)
    Autoscaler(model, cross_entropy).prepare(*data)
    set_counters(capacity=counter("live") + 100_000)
    with pytest.raises(BudgetError, match="all that the GPU has free"):
        Autoscaler(model, cross_entropy, budget="4GB", bands=1).prepare(*data)


def test_a_budget_too_small_to_measure_in_still_gets_its_figure():
    model, data = net(Apply(lambda x, m: x - x[x > 0].mean())), batch(side=64)
    with pytest.raises(BudgetError, match="the smallest needs") as caught:
        Autoscaler(model, cross_entropy, budget="2MB").prepare(*data)
    assert caught.value.minimum_bytes > 2 * MB


def test_the_budget_that_a_refusal_offers_lasts_while_the_loop_keeps_its_losses():
    model, data = net(), batch(side=32)
    with pytest.raises(BudgetError) as caught:
        Autoscaler(model, cross_entropy, budget="300kB").prepare(*data)
    budget = caught.value.minimum_bytes
    auto = Autoscaler(model, cross_entropy, budget=budget)
    losses = [auto.backward(*data) for _ in range(4)]
    assert (len(losses), auto.plan.budget_bytes) == (4, budget)


def test_running_out_takes_a_quarter_off_the_step_and_nothing_off_the_context():
    entry = Entry(None, choice=Choice(None, Plan(8, 8, 900 * MB, 900 * MB, GB), 100 * MB, 500 * MB))
    entry.shrink()
    assert entry.ceiling == 825 * MB


@pytest.mark.parametrize(
    ("budget", "remedy"), [("2GB", "memory.budget=2500MB"), ("auto", "Close other programs")]
)
def test_the_remedy_depends_on_whether_our_cap_was_the_cause(budget, remedy):
    failing = Failing(RuntimeError("CUDA out of memory"), range(10**6), CONVOLUTION_BACKWARD)
    with pytest.raises(BudgetError, match=re.escape(remedy)), failing:
        Autoscaler(net(), cross_entropy, budget=budget).backward(*batch())


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_plain_step_recovers_when_another_program_takes_the_memory(wrapped, caplog):
    def two_steps(take, between):
        torch.manual_seed(0)
        model = net(nn.Dropout(0.2), *(nn.Tanh() for _ in range(8)))
        step = take(model)
        for _ in range(2):
            step()
        between()
        return state_of(step(), model), model

    def plainly(model):
        return lambda: plain_step(model, cross_entropy, *data)

    def ours(model):
        if wrapped:
            return plainly(wrap(model))
        return lambda auto=Autoscaler(model, cross_entropy): auto.backward(*data)  # noqa: B008

    data = batch(12, side=32)
    expected = two_steps(plainly, reset_peak)[0]
    left = (counter("peak") - counter("live")) * 2 // 3
    state, model = two_steps(ours, lambda: set_counters(capacity=counter("live") + left))
    assert_same(state, expected)
    assert "Out of memory" in caplog.text
    assert not wrapped or plan_of(model).relative_time


@pytest.mark.parametrize("share", [2, 4, 8])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_its_own_counter_keeps_to_the_budget_and_near_the_prediction(precision, share, sim):
    model = UNet(3, width=8, depth=2).to(sim)
    data = torch.randn(8, 3, 96, 96), torch.randint(3, (8, 96, 96))
    plain = Autoscaler(model, cross_entropy, precision=precision).prepare(*data).peak_bytes
    auto = Autoscaler(model, cross_entropy, budget=plain // share, precision=precision)
    reset_peak()
    for _ in range(2):
        auto.backward(*data)
    assert 0.85 * auto.plan.peak_bytes < counter("peak") <= auto.plan.peak_bytes <= plain // share


@pytest.mark.parametrize("allocator", [EXPANDABLE_SEGMENTS, FIXED_SEGMENTS])
@pytest.mark.parametrize("live", [MB, 400 * MB, 700 * MB, 20 * GB])
def test_the_allocators_reserve_converts_both_ways(allocator, live):
    assert allocator.live(allocator.reserved(live)) == pytest.approx(live)


def test_fixed_segments_leave_room_for_a_block_that_a_small_tensor_pins():
    """600 MB freed, then 100 MB cut from it, then 600 MB more."""
    assert FIXED_SEGMENTS.reserved(700 * MB) >= 1200 * MB


@pytest.mark.parametrize(("cached", "allocator"), [(0, EXACT), (2 * MB, FIXED_SEGMENTS)])
def test_gaps_are_expected_of_an_allocator_that_caches(cached, allocator, sim, monkeypatch):
    monkeypatch.setattr(DeviceMemory, "reserved", lambda self: self.allocated() + cached)
    assert accelerator_of(sim).allocator == allocator


def test_the_plan_follows_the_gpus_own_rates(monkeypatch):
    def offloaded(**rates):
        def measure(memory, dtype, nominal, room):
            calibrations.append(room)
            return replace(nominal, **rates)

        monkeypatch.setattr(accelerators, "_accelerators", {})
        monkeypatch.setattr(accelerators, "calibrate", measure)
        model, data = net(*(nn.Conv2d(6, 6, 3, 1, 1) for _ in range(6))), batch(16, side=32)
        budget = Autoscaler(model, cross_entropy).prepare(*data).peak_bytes * 2 // 3
        auto = assert_parity(model, cross_entropy, *data, budget=budget, micro_batch=8)
        return auto.plan.offloaded_bytes

    calibrations = []
    fast_bus = offloaded(flops_per_second=1e8, offload_bytes_per_second=1e12)
    assert fast_bus > offloaded(flops_per_second=1e15, offload_bytes_per_second=1e6)
    assert len(calibrations) == 2


def test_calibration_times_the_device_inside_its_room_and_draws_nothing(sim, monkeypatch):
    convolve, states = torch.nn.functional.conv2d, state_of(None)
    reset_peak()
    with torch.device(sim):  # The copies that it times must still go to the host.
        quick = calibrate(memory_of(sim), torch.float32, GPU, 2 * MB)
    assert counter("peak") - counter("live") < 2 * MB < counter("transferred")
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda *a, **k: (time.sleep(0.05), convolve(*a, **k))[1]
    )
    slow = calibrate(memory_of(sim), torch.float32, GPU, 2 * MB)
    assert slow.heavy_call_seconds > 0.04
    assert slow.flops_per_second < quick.flops_per_second != GPU.flops_per_second
    assert_same(state_of(None), states)


@pytest.mark.parametrize(("copies", "workspace"), [(0, 0), (1, 1), (3, 1.5), (9, 2)])
def test_calibration_measures_a_convolutions_workspace(copies, workspace, sim, monkeypatch):
    def convolve(x, *args, plain=torch.nn.functional.conv2d, **options):
        x.new_empty(copies, *x.shape)
        return plain(x, *args, **options)

    monkeypatch.setattr("memfit.autoscale.device.calibration._SECONDS_EACH", 0)
    monkeypatch.setattr(torch.nn.functional, "conv2d", convolve)
    assert calibrate(memory_of(sim), torch.float32, GPU, MB).convolution_workspace == workspace
