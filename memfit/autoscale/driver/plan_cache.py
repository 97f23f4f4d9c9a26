"""Keeps one route for each kind of batch, for as long as it stays right and fits."""

import logging
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from memfit.autoscale.capture.fallbacks import Fallbacks, Untraceable
from memfit.autoscale.device.budget import Budget, MemoryLimit
from memfit.autoscale.driver.agreement import agreed
from memfit.autoscale.driver.choice import Choice, Request
from memfit.autoscale.driver.pipeline import choose
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import format_bytes
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.step import Step, tensors_in

log = logging.getLogger("memfit")

_MOST_OPERATORS = 30_000
"""In the traces of all the shapes that are kept. A small network can so have hundreds."""
_CHANGES_IN_A_ROW = 3
"""After this many steps that each needed a new trace, tracing is given up."""
_SHRINK = 0.75


@dataclass
class Entry:
    choice: Choice | None = None
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    ceiling: int | None = None
    """A lower budget, learnt from running out of memory."""
    cap: int = 0
    """On a card, the most that the allocator may take: the budget, or else what was free."""
    overdrawn: bool = False
    """Planning ran out of the budget, and may take what is free to learn what the step needs."""
    changes: int = 0
    smallest: bool = False
    """Its plan is the smallest there is, and exceeds the ceiling."""

    @property
    def size(self) -> int:
        trace = getattr(self.choice and self.choice.route, "trace", None)
        return 50 + (len(trace.graph.nodes) if trace else 0)

    def shrink(self) -> None:
        """After running out of memory."""
        self.overdrawn = self.choice is None
        if self.choice:
            fixed = self.choice.resident + self.choice.context
            self.ceiling = fixed + int((self.choice.plan.peak_bytes - fixed) * _SHRINK)
            self.choice = None


def capped(step: Step, entry: Entry) -> AbstractContextManager[None]:
    return step.card.capped(entry.cap) if step.card else nullcontext()


