"""Memory against time, with one variant on the device at a time."""

import time
from functools import partial
from typing import Any

import torch

from benchmarks import measure
from benchmarks.cases import Problem, Stepper, Variant
from benchmarks.gauge import bytes_of
from benchmarks.verdict.checks import (
    MEASURED,
    Check,
    NotApplicableError,
    Result,
    Setup,
    memfits_warnings,
    titled,
)
from memfit import BudgetError
from memfit.autoscale.device.memory import synchronize
from memfit.autoscale.plan import format_bytes


def checks(setup: Setup) -> dict[str, Check]:
    found: dict[str, Check] = {}
    for precision in setup.precisions:
        kinds = {"plain": _plain, "torch's checkpointing": _checkpointing}
        kinds |= {f"memfit, 1/{factor}": partial(_memfit, factor) for factor in (2, 4, 10)}
        found |= {titled(name, precision): partial(kind, precision) for name, kind in kinds.items()}
    return found


def _problem(precision: str | None, setup: Setup) -> Problem:
    """Return a problem with a batch at which the plain step fits the GPU."""
    setup.require(precision)
    if setup.small:
        return Problem("unet", 32, 96, setup.device, precision)
    total = setup.accelerator.total if setup.accelerator else torch.inf
    batch = 16 if total > 6e9 else 8 if total > 3e9 else 4
    return Problem("hardnet", batch, 512, setup.device, precision)


def _plain(precision: str | None, setup: Setup) -> Result:
    figures = _measured(Variant("plain"), precision, setup)
    peak, milliseconds = format_bytes(figures["peak_bytes"]), 1000 * figures["seconds"]
    return Result(MEASURED, f"{_problem(precision, setup)}: {peak}, {milliseconds:.0f} ms", figures)


def _checkpointing(precision: str | None, setup: Setup) -> Result:
    plain, figures = (
        _baseline(precision, setup),
        _measured(Variant("checkpointing"), precision, setup),
    )
    return Result(MEASURED, _against(plain, figures), figures)


def _memfit(factor: int, precision: str | None, setup: Setup) -> Result:
    plain, context = _baseline(precision, setup), measure.context_here(_problem(precision, setup))
    allowed = plain["peak_bytes"] // factor
    variant = Variant("memfit", {"budget": allowed + context})
    with memfits_warnings() as faults:
        figures = _measured(variant, precision, setup)
    if figures["peak_bytes"] > allowed:
        faults.append("the budget is exceeded")
    return Result.judged(f"{_against(plain, figures)}; {figures['means']}", figures, faults)


def _baseline(precision: str | None, setup: Setup) -> dict[str, Any]:
    if not (figures := setup.earlier[titled("plain", precision)]):
        raise NotApplicableError("the plain step was not measured")
    return figures


def _against(plain: dict[str, Any], figures: dict[str, Any]) -> str:
    less, ratio = plain["peak_bytes"] / figures["peak_bytes"], figures["seconds"] / plain["seconds"]
    return f"{less:.2f} times less memory, in {ratio:.2f} times the time"


def _measured(variant: Variant, precision: str | None, setup: Setup) -> dict[str, Any]:
    """Return the peak over planning and all the steps, and the best time after the first step."""
    problem, gauge = _problem(precision, setup), setup.gauge()
    measure.warm_up(problem, variant)
    model, batch = problem.build(), setup.loaded(problem.data())
    step, seconds = Stepper(problem, variant, model), []
    gauge.start(held=bytes_of(model))
    try:
        step.prepare(*batch)
    except BudgetError as error:
        needed = format_bytes(error.minimum_bytes - measure.context_here(problem))
        raise NotApplicableError(f"refused, as the smallest plan needs {needed}") from None
    for _ in range(2 if setup.small else 6):
        start = time.perf_counter()
        step(*batch)
        synchronize(torch.device(setup.device))
        seconds.append(time.perf_counter() - start)
        model.zero_grad()
    figures = {"peak_bytes": gauge.peak(), "seconds": min(seconds[1:])}
    if step.auto:
        figures |= {"means": step.auto.plan.means, "plan": step.auto.plan.as_dict()}
    return figures
