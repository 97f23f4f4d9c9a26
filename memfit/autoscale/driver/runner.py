"""Gets one step done: plans it, runs it, and does it again under a smaller plan if it must."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from memfit.autoscale.capture.recorder import Fallback
from memfit.autoscale.device.budget import SHARE_OF_FREE
from memfit.autoscale.device.host_tensor import is_offloaded
from memfit.autoscale.device.torch_private import storage_key, without_modes
from memfit.autoscale.driver.agreement import (
    OutOfMemory,
    Retry,
    StoreFailed,
    agreed,
    tried_together,
)
from memfit.autoscale.driver.attempt import Attempt, free_memory
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.plan_cache import Entry, PlanCache
from memfit.autoscale.driver.recording import Recording
from memfit.autoscale.driver.self_check import staging_fault
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.errors import BudgetError, UnsplittableError
from memfit.autoscale.ir.graph import is_strided
from memfit.autoscale.plan import Plan, format_bytes
from memfit.autoscale.state.batch import batch_size, tensors_in
from memfit.autoscale.state.commit import make_ready
from memfit.autoscale.state.placement import Placement, move
from memfit.autoscale.state.resident import Resident, ResidentBytes
from memfit.autoscale.state.step import Outcome, Step

log = logging.getLogger("memfit")

T = TypeVar("T")

_TRIES_OF_THE_SMALLEST_PLAN = 3
_MOST_GROWTH = 3
"""An optimiser may make the weights and their gradients take so many times the memory."""
_RAISE = 1.25
"""The advice is to raise the budget by this factor, if a plan that should have fitted did not."""


class Runner:
    def __init__(self, plans: PlanCache, resident: Resident) -> None:
        self._plans, self._resident = plans, resident
        self.latest: Plan | None = None
        """This is the plan of a wrapped module's latest step."""
        self._has_room_for = 0
        """So many resident bytes have been compared with the budget."""

    @property
    def latest_entry(self) -> Entry | None:
        return self._plans.latest_entry

    def run(self, attempt: Attempt, scale: float) -> tuple[Outcome, Plan]:
        """Take a step in one call. The caller commits its outcome."""

        def take_step(entry: Entry) -> tuple[Outcome, Plan]:
            is_exact = entry.choice is None or entry.choice.plan.exact
            recording = self._record(attempt, entry, scale) if is_exact else None
            return self._finish(attempt, scale, entry, recording)

        return self.retrying(attempt, take_step)

    def run_unless(
        self, waits: Callable[[Recording], bool], attempt: Attempt
    ) -> tuple[Outcome, Plan] | None:
        """Make a prediction, or return None and leave it recorded if it `waits`."""

        def predict(entry: Entry) -> tuple[Outcome, Plan] | None:
            recording = self._record(attempt, entry, 1.0)
            if attempt.is_recorded and waits(recording):
                return None
            return self._finish(attempt, 1.0, entry, recording)

        return self.retrying(attempt, predict)

    def plan(self, attempt: Attempt) -> Choice:
        def plan_once(entry: Entry) -> Choice:
            choice = entry.choice if entry.is_eager else None
            choice = choice or self._record(attempt, entry, 1.0).compile()
            plan = agreed(attempt.step.shard, "the plan", choice.plan, lambda plans: plans[0])
            return replace(choice, plan=plan)

        choice = self.retrying(attempt, plan_once)
        attempt.undo()
        return choice

    def _finish(
        self, attempt: Attempt, scale: float, entry: Entry, recording: Recording | None
    ) -> tuple[Outcome, Plan]:
        """Compile and run, and check the outcome so that committing it cannot fail."""
        step = attempt.step
        choice = recording.compile() if recording and attempt.is_recorded else entry.choice
        assert choice is not None
        with entry.capped(step):
            if recording and choice.plan.exact:
                computed = recording.execute(choice) if attempt.is_recorded else []
                outcome = recording.run.outcome(computed)
            else:
                outcome = _accumulated(attempt, entry, choice, scale)
            if step.loss_fn is not None:
                make_ready(outcome, scale, attempt.buffers.then_and_now())
        finite = outcome.forward_is_finite, outcome.is_finite
        finite = agreed(step.shard, "the end of the step", finite, min)
        outcome.forward_is_finite, outcome.is_finite = finite
        return outcome, choice.plan

    def _record(self, attempt: Attempt, entry: Entry, scale: float) -> Recording:
        """Run the user's code, unless that is done. A step that fits is only watched."""
        if attempt.recording and attempt.is_recorded:
            attempt.recording.entry = entry
            return attempt.recording
        recording = self.open(attempt, entry, beneath=False)
        with entry.capped(attempt.step):
            attempt.is_recorded = recording.run.take_step(attempt.inputs, attempt.targets, scale)
        if attempt.is_recorded:
            recording.end()
            note_writes(entry, attempt)
        return recording

    def open(self, attempt: Attempt, entry: Entry, beneath: bool) -> Recording:
        """Begin a step's recording. `beneath` is as for `ShadowRun.start`."""
        step = attempt.step
        batch = step.shard.batch if step.shard else batch_size(attempt.inputs)
        if entry.is_eager:
            _protect_writes(entry, attempt)
        else:
            self._check_recording(step, entry, batch)
        recording = Recording(step, batch, self._plans, entry)
        if not entry.is_eager:
            recording.placement = Placement(step, self._resident, attempt.expects_training)
        attempt.begin(recording)
        if not entry.is_eager:
            recording.run.start(beneath)
        return recording

    def note_eager(self, cause: str) -> None:
        """Have the plan name a call that cannot be recorded."""
        note = f"a call runs eagerly, outside the budget, since {cause}"
        plan = self.latest or Plan(1, 1, 0, 0, 0)
        if note not in plan.notes:
            log.warning("Note that %s.", note)
            self.latest = replace(plan, notes=(*plan.notes, note))

    def retrying(self, attempt: Attempt, work: Callable[[Entry], T]) -> T:
        """Do the work, and after a failure that another plan may cure, do it again."""
        step, last_tries = attempt.step, 0
        try:
            while True:
                entry = self._entry(attempt)
                may_fall_back = not (attempt.is_recorded or entry.tapes.runs_eagerly)
                result = tried_together(step.shard, partial(work, entry), may_fall_back)
                if not isinstance(result, Retry):
                    return result
                if attempt.is_recorded and attempt.recording:
                    attempt.recording.stop()
                else:
                    attempt.undo(computing=not step.shard)
                free_memory()
                last_tries += self._learn(result, step, entry, last_tries)
        except BaseException as error:
            attempt.undo(computing=not step.shard)
            while attempt.evacuated and isinstance(error, BudgetError):
                if is_offloaded(weight := attempt.evacuated.pop()):
                    move(weight, self._resident)
            self._has_room_for = 0
            raise

    def _learn(self, retry: Retry, step: Step, entry: Entry, last_tries: int) -> bool:
        """Change the plan, and say whether the one that failed was the smallest."""
        if isinstance(retry, OutOfMemory):
            smallest = entry.choice is None or entry.choice.smallest
            if last_tries + smallest == _TRIES_OF_THE_SMALLEST_PLAN:
                raise _exhausted(step, entry, retry.cause)
            log.warning("Out of memory; repeating the step under a smaller plan. (%s)", retry.cause)
            entry.shrink()
            return smallest
        if isinstance(retry, StoreFailed):
            log.warning("Going on without offload: %s.", retry.reason)
            self._plans.forbid_offload(retry.reason)
        else:
            log.warning("Starting the step again, eagerly. (%s)", retry.cause)
            entry.tapes.fallback = Fallback((), f"on shadows it said '{retry.cause}'")
        return False

    def _entry(self, attempt: Attempt) -> Entry:
        # Once the step is recorded, its own tensors are on the GPU too.
        if not (attempt.is_recorded and attempt.resident and attempt.moves == Placement.moves):
            attempt.resident, attempt.moves = self._measured(attempt), Placement.moves
        if not attempt.recording and sum(attempt.resident) > self._has_room_for:
            attempt.resident = self._after_making_room(attempt, attempt.resident)
            attempt.moves, self._has_room_for = Placement.moves, sum(attempt.resident)
        return self._plans.entry(attempt.step, attempt.sizes, attempt.resident)

    def _measured(self, attempt: Attempt) -> ResidentBytes:
        step, buffers, trains = attempt.step, attempt.buffers.tensors, attempt.expects_training
        lasting, update = self._resident.of(step.weights, buffers * 2, step.device, trains)
        own = attempt.recording.run.meter.real if attempt.recording and step.accelerator else 0
        return ResidentBytes(lasting - own, update)

    def _after_making_room(self, attempt: Attempt, resident: ResidentBytes) -> ResidentBytes:
        """Offload the weights if the budget cannot hold them, with the optimiser's state."""
        step, plans = attempt.step, self._plans
        budget = plans.budget.in_bytes(step.accelerator, resident.lasting)
        if budget is None or not plans.may_offload_weights or self._resident.originals is not None:
            return resident
        budget -= step.accelerator.context if step.accelerator else 0
        has_host_weights = any(map(is_offloaded, step.weights))
        if step.loss_fn and (_MOST_GROWTH * sum(resident) > budget or has_host_weights):
            self._resident.find_optimizers(step.weights)
            resident = self._measured(attempt)
        if sum(resident) <= budget:
            return resident
        placement = Placement(step, self._resident, attempt.expects_training)
        with without_modes():
            plans.evacuate(step, placement, lambda key, weight: attempt.evacuated.append(weight))
        return self._measured(attempt)

    def _check_recording(self, step: Step, entry: Entry, batch: int) -> None:
        # The tests cover the CPU. Another device may use other operators and kernels.
        if step.device.type != "cpu" and step.is_real and (fault := staging_fault(step.device)):
            entry.tapes.fallback = Fallback((), fault)
        fallback, options = entry.tapes.fallback, self._plans.options
        must_split = options.exact and (options.micro_batch or batch) < batch
        if fallback and entry.tapes.runs_eagerly and must_split:
            raise UnsplittableError(
                f"micro_batch={options.micro_batch} needs a model that can be split, and this one "
                f"cannot be traced: {fallback.cause}. Leave micro_batch unset to run it whole, "
                "with offload, or set exact=False to accept plain gradient accumulation."
            )


