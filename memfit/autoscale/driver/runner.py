"""Gets one step done: plans it, runs it, and does it again under a smaller plan if it must."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from memfit.autoscale.capture.snapshot import Buffers
from memfit.autoscale.device.budget import SHARE_OF_FREE
from memfit.autoscale.driver.agreement import (
    OutOfMemory,
    Setback,
    StoreFailed,
    agreed,
    tried_together,
)
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.plan_cache import Entry, PlanCache, capped
from memfit.autoscale.errors import BudgetError, is_out_of_memory
from memfit.autoscale.plan import Plan, format_bytes
from memfit.autoscale.state.commit import make_ready
from memfit.autoscale.state.random_state import RandomState
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.step import Outcome, Step

log = logging.getLogger("memfit")

T = TypeVar("T")

_TRIES_OF_THE_SMALLEST_PLAN = 3
_RAISE = 1.25
"""By how much to raise a budget that proved too small for a plan that should have fitted."""


class Attempt:
    """A batch, and the state to go back to if its step fails."""

    def __init__(self, step: Step, inputs: Any, targets: Any) -> None:
        self.step, self.inputs, self.targets = step, inputs, targets
        roots = [root for root in (step.model, step.loss_fn) if isinstance(root, nn.Module)]
        modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self.weights: list[Tensor] = list(
            dict.fromkeys(p for m in modules for p in m.parameters(False))
        )
        if any(map(is_lazy, self.weights)):
            raise ValueError("The model has lazy layers. Run it once, so that their weights exist.")
        self._random_state = RandomState(step.device)
        try:
            self.buffers = Buffers(modules)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            _free_memory(step.device)
            self.buffers = Buffers(modules)

    def undo(self, random_state: bool = True) -> None:
        self.buffers.restore()
        if random_state:
            self._random_state.restore()


class Runner:
    def __init__(self, plans: PlanCache, resident: Resident) -> None:
        self._plans, self._resident = plans, resident

    def plan(self, attempt: Attempt) -> Choice:
        def plan_once(entry: Entry) -> Choice:
            choice = self._choice(attempt, entry, training=True)
            plan = agreed(attempt.step.shard, "the plan", choice.plan, lambda plans: plans[0])
            return replace(choice, plan=plan)

        return self._persevere(attempt, plan_once)

    def run(self, attempt: Attempt, scale: float) -> tuple[Outcome, Plan]:
        return self._persevere(attempt, partial(self._run_once, attempt, scale))

    def _persevere(self, attempt: Attempt, work: Callable[[Entry], T | Setback]) -> T:
        last_tries = 0
        while True:
            entry = self._entry(attempt)
            try:
                result = tried_together(attempt.step.shard, partial(work, entry))
            except Exception:
                attempt.undo()
                raise
            if not isinstance(result, Setback):
                return result
            _free_memory(attempt.step.device)
            attempt.undo()
            if isinstance(result, OutOfMemory):
                last_tries += entry.choice is None or entry.smallest
                if last_tries == _TRIES_OF_THE_SMALLEST_PLAN:
                    raise _exhausted(attempt.step, entry, result.cause)
                log.warning(
                    "Out of memory; repeating the step under a smaller plan. (%s)", result.cause
                )
                entry.shrink()
            elif isinstance(result, StoreFailed):
                log.warning("Going on without offload: %s.", result.reason)
                self._plans.forbid_offload(result.reason)
            else:
                entry.choice, entry.fallbacks = None, entry.fallbacks.after(result)

    def _run_once(
        self, attempt: Attempt, scale: float, entry: Entry
    ) -> tuple[Outcome, Plan] | Setback:
        step = attempt.step
        choice = self._choice(attempt, entry, training=step.loss_fn is not None)
        with capped(step, entry):
            outcome = choice.route.run(attempt.inputs, attempt.targets, scale)
            if not isinstance(outcome, Outcome):
                return outcome
            if step.loss_fn is not None:
                make_ready(outcome, scale, attempt.buffers.then_and_now())
        finite = outcome.forward_is_finite, outcome.is_finite
        finite = agreed(step.shard, "the end of the step", finite, min)
        outcome.forward_is_finite, outcome.is_finite = finite
        return outcome, choice.plan

    def _entry(self, attempt: Attempt) -> Entry:
        trainable = tuple((weight.requires_grad, weight.dtype) for weight in attempt.weights)
        return self._plans.entry(attempt.step, attempt.inputs, trainable)

    def _choice(self, attempt: Attempt, entry: Entry, training: bool) -> Choice:
        step = attempt.step
        buffers = [buffer for buffer, _ in attempt.buffers.then_and_now()]
        resident = self._resident.bytes(attempt.weights, buffers * 2, step.device, training)
        return self._plans.choice(entry, step, attempt.inputs, attempt.targets, resident)


def _free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _exhausted(step: Step, entry: Entry, cause: str) -> BudgetError:
    available = step.card.available if step.card else 0
    if 0 < entry.cap < SHARE_OF_FREE * available:  # Then our own cap was the cause.
        megabytes = math.floor(min(_RAISE * entry.cap, available) / 1e6)
        return BudgetError(
            f"The step ran out of its budget of {format_bytes(entry.cap)} even under the smallest "
            f"plan ({cause}). The card has {format_bytes(available)} for it, so raise the budget: "
            f"memory.budget={megabytes}MB, or in your own loop budget='{megabytes}MB'.",
            megabytes * 10**6,
            entry.cap,
            entry.cap,
        )
    return BudgetError(
        f"The device ran out of memory even under the smallest plan ({cause}). Close other "
        "programs that use it, or make the batch, the crop or the precision smaller.",
        entry.choice.plan.peak_bytes if entry.choice else 0,
    )