class PlanCache:
    def __init__(self, budget: Budget, options: Options, explain: bool = False) -> None:
        self.budget, self.options, self._explain = budget, options, explain
        self._offload_failure: str | None = None
        self._card_is_short = False
        self._entries: OrderedDict[tuple[Hashable, tuple[Any, ...]], Entry] = OrderedDict()

    def entry(self, step: Step, inputs: Any, trainable: Hashable) -> Entry:
        tensors = tensors_in(inputs)
        modes = step.loss_fn is None, step.model.training
        kind = (step.device, step.autocast, step.shard, modes, trainable)
        key = (
            (kind, *((t.dtype, t.device, t.ndim) for t in tensors)),
            tuple(t.shape for t in tensors),
        )
        found = key if key in self._entries else self._roomier_plain_step(*key) or key
        entry = self._entries.setdefault(found, Entry())
        self._entries.move_to_end(found)
        while (
            len(self._entries) > 2 and sum(e.size for e in self._entries.values()) > _MOST_OPERATORS
        ):
            self._entries.popitem(last=False)
        return entry

    def _roomier_plain_step(self, kind: Hashable, shapes: tuple[Any, ...]) -> Any:
        """A batch no larger than one that runs plainly needs no planning of its own."""
        for key, entry in self._entries.items():
            route = entry.choice and entry.choice.route
            plain = isinstance(route, EagerRoute) and route == EagerRoute(route.step)
            if plain and key[0] == kind:
                sizes = zip(chain(*key[1]), chain(*shapes), strict=True)
                if all(new <= old for old, new in sizes):
                    return key
        return None

    def choice(self, entry: Entry, step: Step, inputs: Any, targets: Any, resident: int) -> Choice:
        """The entry's route, planned again if the code or the memory has changed."""
        resident = agreed(step.shard, "the resident bytes", resident, max)
        if entry.choice and not self._still_fits(entry.choice, resident):
            entry.choice = None
        if entry.choice and not self._still_holds(entry, entry.choice, step, inputs, targets):
            entry.choice = None
        if entry.choice is None:
            entry.choice = self._plan(entry, step, inputs, targets, resident)
            log.debug("%s", entry.choice.plan)
        return entry.choice

    def forbid_offload(self, reason: str) -> None:
        self._offload_failure = reason
        self.options = replace(self.options, offload=False)
        for entry in self._entries.values():
            if entry.choice and entry.choice.plan.offloaded_bytes:
                entry.choice = None

    def _still_fits(self, choice: Choice, resident: int) -> bool:
        if resident <= choice.resident:
            return True
        plan, growth = choice.plan, resident - choice.resident
        peak = plan.peak_bytes + growth
        budget = peak if self.budget.unit == "min" else plan.budget_bytes
        plain = plan.plain_peak_bytes + growth
        choice.plan = replace(plan, peak_bytes=peak, plain_peak_bytes=plain, budget_bytes=budget)
        choice.resident = resident
        return peak <= budget

    def _still_holds(
        self, entry: Entry, choice: Choice, step: Step, inputs: Any, targets: Any
    ) -> bool:
        if isinstance(choice.route, EagerRoute | AveragedRoute):
            return True
        trace = choice.route.trace
        in_model = trace.model_guard.change(inputs)
        in_loss = trace.loss_guard and trace.loss_guard.change(targets)
        changes = in_model or "", in_loss or ""
        in_model, in_loss = agreed(step.shard, "changes to the code", changes, max)
        change = in_model or in_loss
        entry.changes = entry.changes + 1 if change else 0
        if entry.changes >= _CHANGES_IN_A_ROW:
            reason, entry.changes = f"{change} changes from step to step", 0
            finding = Untraceable("model" if in_model else "loss", reason)
            entry.fallbacks = entry.fallbacks.after(finding)
        return not change

    def _plan(self, entry: Entry, step: Step, inputs: Any, targets: Any, resident: int) -> Choice:
        budget = self._budget_bytes(step, resident)
        budget = budget and agreed(step.shard, "the budget", budget, min)
        limit = budget and min(budget, entry.ceiling or budget)
        # Each card measures a little differently, and all the processes need one plan.
        hardware = agreed(step.shard, "the hardware", step.hardware, lambda each: each[0])
        memory = MemoryLimit(limit, resident, hardware)
        if step.card:
            entry.cap = budget if budget and not entry.overdrawn else step.card.available
        with capped(step, entry):
            request = Request(step, inputs, targets, self.options, memory, self._explain)
            choice, entry.fallbacks = choose(request, entry.fallbacks)
        entry.cap = budget or entry.cap
        peak = agreed(step.shard, "the peak", choice.plan.peak_bytes, max)
        if budget is not None and peak > budget:
            raise BudgetError(self._refusal(choice, budget), peak, budget, memory.peak(0, 0))
        entry.smallest = not memory.fits(peak)
        choice.plan = replace(choice.plan, peak_bytes=peak, budget_bytes=budget or peak)
        return choice

    def _budget_bytes(self, step: Step, resident: int) -> int | None:
        """Never more than a card has free, or its cap would limit nothing."""
        budget = self.budget.in_bytes(step.card, resident)
        if not (step.card and budget) or budget <= (available := step.card.available):
            return budget
        if not self._card_is_short:
            log.warning(
                "The budget of %s is more than %s has free. Keeping to its %s.",
                *(format_bytes(budget), step.device, format_bytes(available)),
            )
        self._card_is_short = True
        return available

    def _refusal(self, choice: Choice, budget: int) -> str:
        plan, options = choice.plan, self.options
        held_back = {
            f"micro_batch={options.micro_batch}": (options.micro_batch or 1) > 1,
            "checkpointing=False": options.checkpointing is False,
            "offload=False": not options.offload and not self._offload_failure,
        }
        lines = [
            f"No plan fits a budget of {format_bytes(budget)} ({budget} bytes): the smallest needs "
            f"{format_bytes(plan.peak_bytes)} ({plan.peak_bytes} bytes), of which "
            f"{format_bytes(choice.resident)} are weights, gradients and optimiser state."
        ]
        if any(held_back.values()):
            lines.append(
                f"It is held back by {' and '.join(k for k, v in held_back.items() if v)}."
            )
        if self._card_is_short:
            lines.append("That budget is all that the card has free.")
        if self._offload_failure:
            lines.append(f"Offload is off because {self._offload_failure}.")
        return " ".join([*lines, *(f"Note that {note}." for note in plan.notes)])