def _accumulated(attempt: Attempt, entry: Entry, choice: Choice, scale: float) -> Outcome:
    """Run the inexact step of plain accumulation."""
    if attempt.recording:
        attempt.undo()
    assert isinstance(choice.route, EagerRoute | AveragedRoute)
    _protect_writes(entry, attempt)
    return choice.route.run(attempt.step, attempt.inputs, attempt.targets, scale)


def note_writes(entry: Entry, attempt: Attempt) -> None:
    """Note what an eager step must find as it was, if it is repeated."""
    assert attempt.recording is not None
    batch = tensors_in((attempt.inputs, attempt.targets))
    in_batch, in_buffers = (
        set(map(storage_key, filter(is_strided, part))) for part in (batch, attempt.buffers.tensors)
    )
    written = [t for t in attempt.recording.run.written() if storage_key(t) not in in_buffers]
    entry.written = [tensor for tensor in written if storage_key(tensor) not in in_batch]
    entry.writes_to_batch = len(entry.written) < len(written)


def _protect_writes(entry: Entry, attempt: Attempt) -> None:
    batch = (attempt.inputs, attempt.targets) if entry.writes_to_batch else ()
    attempt.protect([*entry.written, *tensors_in(batch)])


def _exhausted(step: Step, entry: Entry, cause: str) -> BudgetError:
    available = step.accelerator.largest_budget if step.accelerator else 0
    if 0 < entry.cap < SHARE_OF_FREE * available:  # Then our own cap was the cause.
        megabytes = math.floor(min(_RAISE * entry.cap, available) / 1e6)
        return BudgetError(
            f"The step ran out of its budget of {format_bytes(entry.cap)} even under the smallest "
            f"plan ({cause}). The GPU has {format_bytes(available)} for it, so raise the budget: "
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
