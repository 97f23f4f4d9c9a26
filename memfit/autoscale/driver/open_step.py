"""The step of a wrapped model, which stays open from its first call to the user's `backward()`."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.capture.shadow import Shadow, in_its_graph, release
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.driver.attempt import Attempt
from memfit.autoscale.driver.inside import inside, is_inside
from memfit.autoscale.driver.plan_cache import Entry
from memfit.autoscale.driver.runner import Runner, note_writes
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import tensors_in
from memfit.autoscale.state.gradients import deliver, is_reentrant, leaves_behind, nodes_behind
from memfit.autoscale.state.step import Step

_MOST_DEAD_CALLS = 16
_PATIENCE, _COST_OF_A_BACKWARD_PASS = 100_000, 6_000
"""A step closes once the program has made so many calls that have nothing to do with it."""


class _Thread(threading.local):
    step: "OpenStep | None" = None


thread = _Thread()


class _Token:
    """A call's autograd graph holds one, which so tells whether a backward pass can still come."""

    is_spent = False
    """A backward pass has gone through the call, and freed what it read."""


class OpenStep:
    """All calls of wrapped modules join it, until it closes. The first one's options govern it.

    If a step like it has fitted, it only watches the calls. Otherwise it also records what the loop
    does between them, and computes at the end of each backward pass. It closes once no backward
    pass can need a tensor that has not been computed.
    """

    def __init__(self, runner: Runner, attempt: Attempt, opener: nn.Module) -> None:
        self._runners, self._attempt, self._opener = [runner], attempt, weakref.ref(opener)
        self._calls: list[weakref.ref[_Token]] = []
        self._has_computed = self.is_closed = False
        self._patience = _PATIENCE

    @property
    def described(self) -> Step:
        return self._attempt.step

    @property
    def entry(self) -> Entry:
        return self._recording.entry

    @property
    def plan(self) -> Plan | None:
        return self._recording.plan

    @property
    def is_recording(self) -> bool:
        return self._recording.run.recorder.is_on

    def begin(self) -> Any:
        """Make the first call, which alone can be repeated, and return its output."""
        runner, attempt = self._runners[0], self._attempt

        def first_call(entry: Entry) -> Any:
            self._recording = runner.open(attempt, entry, beneath=True)
            try:
                output = self._called(lambda: attempt.step.forward(attempt.inputs), attempt.inputs)
            except BaseException:
                self._recording.run.leave()
                raise
            if self.is_recording:
                with private.without_modes():
                    note_writes(entry, attempt)
            return output

        with torch.autocast(attempt.step.device.type, enabled=False):
            output = runner.retrying(attempt, first_call)
        run = self._recording.run
        attempt.let_go()
        self._recording.retrying = lambda work: runner.retrying(attempt, work)
        run.interception.between_calls, run.recorder.owner = self._close_if_dead, self
        thread.step = self
        return self._after_a_call(output)

    def is_over(self, module: nn.Module) -> bool:
        """Say whether a call of this module begins another step."""
        dead = sum(call() is None for call in self._calls)
        if module is self._opener() and (dead or self._has_computed):
            return True
        return dead == len(self._calls) or dead > _MOST_DEAD_CALLS

    def join(self, runner: Runner, call: Callable[[], Any], inputs: Any) -> Any:
        self._runners += [] if runner in self._runners else [runner]
        return self._after_a_call(self._called(call, inputs))

    def backward(self, engine: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Stand in for autograd's engine, whose arguments these are."""
        roots, seeds, keeps_graph, creates_graph, inputs, *rest = args
        run = self._recording.run
        if not run.recorder.is_on:
            self.close()
            return engine(*args, **options)
        with private.no_torch_function():
            nodes = nodes_behind(roots)
        # The weights' hooks, and DDP's, would each be a graph break. So their gradients are only
        # collected here, and autograd gets them once they have values.
        collects = options["accumulate_grad"] and not (creates_graph or inputs)
        leaves = leaves_behind(nodes) if collects and not any(map(is_reentrant, nodes)) else []
        reached = [node.metadata[_Token] for node in nodes if _Token in node.metadata]
        for token in reached:
            token.is_spent |= collects and not keeps_graph
        self._patience = _PATIENCE if reached else self._patience - _COST_OF_A_BACKWARD_PASS
        del nodes, reached
        if leaves:
            args = roots, seeds, keeps_graph, False, tuple(leaves), *rest
            options["accumulate_grad"] = False
        run.tape.backward_starts = min(run.tape.backward_starts, len(run.tape.entries))
        with self._engine_recorded(leaves):
            results = engine(*args, **options)
        if creates_graph and not options["accumulate_grad"]:  # The loss is not yet complete.
            return results
        is_spent = all(token.is_spent for token in filter(None, (call() for call in self._calls)))
        refs = ((getattr(results[at], "ref", None), leaf) for at, leaf in enumerate(leaves))
        run.tensors.leaves = {ref.memory: leaf for ref, leaf in refs if ref}
        try:
            self._compute(is_whole=True, may_move=is_spent and bool(leaves))
        except BaseException:
            self._discard()
            raise
        if is_spent or not run.saved.pending():
            self._stop()
        gradients, results = ([*results], ()) if leaves else ([], results)
        with inside():
            deliver(leaves, gradients, engine)
        self._let_go()
        return results

    def close(self) -> None:
        """Compute what the user's objects hold, and the writes that wait, and stop recording."""
        if not self.is_closed:
            try:
                if self.is_recording:
                    self._compute(is_whole=False)
            except BaseException:
                self._discard()
                raise
            self._stop()
            self._let_go()
        self._leave()

    def _called(self, call: Callable[[], Any], inputs: Any) -> Any:
        recording, token = self._recording, _Token()
        run = recording.run
        self._calls.append(weakref.ref(token))
        self._patience = _PATIENCE
        run.saved.token = self._calls[-1]
        try:
            with recording.capped(), inside(), run.calling(inputs):
                output = call()
        finally:
            if not run.recorder.is_on:
                private.remove_modes(run.interception)
        with private.no_torch_function():
            nodes: list[Any] = [tensor.grad_fn for tensor in tensors_in(output)]
        for node in filter(None, nodes):
            node.metadata[_Token] = token
        return output

    def _after_a_call(self, output: Any) -> Any:
        if not self.is_recording:
            self._report()
        if not any(call() for call in self._calls):  # Nothing needs a gradient.
            if self.is_recording:
                self._compute(is_whole=True, may_move=True)
            self.close()
        return output

    def _close_if_dead(self) -> None:
        if not is_inside():
            self._patience -= 1
            if self._patience < 0 or not any(call() for call in self._calls):
                self.close()

    @contextmanager
    def _engine_recorded(self, leaves: Sequence[Tensor]) -> Iterator[None]:
        """The function mode is off if its handler has called the engine, as it mostly has."""
        run = self._recording.run
        with (
            self._recording.capped(),
            inside(),
            private.modes_added(run.recorder, run.interception),
            torch.autograd.set_multithreading_enabled(False),
            private.gradient_hooks_muted(leaves),
        ):
            yield

    def _compute(self, is_whole: bool, may_move: bool = False) -> None:
        """Compute all that waits.

        Args:
            is_whole: The tape holds a whole step, by which later ones can be judged.
            may_move: No backward pass is left that could read the weights where they are now.
        """
        recording = self._recording
        recording.let_weights_move(may_move)
        tensors, tapes = recording.run.tensors, recording.entry.tapes
        modes = recording.run.recorder, recording.run.interception
        with private.modes_removed(*modes), inside(), private.no_torch_function():
            if len(tensors.pending()) > tapes.held_count:
                gc.collect()  # What only a reference cycle holds need not be computed.
            held = tensors.pending()
            if not (is_whole or held or tensors.written() or not self._has_computed):
                return
            tapes.held_count, recording.is_whole = len(held), is_whole
            tensors.fill([*held, *tensors.written()], ends=True)
        if is_whole or not self._has_computed:
            self._report()
        self._has_computed = True

    def _report(self) -> None:
        for runner in self._runners:
            runner.latest = self._recording.plan or runner.latest

    def _stop(self) -> None:
        self.is_closed = True
        self._recording.run.stop()
        self._leave()

    def _discard(self) -> None:
        """The step has failed. What its shadows stood for is lost, as in torch's own failures."""
        self._stop()
        self._recording.abandon(computing=True)
        self._attempt.close()

    def _leave(self) -> None:
        """Take the modes off this thread, unless torch would put their state back afterwards."""
        run = self._recording.run
        if not torch.is_inference_mode_enabled():
            run.leave()
            if thread.step is self and not run.interception.is_handling:
                thread.step = None

    def _let_go(self) -> None:
        """Turn the shadows into ordinary tensors, and once the step is closed, free its inputs."""
        run = self._recording.run
        with private.without_modes():
            shadows = [shadow for shadow in run.tensors.alive() if not shadow.ref]
            for tensor in run.tensors.entered:
                if tensor.is_leaf and isinstance(tensor.grad, Shadow):
                    tensor.grad = in_its_graph(tensor.grad)
            release(shadows, keep_graph=True)
            run.tensors.forget_shadows(shadows)
            if not self.is_closed:
                return
            # A graph that the loop has kept can still be computed, from copies of its inputs.
            lease, pending = _Token(), run.saved.pending()
            run.tensors.keep_copies_for([saved.ref.memory for saved in pending if saved.ref])
        for saved in pending:
            saved.holds = lease
        weakref.finalize(lease, self._attempt.close)


@contextmanager
def alone() -> Iterator[None]:
    """Make room for a step that is taken in one call, such as an `Autoscaler`'s."""
    if thread.step and not is_inside():
        thread.step.close()
    with inside():
        yield


def _forget_in_a_fork() -> None:
    """A loader's worker may be forked while a step is open, and must not go on recording it."""
    if thread.step:
        thread.step._stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_a_fork)


def step_for(roots: Sequence[Any]) -> OpenStep | None:
    """Return the step whose backward pass starts here. Another thread may have opened it."""
    pending = (root.ref for root in roots if isinstance(root, Shadow) and root.ref)
    owners = (getattr(ref.memory.filler, "owner", None) for ref in pending)
    step = next((owner for owner in owners if isinstance(owner, OpenStep)), thread.step)
    return None if is_inside() or step is None or step.is_closed else step
