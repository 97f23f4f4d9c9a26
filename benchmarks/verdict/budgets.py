"""The Cityscapes step under budgets, recovery from a real shortage, and the host's waits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.cases import CITYSCAPES, Problem, Variant
from benchmarks.gauge import bytes_of
from benchmarks.verdict.checks import (
    PASSED,
    Check,
    NotApplicableError,
    Result,
    Setup,
    memfits_warnings,
    titled,
)
from memfit import Autoscaler, BudgetError
from memfit.autoscale.device.host import read_counter
from memfit.autoscale.device.memory import synchronize
from memfit.autoscale.driver.plan_cache import PlanCache
from memfit.autoscale.plan import format_bytes
from memfit.autoscale.state import commit

_GIGABYTES = 8, 4, 2, 1
_SMALL_UNIT = 20 * 10**6


def checks(setup: Setup) -> dict[str, Check]:
    found: dict[str, Check] = {}
    for precision in setup.precisions:
        for count in _GIGABYTES:
            size = count * (_SMALL_UNIT if setup.small else 10**9)
            found[titled(format_bytes(size), precision)] = partial(_budget, size, precision)
    return found | {
        "a GPU that is nearly full": _nearly_full,
        "recovery": _recovery,
        "waits": partial(_waits, {}),
        "waits, in bands": partial(_waits, {"bands": 4}),
    }


def _problem(precision: str | None, setup: Setup) -> Problem:
    problem = replace(CITYSCAPES, device=setup.device, precision=precision)
    return replace(problem, model="unet", batch=8, size=96) if setup.small else problem


def _budget(budget: int, precision: str | None, setup: Setup) -> Result:
    """A budget that is refused before the first step is replaced by the one that is offered."""
    problem = _problem(precision, setup)
    budget += measure.context_here(problem) if setup.small else 0
    if setup.accelerator and budget > (free := setup.accelerator.largest_budget):
        raise NotApplicableError(f"the GPU has {format_bytes(free)} free")
    try:
        return _train(budget, problem, setup)
    except _RefusedError as error:
        (minimum,) = error.args
    result = _train(minimum, problem, setup)
    summary = f"refused for the {format_bytes(minimum)} that it needs, in which: {result.summary}"
    return replace(result, summary=summary, figures=result.figures | {"refused_bytes": budget})


class _RefusedError(Exception):
    pass


def _train(budget: int, problem: Problem, setup: Setup) -> Result:
    """Take many steps with their updates, so that fragmentation shows."""
    gauge = setup.gauge()
    measure.warm_up(problem, Variant("memfit"))
    model, batch = problem.build(), setup.loaded(problem.data())
    steps, retries = 2 if setup.small else 20, _retries(setup)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    auto = Autoscaler(
        model, problem.loss, budget=budget, optimizer=optimizer, precision=problem.precision
    )
    gauge.start(held=bytes_of(model))
    with memfits_warnings() as faults:
        try:
            plan = auto.prepare(*batch)
        except BudgetError as error:
            raise _RefusedError(error.minimum_bytes) from None
        start = time.perf_counter()
        for _ in range(steps):
            auto.backward(*batch)
            optimizer.step()
            optimizer.zero_grad()
        synchronize(torch.device(setup.device))
    seconds, retries = (time.perf_counter() - start) / steps, _retries(setup) - retries
    context = setup.accelerator.context if setup.accelerator else 0
    peak, live = gauge.peak() + context, gauge.live_peak() + context
    if peak > budget:
        faults.append("the budget is exceeded")
    summary = (
        f"peak {format_bytes(peak)}, live {format_bytes(live)}, predicted "
        f"{format_bytes(plan.peak_bytes)}; {seconds:.2f} s a step; the allocator emptied its "
        f"cache {retries} times; {plan.means}"
    )
    figures = {"budget_bytes": budget, "peak_bytes": peak, "live_bytes": live, "steps": steps}
    figures |= {"seconds_a_step": seconds, "num_alloc_retries": retries, "plan": plan.as_dict()}
    return Result.judged(summary, figures, list(dict.fromkeys(faults)))


def _retries(setup: Setup) -> int:
    """At its cap, torch's allocator waits for the GPU and empties its cache before it fails."""
    return setup.accelerator.memory.statistic("num_alloc_retries") if setup.accelerator else 0


