"""All the state of one step, from its first call to its commit."""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial

import torch
from torch import Tensor

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.shadow_run import ShadowRun
from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.capture.watch import Watch
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.driver.agreement import require_same_calls
from memfit.autoscale.driver.choice import Choice, Request
from memfit.autoscale.driver.pipeline import compute_once
from memfit.autoscale.driver.plan_cache import Entry, PlanCache
from memfit.autoscale.errors import NoValuesError
from memfit.autoscale.plan import Plan
from memfit.autoscale.runtime.saved_tensors import Offloader
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.state.placement import Placement
from memfit.autoscale.state.step import Step

log = logging.getLogger("memfit")

LARGE = 1 / 4
"""This share of the memory for tensors is a lot for eager code to hold, since it makes copies."""

Work = Callable[[Entry], list[Tensor]]


class Recording:
    """At a graph break it runs the program of an earlier step that began in the same way.

    If there is none, or the step then goes another way, it computes from the tape's inputs.
    On a GPU that program's first stages start as soon as their calls are recorded.
    """

    def __init__(self, step: Step, batch: int, plans: PlanCache, entry: Entry) -> None:
        self._step, self._plans, self.entry = step, plans, entry
        self.plan: Plan | None = entry.choice.plan if entry.choice and entry.is_eager else None
        self.is_whole = True
        """It is not if the loop has dropped a forward pass, which then says nothing of others."""
        self.retrying: Callable[[Work], list[Tensor]] = lambda work: work(self.entry)
        """Where the user's code cannot be repeated, this repeats a program that has failed."""
        self.placement: Placement | None = None
        """This is set unless the step began as a plain one."""
        self._matching: list[Choice] = []
        self.stop()
        assert entry.memory is not None
        hardware, limit = entry.memory.hardware, entry.room
        meter, offloader = Meter(step.device, hardware), None
        if plans.options.offload and step.loss_fn is not None:
            offloader = Offloader(store_for(step.device), meter, LARGE * limit)
        recorder = Recorder(
            step, entry.tapes.signatures(hardware), meter, self._values, batch, entry.tapes.fallback
        )
        recorder.large_bytes = LARGE * limit
        watch = Watch()
        if entry.is_eager:
            watch = Watch(entry.totals, entry.plain_bytes, (limit - entry.plain_bytes) / 2)
        self.run = ShadowRun(step, recorder, watch, offloader)
        if step.accelerator and entry.is_steady and entry.choice and entry.choice.head_start:
            self._set_alarm(entry.choice, torch.accelerator.current_stream(step.device))

    @property
    def _request(self) -> Request:
        plans, memory = self._plans, self.entry.memory
        assert memory is not None
        batch = self.run.recorder.batch
        return Request(self._step, batch, plans.options, memory, plans.explain, plans.schedules)

    def capped(self) -> AbstractContextManager[None]:
        return self.entry.capped(self._step)

    def let_weights_move(self, allowed: bool) -> None:
        if self.placement:
            self.placement.may_move = allowed

    def end(self) -> None:
        """Close the tape of a step that was taken in one call."""
        run = self.run
        run.end()
        if run.has_survivors and not self.entry.tapes.choice_for(run.tape):
            gc.collect()  # What only a reference cycle holds need not be computed.
            run.end()
        self._match(run.tape)

    def compile(self) -> Choice:
        """Return the way to compute the finished tape, and note it for the next steps."""
        entry, run = self.entry, self.run
        is_committed = run.watch.earlier or not self.is_whole
        with private.without_modes():
            choice = self._plans.choice(
                entry, self._request, run, self.placement, bool(is_committed)
            )
        self.plan = choice.plan
        if self.is_whole or not choice.is_eager:
            entry.is_steady = entry.choice in (None, choice)
            entry.choice, entry.totals = choice, run.watch.totals
            entry.plain_bytes = run.meter.plain_peak
        return choice

    def execute(self, choice: Choice) -> list[Tensor]:
        """Compute what the tape's end waits for."""
        tape = self.run.tape
        try:
            with torch.no_grad(), self.capped():
                if choice.is_eager:
                    return self._once(list(tape.wanted))
                return self._advance(self._running or choice, tape)
        finally:
            self.stop()

    def stop(self) -> None:
        """Drop the program that waits at a graph break, with all that it holds."""
        self._running: Choice | None = None
        self._results: Iterator[list[Tensor]] = iter(())
        self._passed = self._rewrites = 0

    def abandon(self, computing: bool) -> None:
        """Leave no shadow behind. With `computing`, what the user's objects hold is right."""
        self.stop()
        self.run.drop_results()
        if self.run.tensors.pending():
            gc.collect()
        limit = self.entry.memory.for_tensors(0) if self.entry.memory else None
        most = math.inf if limit is None else limit / 2
        with suppress(Exception), torch.no_grad():  # The step's own error is the one to report.
            self.run.abandon(self._once, most if computing else -1)

    def _values(self, tape: Tape, meter: Meter) -> list[Tensor]:
        """This is the one way in which the recorder asks for values."""
        if not self._step.is_real:
            raise NoValuesError
        if tape.ended and not (tape.wanted or self.is_whole):
            self.stop()
            return []

        def compute(entry: Entry) -> list[Tensor]:
            self.entry = entry
            self._match(tape)
            if tape.ended:
                return self.execute(self.compile())
            with self.capped():
                if not self._matching:
                    return self._once(list(tape.wanted))
                entry.choice = self._running or self._matching[0]
                return self._advance(entry.choice, tape)

        return self.retrying(compute)

    def _once(self, slots: list[int]) -> list[Tensor]:
        return compute_once(self._request, self.run.tape, self.run.meter, slots)

    def _match(self, tape: Tape) -> None:
        """Note the known steps that this one has matched so far."""
        if self._step.shard:
            require_same_calls(self._step.shard, tape)
        tapes = self.entry.tapes
        found = [tapes.choice_for(tape)] if tape.ended else tapes.choices_after(tape)
        self._matching = [c for c in found if c and self._plans.still_fits(self.entry, c)]
        if self._running not in self._matching:
            self.stop()

    def _start_early(self, choice: Choice, stream: torch.Stream) -> None:
        """Run some more stages. They change nothing, so a step that goes another way drops them."""
        tape = self.run.tape
        self._match(tape)
        if choice not in self._matching or tape.breaks or tape.rewrites:
            return
        has_room = self.run.meter.real <= choice.real.held[0]
        is_on_its_stream = torch.accelerator.current_stream(self._step.device) == stream
        if not (has_room and is_on_its_stream) or torch.is_inference_mode_enabled():
            return
        try:
            with self.capped():
                self._resume(choice, tape, self._passed + 1)
        except Exception as error:  # The step's end meets any that matters again, and retries.
            log.debug("A stage could not run during the recording: %r", error)
            self.stop()
            return
        self._set_alarm(choice, stream)

    def _set_alarm(self, choice: Choice, stream: torch.Stream) -> None:
        if later := list(choice.head_start)[self._passed :]:
            self.run.recorder.alarm = later[0], partial(self._start_early, choice, stream)

    def _advance(self, choice: Choice, tape: Tape) -> list[Tensor]:
        # A waiting program may hold views of an input that has since been written to.
        if choice is not self._running or self._rewrites != tape.rewrites:
            self.stop()
            if len(tape.breaks) > 1 and choice.real.growth:
                # The program's first part has no room for what the user's code holds by now.
                return self._once(list(tape.wanted))
        return self._resume(choice, tape, len(choice.head_start) + len(tape.breaks))

    def _resume(self, choice: Choice, tape: Tape, until: int) -> list[Tensor]:
        """Run the program until it has paused so many times in all, and return what it yields."""
        if self._running is None:
            assert isinstance(choice.route, StagedRoute)
            self._running, self._rewrites = choice, tape.rewrites
            self._results = choice.route.run(tape, choice.head_start.values())
        for _ in range(until - self._passed - 1):
            next(self._results)
        self._passed = until
        return next(self._results)
