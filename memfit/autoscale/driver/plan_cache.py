"""Keeps the routes that have been planned, for as long as they fit."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from memfit.autoscale.capture.shadow_run import ShadowRun
from memfit.autoscale.device.budget import Budget, MemoryLimit
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.driver.agreement import agreed
from memfit.autoscale.driver.choice import Choice, RealBytes, Request
from memfit.autoscale.driver.known_tapes import KnownTapes
from memfit.autoscale.driver.pipeline import choose_route
from memfit.autoscale.driver.placing import Placed, Placing
from memfit.autoscale.driver.self_check import with_sound_layouts
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.errors import BudgetError, OffloadError
from memfit.autoscale.plan import format_bytes
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.schedule.known import KnownSchedules
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.placement import Moved, Placement, among_processes
from memfit.autoscale.state.resident import ResidentBytes
from memfit.autoscale.state.step import Step

log = logging.getLogger("memfit")

_MOST_ENTRIES = 600
_MOST_KINDS = 32
_SHRINK = 0.75
_SLACK_BYTES = 1 << 16
_MARGIN, _MARGIN_AFTER_GROWTH = 1.05, 1.25
"""Eager code gets this much room, since its sizes may depend on the batch."""


@dataclass
class Entry:
    """Holds what is known of one kind of step, at one size of its inputs."""

    tapes: KnownTapes
    memory: MemoryLimit | None = None
    budget: int | None = None
    choice: Choice | None = None
    """This is the latest. An eager one serves the next steps too, which are only watched."""
    is_steady: bool = True
    """The latest step took the same way as the one before it, so the next one probably will."""
    totals: list[int] = field(default_factory=list)
    plain_bytes: int = 0
    """These two describe the latest recorded step, for a `Watch` to compare others with."""
    written: list[Tensor] = field(default_factory=list)
    """An eager step writes to these, beside its buffers and its batch."""
    writes_to_batch: bool = False
    ceiling: int | None = None
    """This is a lower budget, learnt from running out of memory."""
    cap: int = 0
    """On a GPU the step may take this much: the budget, or else what was free."""
    overdrawn: bool = False
    """A step ran out of the budget before it had a plan, and may take what is free to get one."""
    moves: int = 0
    """This is `Placement.moves` as it was when the memory was measured."""

    @property
    def is_eager(self) -> bool:
        return self.choice is not None and self.choice.is_eager

    @property
    def room(self) -> float:
        """Return the bytes that the budget leaves for tensors. The budget "min" leaves none."""
        return (self.memory and self.memory.for_tensors(0)) or 0

    def shrink(self) -> None:
        """Lower the budget after running out of memory."""
        self.overdrawn = self.choice is None
        if self.choice:
            fixed = self.choice.resident + self.choice.context
            self.ceiling = fixed + int((self.choice.plan.peak_bytes - fixed) * _SHRINK)
        self.choice = self.memory = None

    def capped(self, step: Step) -> AbstractContextManager[None]:
        if not (step.accelerator and self.memory):
            return nullcontext()
        return step.accelerator.capped(self.cap - self.memory.hardware.context_bytes)


class PlanCache:
    def __init__(self, budget: Budget, options: Options, explain: bool = False) -> None:
        self.budget, self.options, self.explain = budget, options, explain
        self._offload_failure: str | None = None
        self._gpu_is_short = self._has_placed = False
        self.schedules = KnownSchedules()
        self._entries: OrderedDict[tuple[Hashable, tuple[Any, ...]], Entry] = OrderedDict()
        self._tapes: OrderedDict[Hashable, KnownTapes] = OrderedDict()

    def __reduce__(self) -> Any:
        """A copy plans for itself."""
        return PlanCache, (self.budget, self.options, self.explain)

    @property
    def latest_entry(self) -> Entry | None:
        return next(reversed(self._entries.values()), None)

    def entry(self, step: Step, sizes: tuple[Any, Any], resident: ResidentBytes) -> Entry:
        trainable = tuple((weight.requires_grad, weight.dtype) for weight in step.weights)
        modes = step.loss_fn is None, step.model.training
        kinds, shapes = sizes
        kind = step.device, step.autocast, step.shard, modes, trainable, step.part
        key = (kind, kinds), shapes
        found = key if key in self._entries else self._roomier_plain_step(*key) or key
        tapes = _recent(self._tapes, kind, KnownTapes, _MOST_KINDS)
        entry: Entry = _recent(self._entries, found, lambda: Entry(tapes), _MOST_ENTRIES)
        entry.tapes = tapes
        if entry.moves != Placement.moves:
            entry.moves, entry.memory, entry.choice = Placement.moves, None, None
        self._measure(entry, step, agreed(step.shard, "the resident bytes", resident, max))
        if entry.choice and not self.still_fits(entry, entry.choice):
            entry.choice = None
        return entry

    def _roomier_plain_step(self, kind: Hashable, shapes: tuple[Any, ...]) -> Any:
        """A batch no larger than one that runs plainly needs no planning of its own."""
        for key, entry in self._entries.items():
            if entry.choice and entry.choice.route == EagerRoute() and key[0] == kind:
                sizes = zip(chain(*key[1]), chain(*shapes), strict=True)
                if all(new <= old for old, new in sizes):
                    return key
        return None

    def _measure(self, entry: Entry, step: Step, measured: ResidentBytes) -> None:
        resident, update = measured
        if entry.memory and resident <= entry.memory.resident and update <= entry.memory.update:
            return
        resident += _slack(step)
        # This comes first, since measuring a GPU loads libraries that take some of its memory.
        hardware = step.hardware(self.budget.in_bytes(step.accelerator, resident))
        hardware = with_sound_layouts(hardware, step.device)
        hardware = agreed(step.shard, "the hardware", hardware, _common_hardware)
        budget = self._budget_bytes(step, resident)
        entry.budget = budget = budget and agreed(step.shard, "the budget", budget, min)
        limit = budget and min(budget, entry.ceiling or budget)
        entry.memory = MemoryLimit(limit, resident, hardware, update)
        if accelerator := step.accelerator:
            entry.cap = budget if budget and not entry.overdrawn else accelerator.largest_budget

    def still_fits(self, entry: Entry, choice: Choice) -> bool:
        """It also brings the plan's figures up to date."""
        memory, plan = entry.memory, choice.plan
        assert memory is not None
        growth = max(0, memory.resident - choice.resident)
        peak, plain = plan.peak_bytes + growth, plan.plain_peak_bytes + growth
        budget = entry.budget or peak
        if (peak, budget) != (plan.peak_bytes, plan.budget_bytes):
            choice.plan = replace(
                plan, peak_bytes=peak, plain_peak_bytes=plain, budget_bytes=budget
            )
            choice.resident += growth
        if plan.offloaded_bytes and not self.options.offload:
            return False
        return memory.fits(peak) or (choice.smallest and (not growth or peak <= budget))

    @property
    def may_offload_weights(self) -> bool:
        return self.options.offload and not among_processes()

    def evacuate(self, step: Step, placement: Placement, moved: Moved) -> None:
        """Offload all the weights, since they leave no room to record. A plan takes some back."""
        staying = set(placement.weights) - placement.offloaded
        try:
            store_for(step.device).require(sum(weight.nbytes for weight in staying))
            placement.move(set(placement.weights), moved)
        except OffloadError as error:
            self.forbid_offload(str(error))
        self._has_placed = False

    def choice(
        self,
        entry: Entry,
        request: Request,
        run: ShadowRun,
        placement: Placement | None,
        is_under_way: bool,
    ) -> Choice:
        """Plan a finished tape. A step that `is_under_way` is not refused for its size.

        Weights come back from the host only for the first plan, so that they never go to and fro.
        """
        shard, tape, meter = request.step.shard, run.tape, run.meter
        real = agreed(shard, "the real bytes", RealBytes.of(tape), RealBytes.largest)
        known = entry.tapes.choice_for(tape)
        known = known if known and self.still_fits(entry, known) else None
        growth = real.beyond(known.real) if known else 0
        if known and (not growth or request.memory.fits(known.plan.peak_bytes + growth)):
            if growth:
                known.plan = replace(known.plan, peak_bytes=known.plan.peak_bytes + growth)
                known.real = RealBytes.largest([real, known.real])
            entry.cap = max(entry.cap, known.plan.peak_bytes)
            entry.tapes.note(tape, known, request.memory.for_tensors(0))
            return known
        if known:
            real = RealBytes.largest([real.times(_MARGIN_AFTER_GROWTH), known.real])
        real = real if known else real.times(_MARGIN)
        plan = partial(choose_route, tape=tape, meter=meter, real=real)
        placed = placement and self._placed(request, run, placement, plan)
        choice = placed.choice if placed else plan(request)
        peak, budget = agreed(shard, "the peak", choice.plan.peak_bytes, max), entry.budget
        if budget is not None and peak > budget:
            least = peak + _slack(request.step)
            refusal = self._refusal(choice, budget, least)
            if not (known or is_under_way):
                raise BudgetError(refusal, least, budget, request.memory.peak(0, 0))
            log.warning("This batch needs more memory than those before it. %s Going on.", refusal)
        self._require_room_on_the_host(request.step, choice, placement)
        if placement and placed and placement.may_move and (placed.away or placement.offloaded):
            placement.move(placed.away, run.tensors.follow)
            if request.step.loss_fn is not None:
                placement.note_trained()
            entry.moves, entry.memory = Placement.moves, placed.memory
        self._has_placed |= bool(placement and placement.may_move)
        entry.cap = max(budget, peak) if budget else entry.cap
        choice.plan = replace(choice.plan, peak_bytes=peak, budget_bytes=budget or peak)
        log.debug("%s", choice.plan)
        if not choice.is_eager:
            entry.tapes.note(tape, choice, request.memory.for_tensors(0))
        return choice

    def _placed(
        self, request: Request, run: ShadowRun, placement: Placement, plan: Callable[..., Choice]
    ) -> Placed:
        placement.keep_in_place(run.written())
        predicts = request.step.loss_fn is None
        is_settled = self._has_placed or (predicts and placement.offloaded and placement.is_trained)
        allowed = (placement.may_move and it for it in (not is_settled, self.may_offload_weights))
        return Placing(request, placement, plan, run.meter.plain_peak).best(*allowed)

    def _require_room_on_the_host(
        self, step: Step, choice: Choice, placement: Placement | None
    ) -> None:
        needed = choice.stored_bytes
        if placement and choice.plan.offloaded_weight_bytes:
            needed = choice.plan.host_bytes - sum(weight.nbytes for weight in placement.offloaded)
        if needed > 0 and not (placement and placement.is_estimate):
            store_for(step.device).require(needed)

    def forbid_offload(self, reason: str) -> None:
        self._offload_failure = reason
        self.options = replace(self.options, offload=False)

    def _budget_bytes(self, step: Step, resident: int) -> int | None:
        """It is never more than a GPU has free, or its cap would limit nothing."""
        accelerator = step.accelerator
        budget = self.budget.in_bytes(accelerator, resident)
        if not (accelerator and budget) or budget <= (available := accelerator.largest_budget):
            return budget
        if not self._gpu_is_short:
            log.warning(
                "The budget of %s is more than %s has free. Keeping to its %s.",
                *(format_bytes(budget), step.device, format_bytes(available)),
            )
        self._gpu_is_short = True
        return available

    def _refusal(self, choice: Choice, budget: int, least: int) -> str:
        plan, options = choice.plan, self.options
        held_back = {
            f"micro_batch={options.micro_batch}": (options.micro_batch or 1) > 1,
            f"bands={options.bands}": options.bands is not None,
            "checkpointing=False": options.checkpointing is False,
            "offload=False": not options.offload and not self._offload_failure,
        }
        lines = [
            f"No plan fits a budget of {format_bytes(budget)} ({budget} bytes): the smallest needs "
            f"{format_bytes(least)} ({least} bytes), of which "
            f"{format_bytes(choice.resident)} are weights, gradients and optimiser state."
        ]
        if any(held_back.values()):
            lines.append(
                f"It is held back by {' and '.join(k for k, v in held_back.items() if v)}."
            )
        if self._gpu_is_short:
            lines.append("That budget is all that the GPU has free.")
        if options.offload and among_processes():
            lines.append(
                "Weights are offloaded only in a single process, without torch.distributed."
            )
        if self._offload_failure:
            lines.append(f"Offload is off because {self._offload_failure}.")
        return " ".join([*lines, *(f"Note that {note}." for note in plan.notes)])


def _slack(step: Step) -> int:
    """All that is on a GPU counts, and a loop leaves small tensors there, such as its last loss."""
    return _SLACK_BYTES if step.accelerator else 0


def _common_hardware(each: list[Hardware]) -> Hardware:
    """Each GPU measures a little differently, and all the processes need one plan."""
    return replace(each[0], context_bytes=max(hardware.context_bytes for hardware in each))


def _recent(table: OrderedDict[Any, Any], key: Hashable, make: Any, most: int) -> Any:
    """Return the item for `key`, made if need be. Those used longest ago go."""
    if key not in table:
        table[key] = make()
    table.move_to_end(key)
    while len(table) > most:
        table.popitem(last=False)
    return table[key]
