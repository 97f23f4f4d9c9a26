"""The Cityscapes step under budgets, recovery from a real shortage, and the host's waits."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.cases import CITYSCAPES, Problem, Variant
from benchmarks.gauge import bytes_of
from benchmarks.verdict.checks import Check, NotApplicableError, Result, Setup, memfits_warnings
from memfit import Autoscaler, BudgetError
from memfit.autoscale.device.calibration import synchronize
from memfit.autoscale.device.card import card_of
from memfit.autoscale.device.host import read_counter
from memfit.autoscale.plan import format_bytes

_GIGABYTES = 8, 4, 2, 1
_SMALL_UNIT = 20 * 10**6


def checks(setup: Setup) -> dict[str, Check]:
    context = measure.context_bytes(_problem(setup))
    sizes = [context + n * _SMALL_UNIT if setup.small else n * 10**9 for n in _GIGABYTES]
    found: dict[str, Check] = {format_bytes(size): partial(_budget, size) for size in sizes}
    return found | {"recovery": _recovery, "waits": _waits}


def _problem(setup: Setup) -> Problem:
    problem = replace(CITYSCAPES, device=setup.device)
    return replace(problem, model="unet", batch=8, size=96) if setup.small else problem


def loaded(problem: Problem) -> list[Tensor]:
    """As a loader gives it: on the host, and pinned for a card."""
    return [t if problem.device == "cpu" else t.pin_memory() for t in problem.data()]


def _budget(budget: int, setup: Setup) -> Result:
    """A budget that is refused before the first step is replaced by the one that is offered."""
    if setup.is_cuda and budget > (free := card_of(torch.device(setup.device)).available):
        raise NotApplicableError(f"the card has {format_bytes(free)} free")
    try:
        return _train(budget, setup)
    except _RefusedError as error:
        (minimum,) = error.args
    result = _train(minimum, setup)
    summary = f"refused for the {format_bytes(minimum)} that it needs, in which: {result.summary}"
    return replace(result, summary=summary, figures=result.figures | {"refused_bytes": budget})


class _RefusedError(Exception):
    pass


def _train(budget: int, setup: Setup) -> Result:
    """Many steps with their updates, so that fragmentation shows."""
    problem, gauge = _problem(setup), setup.gauge()
    measure.warm_up(problem, Variant("memfit"))
    model, batch, steps = problem.build(), loaded(problem), 2 if setup.small else 20
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    auto = Autoscaler(model, problem.loss, budget=budget, optimizer=optimizer)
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
    seconds, context = (time.perf_counter() - start) / steps, measure.context_bytes(problem)
    peak, live = gauge.peak() + context, gauge.live_peak() + context
    if peak > budget:
        faults.append("the budget is exceeded")
    summary = (
        f"peak {format_bytes(peak)}, live {format_bytes(live)}, predicted "
        f"{format_bytes(plan.peak_bytes)}; {seconds:.2f} s a step; {plan.means}"
    )
    figures = {"budget_bytes": budget, "peak_bytes": peak, "live_bytes": live, "steps": steps}
    figures |= {"seconds_a_step": seconds, "plan": plan.as_dict()}
    return Result.judged(summary, figures, list(dict.fromkeys(faults)))


@contextmanager
def _only(spare: int, setup: Setup) -> Iterator[None]:
    """The allocator really fails past `spare` more bytes, and memfit is not told."""
    setup.gauge().start()
    if setup.is_cuda:
        total = torch.cuda.get_device_properties(setup.device).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
        undo = partial(torch.cuda.set_per_process_memory_fraction, 1.0)
    else:
        import resource  # Linux alone gets here.

        before = resource.getrlimit(resource.RLIMIT_DATA)
        limit = read_counter("/proc/self/status", "VmData") + spare
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
        undo = partial(resource.setrlimit, resource.RLIMIT_DATA, before)
    try:
        yield
    finally:
        undo()


def _recovery(setup: Setup) -> Result:
    problem = Problem("unet", 8, 64 if setup.small else 192, setup.device)
    twin, model = problem.build().double(), problem.build().double()
    images, masks = problem.data()
    problem.loss(twin(images.to(setup.device).double()), masks.to(setup.device)).backward()
    auto, images = Autoscaler(model, problem.loss), images.double()
    first = auto.prepare(images, masks)
    spare = (first.peak_bytes - measure.context_bytes(problem)) // 2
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


def _waits(setup: Setup) -> Result:
    if not setup.is_cuda:
        raise NotApplicableError("the host waits only for a card")
    problem = Problem("unet", 8, 128, setup.device, bootstrapped=True)
    auto, batch = Autoscaler(problem.build(), problem.loss, budget="min"), loaded(problem)
    auto.backward(*batch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            auto.backward(*batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchroniz" in str(w.message)]
    faults = [] if len(places) == 1 else ["a staged step should wait once"]
    return Result.judged(f"{len(places)} in {auto.plan.means}", {"waits": places}, faults)