def _nearly_full(setup: Setup) -> Result:
    """A budget above what is free must leave the driver room for the kernels that it loads."""
    if not (accelerator := setup.accelerator):
        raise NotApplicableError("only a GPU's budget is cut to what is free")
    problem, left = _problem(None, setup), 2 * _SMALL_UNIT if setup.small else 3 * 10**9
    setup.gauge().start()
    taken = max(0, accelerator.memory.free_and_total()[0] - left)
    _ballast = torch.empty(taken, dtype=torch.uint8, device=setup.device)
    auto, batch = Autoscaler(problem.build(), problem.loss, budget="1TB"), problem.data()
    with memfits_warnings() as said:
        for _ in range(2):
            auto.backward(*batch)
    faults = [message for message in said if "Keeping to" not in message]
    summary = f"with {format_bytes(left)} free: {auto.plan.means}"
    return Result.judged(summary, {"plan": auto.plan.as_dict()}, faults)


@contextmanager
def _only(spare: int, setup: Setup) -> Iterator[None]:
    """The allocator really fails past `spare` more bytes, and memfit is not told."""
    setup.gauge().start()
    if accelerator := setup.accelerator:
        with accelerator.capped(accelerator.memory.reserved() + spare):
            yield
        return
    import resource  # Linux alone gets here.

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = read_counter("/proc/self/status", "VmData") + spare
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _recovery(setup: Setup) -> Result:
    setup.require("float64")
    problem = Problem("unet", 8, 64 if setup.small else 192, setup.device)
    twin, model = problem.build().double(), problem.build().double()
    images, masks = problem.data()
    problem.loss(twin(images.to(setup.device).double()), masks.to(setup.device)).backward()
    auto, images = Autoscaler(model, problem.loss), images.double()
    first = auto.prepare(images, masks)
    spare = (first.peak_bytes - measure.context_here(problem)) // 2
    with _only(spare, setup), memfits_warnings() as said:
        auto.backward(images, masks)

    def state(net: torch.nn.Module) -> Tensor:
        tensors = *(weight.grad for weight in net.parameters()), *net.buffers()
        return torch.cat([tensor.flatten() for tensor in tensors])

    error = float((state(model) - state(twin)).abs().max())
    repeats = sum("Out of memory" in message for message in said)
    faults = [] if repeats else ["memory did not run out"]
    if not error <= 1e-9:
        faults.append("the step differs")
    summary = f"with {format_bytes(spare)} left, {repeats} repeats, and off by {error:.1e}"
    figures = {"error": error, "repeats": repeats, "plan": auto.plan.as_dict()}
    return Result.judged(summary, figures, faults)


def _waits(options: dict[str, Any], setup: Setup) -> Result:
    """Any wait but the step's last raises. A warning under `torch.ops` would miss `warnings`."""
    set_mode = getattr(torch.get_device_module(setup.device), "set_sync_debug_mode", None)
    if set_mode is None:
        raise NotApplicableError("torch reports no waits for this device")
    problem, read = Problem("unet", 8, 128, setup.device, bootstrapped=True), commit._read
    auto = Autoscaler(problem.build(), problem.loss, budget="min", **options)
    with mock.patch.object(PlanCache, "may_offload_weights", False):  # Their copies do block.
        auto.backward(*(batch := setup.loaded(problem.data())))

    def last_wait(numbers: list[Tensor]) -> list[float]:
        set_mode("default")
        return read(numbers)

    try:
        with mock.patch.object(commit, "_read", last_wait):
            set_mode("error")
            auto.backward(*batch)
    finally:
        set_mode("default")
    return Result(PASSED, f"one, in {auto.plan.means}", {"plan": auto.plan.as_dict()})
