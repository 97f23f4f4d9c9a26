"""A step that is recorded, and computed as far as its code asks for numbers."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.shadow_run import ShadowRun
from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.capture.two_passes import Attach, TwoPasses
from memfit.autoscale.driver.agreement import require_same_calls
from memfit.autoscale.driver.choice import Choice, Request
from memfit.autoscale.driver.pipeline import compute_once
from memfit.autoscale.driver.plan_cache import Entry, PlanCache
from memfit.autoscale.errors import NoNumbersError, UntraceableError, is_missing_numbers
from memfit.autoscale.runtime.saved_tensors import Offloader
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.state.step import Outcome, Step

_SHARE_KEPT = 0.25
"""Of the memory for tensors, what the code that runs as it is may hold before it offloads."""


class RecordedStep:
    """At a barrier it runs the program of an earlier step that began in the same way.

    If there is none, or the step then goes another way, it computes from the tape's inputs.
    """

    _kind_of_run: type[ShadowRun] = ShadowRun

    def __init__(self, step: Step, batch: int, plans: PlanCache, entry: Entry) -> None:
        self._step, self._batch, self._plans = step, batch, plans
        self.retry_under(entry)
        self.stop()
        memory = self._request.memory
        self._meter = Meter(step.device, memory.hardware)
        signatures = entry.tapes.signatures(memory.hardware)
        recorder = Recorder(signatures, self._meter, self._at_barrier, batch, entry.tapes.horizon)
        recorder.draws = step.is_real
        self.run = self._kind_of_run(step, recorder)

    def retry_under(self, entry: Entry) -> None:
        assert entry.memory is not None
        self._entry, plans = entry, self._plans
        self._request = Request(
            self._step, self._batch, plans.options, entry.memory, plans.explain, plans.schedules
        )

    def stop(self) -> None:
        self._running: Choice | None = None
        self._results: Iterator[list[Tensor]] = iter(())
        self._barriers_passed = self._rewrites = 0

    def record(self, inputs: Any, targets: Any, scale: float) -> None:
        with self._refusal_recognised():
            self.run.record(inputs, targets, scale, self._offloader())
        self._end()

    def _offloader(self) -> Offloader | None:
        if not self._request.options.offload:
            return None
        kept = _SHARE_KEPT * (self._request.memory.for_tensors(0) or 0)
        return Offloader(store_for(self._step.device), self._meter, kept)

    @contextmanager
    def _refusal_recognised(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            horizon = self._entry.tapes.horizon
            if is_missing_numbers(error) and not (horizon and horizon.calls == 0):
                raise UntraceableError(str(error)) from None
            raise

    def _end(self) -> None:
        run = self.run
        run.end()
        if run.has_survivors and not self._entry.tapes.choice_for(run.tape):
            gc.collect()  # What only a reference cycle holds need not be computed.
            run.end()
        self._agree(run.tape)

    def choose(self) -> Choice:
        return self._plans.choice(self._entry, self._request, self.run.tape, self._meter)

    def finish(self, choice: Choice) -> Outcome:
        tape = self.run.tape
        running = self._running if self._running in self._matching else None
        try:
            with torch.no_grad():
                if choice.is_eager:
                    return self.run.outcome(self._once(list(tape.wanted)))
                return self.run.outcome(self._advance(running or choice, tape))
        finally:
            self.stop()

    def abandon(self, computing: bool) -> None:
        """Leave no shadow behind. With `computing`, what the user's objects hold is right."""
        self.stop()
        self.run.drop_results()
        if self.run.has_shadows():
            gc.collect()
        limit = self._request.memory.for_tensors(0)
        most = math.inf if limit is None else limit / 2
        with suppress(Exception), torch.no_grad():  # The step's own error is the one to report.
            self.run.abandon(self._once, most if computing else -1)

    def _once(self, slots: list[int]) -> list[Tensor]:
        return compute_once(self._request, self.run.tape, self._meter, slots)

    def _agree(self, tape: Tape) -> None:
        """Also notes the known steps that this one has matched so far."""
        if self._step.shard:
            require_same_calls(self._step.shard, tape)
        tapes = self._entry.tapes
        found = [tapes.choice_for(tape)] if tape.ended else tapes.choices_after(tape)
        self._matching = [c for c in found if c and self._plans.still_fits(self._entry, c)]

    def _at_barrier(self, tape: Tape, meter: Meter) -> list[Tensor]:
        if not self._step.is_real:
            raise NoNumbersError
        self._agree(tape)
        if not self._matching:
            self.stop()
            return self._once(list(tape.wanted))
        stays = self._running in self._matching
        choice = self._running if stays and self._running else self._matching[0]
        self._entry.choice = choice
        return self._advance(choice, tape)

    def _advance(self, choice: Choice, tape: Tape) -> list[Tensor]:
        # A paused program may hold views of an input that has since been written to.
        if choice is not self._running or self._rewrites != tape.rewrites:
            assert isinstance(choice.route, StagedRoute)
            self.stop()
            self._running, self._results = choice, choice.route.run(tape)
            self._rewrites = tape.rewrites
        for _ in range(len(tape.barriers) - self._barriers_passed - 1):
            next(self._results)
        self._barriers_passed = len(tape.barriers)
        return next(self._results)


class RecordedCall(RecordedStep):
    """Of a wrapped module. The end of its forward pass is a barrier."""

    _kind_of_run = TwoPasses
    run: TwoPasses

    def forward(self, inputs: Any, buffers: list[Tensor], attach: Attach) -> Any:
        with self._refusal_recognised():
            output = self.run.forward(inputs, self._offloader(), buffers)
        tapes = self._entry.tapes
        tapes.held_count = self.run.hand_over(tapes.held_count, attach)
        return output

    def backward(self, gradients: Sequence[Tensor | None]) -> None:
        if self.run.sources:
            self.run.backward(gradients)
        self._end()
