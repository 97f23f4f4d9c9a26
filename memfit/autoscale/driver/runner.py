"""Gets one step done: plans it, runs it, and does it again under a smaller plan if it must."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from memfit.autoscale.capture.recorder import Horizon
from memfit.autoscale.capture.two_passes import Attach
from memfit.autoscale.device.budget import SHARE_OF_FREE
from memfit.autoscale.device.torch_private import storage_key
from memfit.autoscale.driver.agreement import (
    OutOfMemory,
    Setback,
    StoreFailed,
    agreed,
    tried_together,
)
from memfit.autoscale.driver.attempt import Attempt, free_memory
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.plan_cache import Entry, PlanCache, capped
from memfit.autoscale.driver.recorded_step import RecordedCall, RecordedStep
from memfit.autoscale.driver.self_check import staging_fault
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.errors import BudgetError, UnsplittableError
from memfit.autoscale.ir.graph import is_strided
from memfit.autoscale.plan import Plan, format_bytes
from memfit.autoscale.state.batch import batch_size, tensors_in
from memfit.autoscale.state.commit import make_ready
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.step import Outcome, Step

log = logging.getLogger("memfit")

T = TypeVar("T")

_TRIES_OF_THE_SMALLEST_PLAN = 3
_RAISE = 1.25
"""By how much to raise a budget that proved too small for a plan that should have fitted."""


class Runner:
    def __init__(self, plans: PlanCache, resident: Resident) -> None:
        self._plans, self._resident = plans, resident

    def plan(self, attempt: Attempt) -> Choice:
        def plan_once(entry: Entry) -> Choice:
            choice = self._choice(attempt, entry, 1.0)
            plan = agreed(attempt.step.shard, "the plan", choice.plan, lambda plans: plans[0])
            return replace(choice, plan=plan)

        choice = self._persevere(attempt, plan_once, training=True)
        attempt.undo()
        return choice

    def run(self, attempt: Attempt, scale: float) -> tuple[Outcome, Plan]:
        training = attempt.step.loss_fn is not None
        return self._persevere(attempt, partial(self._run_once, attempt, scale), training)

    def begin(self, attempt: Attempt, attach: Attach) -> tuple[Any, Plan | None]:
        """Run a wrapped module's forward pass. Return its output, and its plan if that is plain."""

        def forward(entry: Entry) -> tuple[Any, Plan | None]:
            step, batch = attempt.step, batch_size(attempt.inputs)
            with capped(step, entry):
                if entry.choice and entry.is_eager:
                    _protect_writes(entry, attempt)
                    return step.forward(attempt.inputs), entry.choice.plan
                self._check_recording(step, entry, batch)
                attempt.begin(call := RecordedCall(step, batch, self._plans, entry))
                return call.forward(attempt.inputs, attempt.buffers.tensors, attach), None

        return self._persevere(attempt, forward, training=True)

    def complete(self, attempt: Attempt) -> tuple[Outcome, Plan]:
        """Once its backward pass is recorded too."""

        def backward(entry: Entry) -> tuple[Outcome, Plan]:
            choice = self._choice(attempt, entry, 1.0)
            assert attempt.recorded is not None
            with capped(attempt.step, entry):
                return attempt.recorded.finish(choice), choice.plan

        attempt.is_recorded = True
        return self._persevere(attempt, backward, training=True)

    def _persevere(self, attempt: Attempt, work: Callable[[Entry], T], training: bool) -> T:
        step, last_tries = attempt.step, 0
        try:
            while True:
                entry = self._entry(attempt, training)
                result = tried_together(step.shard, partial(work, entry))
                if not isinstance(result, Setback):
                    return result
                if attempt.is_recorded and attempt.recorded:  # Then only the program runs again.
                    attempt.recorded.stop()
                else:
                    attempt.undo(computing=not step.shard)
                free_memory()
                last_tries += self._learn(result, step, entry, last_tries)
        except BaseException:
            attempt.undo(computing=not step.shard)
            raise

    def _learn(self, setback: Setback, step: Step, entry: Entry, last_tries: int) -> bool:
        """Returns whether that was a try of the smallest plan."""
        if isinstance(setback, OutOfMemory):
            smallest = entry.choice is None or entry.choice.smallest
            if last_tries + smallest == _TRIES_OF_THE_SMALLEST_PLAN:
                raise _exhausted(step, entry, setback.cause)
            log.warning(
                "Out of memory; repeating the step under a smaller plan. (%s)", setback.cause
            )
            entry.shrink()
            return smallest
        if isinstance(setback, StoreFailed):
            log.warning("Going on without offload: %s.", setback.reason)
            self._plans.forbid_offload(setback.reason)
        else:
            log.warning("Starting the step again, on real numbers. (%s)", setback.cause)
            entry.tapes.horizon = Horizon(
                0, f"on tensors without numbers it said '{setback.cause}'"
            )
        return False

    def _run_once(self, attempt: Attempt, scale: float, entry: Entry) -> tuple[Outcome, Plan]:
        step = attempt.step
        choice = self._choice(attempt, entry, scale)
        if attempt.recorded and not choice.plan.exact:
            attempt.undo()
        with capped(step, entry):
            if attempt.recorded:
                outcome = attempt.recorded.finish(choice)
            else:
                assert isinstance(choice.route, EagerRoute | AveragedRoute)
                _protect_writes(entry, attempt)
                outcome = choice.route.run(step, attempt.inputs, attempt.targets, scale)
            if step.loss_fn is not None:
                make_ready(outcome, scale, attempt.buffers.then_and_now())
        finite = outcome.forward_is_finite, outcome.is_finite
        finite = agreed(step.shard, "the end of the step", finite, min)
        outcome.forward_is_finite, outcome.is_finite = finite
        return outcome, choice.plan

    def _entry(self, attempt: Attempt, training: bool) -> Entry:
        step, buffers = attempt.step, attempt.buffers.tensors
        if attempt.is_recorded and attempt.resident:  # The step's own tensors are on the GPU now.
            return self._plans.entry(step, attempt.inputs, attempt.resident)
        attempt.resident = self._resident.bytes(step.weights, buffers * 2, step.device, training)
        return self._plans.entry(step, attempt.inputs, attempt.resident)

    def _choice(self, attempt: Attempt, entry: Entry, scale: float) -> Choice:
        """It runs the user's code on shadows, unless that is done or the route is an eager one."""
        step, recorded = attempt.step, attempt.recorded
        if entry.choice and entry.is_eager:
            return entry.choice
        with capped(step, entry):
            if recorded:
                recorded.retry_under(entry)
            else:
                batch = step.shard.batch if step.shard else batch_size(attempt.inputs)
                self._check_recording(step, entry, batch)
                attempt.begin(recorded := RecordedStep(step, batch, self._plans, entry))
                recorded.record(attempt.inputs, attempt.targets, scale)
                attempt.is_recorded = True
            entry.choice = recorded.choose()
        if entry.is_eager:
            _note_writes(entry, attempt, recorded)
        return entry.choice

    def _check_recording(self, step: Step, entry: Entry, batch: int) -> None:
        # The tests cover the CPU. Another device may use other operators and kernels.
        if step.device.type != "cpu" and step.is_real and (fault := staging_fault(step.device)):
            entry.tapes.horizon = Horizon(0, fault)
        horizon, options = entry.tapes.horizon, self._plans.options
        if (
            horizon
            and not horizon.calls
            and options.exact
            and (options.micro_batch or batch) < batch
        ):
            raise UnsplittableError(
                f"micro_batch={options.micro_batch} needs a model that can be split, and this one "
                f"cannot be traced: {horizon.cause}. Leave micro_batch unset to run it whole, with "
                "offload, or set exact=False to accept plain gradient accumulation."
            )


def _note_writes(entry: Entry, attempt: Attempt, recorded: RecordedStep) -> None:
    """An eager step that is repeated must find them as they were."""
    batch = tensors_in((attempt.inputs, attempt.targets))
    in_batch, in_buffers = (
        set(map(storage_key, filter(is_strided, part))) for part in (batch, attempt.buffers.tensors)
    )
    written = [tensor for tensor in recorded.run.written() if storage_key(tensor) not in in_buffers]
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
