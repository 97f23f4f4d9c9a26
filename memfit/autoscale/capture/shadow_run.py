"""Runs the user's code on shadows, and puts real values where it has left any."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from memfit.autoscale.capture.interception import Interception, layers_adapted
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.saved import Offload, SavedTensors
from memfit.autoscale.capture.shadow import Memory, Ref, Shadow, give_values, interned, release
from memfit.autoscale.capture.signature import is_plain
from memfit.autoscale.capture.tape import Role
from memfit.autoscale.capture.tensors import is_at_hand, smallest
from memfit.autoscale.capture.watch import Watch
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.state.batch import map_batch, per_sample, tensors_in
from memfit.autoscale.state.gradients import Gradients
from memfit.autoscale.state.step import Outcome, Step


class Uncompiled:
    """Compiled code cannot take shadows. Torch's switch for it serves all threads at once."""

    _lock, _stack = threading.Lock(), ExitStack()
    _users: ClassVar[set[object]] = set()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._users.add(self)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users.remove(self)
            if not self._users:
                self._stack.close()


class ShadowRun:
    """Runs the user's code for one step. It only watches at first, if a like step has fitted."""

    def __init__(
        self, step: Step, recorder: Recorder, watch: Watch, offload: Offload | None
    ) -> None:
        self._step, self.recorder, self.tensors = step, recorder, recorder.tensors
        self.tape, self.meter, self.watch = recorder.tensors.tape, recorder.meter, watch
        self.saved = SavedTensors(self.tensors, offload)
        self.interception = Interception(recorder, self.saved, watch, self._outgrown)
        self._while_recording, self._on_this_thread = ExitStack(), ExitStack()
        self._originals: dict[Tensor, Tensor] = {}
        """This maps each shadow of the joint batch that needs a gradient to the local part."""
        self._scale: Tensor | None = None
        self._result: Any = None
        self._gradients: list[tuple[Tensor, Ref | Tensor]] = []
        self._survivors: list[Memory] = []
        self._filled: list[tuple[Tensor, Ref]] = []

    def start(self, beneath: bool) -> None:
        """Record from here on. `beneath` suits a recording that outlasts the user's own modes."""
        self._while_recording.enter_context(Uncompiled())
        self._on_this_thread.enter_context(private.views_replayed())
        private.add_mode(self.recorder, beneath)
        self.recorder.is_on = True

    def stop(self) -> None:
        """Let calls pass. The two modes do nothing from now on, until they are removed."""
        self.recorder.is_on = False
        self._while_recording.close()

    def leave(self) -> None:
        """Stop, and put this thread's state back as it was."""
        self.stop()
        self._on_this_thread.close()
        private.remove_modes(self.recorder, self.interception)

    @contextmanager
    def calling(self, inputs: Any, targets: Any = None) -> Iterator[None]:
        """Run the model inside this block, and with an `Autoscaler` the loss and backward too."""
        step, recorder = self._step, self.recorder
        with ExitStack() as stack:
            with private.no_torch_function():
                recorder.expect(per_sample(targets, recorder.batch), "data")
                recorder.expect(per_sample(inputs, recorder.batch), "model")
            stack.enter_context(torch.autograd.set_multithreading_enabled(not recorder.is_on))
            stack.enter_context(layers_adapted(step, self.interception))
            private.add_mode(self.interception, beneath=True)
            recorder.is_in_a_call = True
            try:
                yield
            finally:
                recorder.is_in_a_call = False

    def _outgrown(self) -> None:
        """The watched step needs more than the one that fitted, so the rest of it is recorded."""
        held = min(self.watch.totals[-1], self.watch.peak + self.watch.excess)
        self.meter.real += held
        self.meter.plain += held
        self.start(beneath=True)

    def take_step(self, inputs: Any, targets: Any, scale: float) -> bool:
        """Run an `Autoscaler`'s step or a prediction, and say whether any of it was recorded."""
        step = self._step
        with ExitStack() as stack:
            stack.callback(self.leave)
            stack.callback(self._originals.clear)
            with private.modes_removed(self.recorder):
                home = next((tensor.device for tensor in tensors_in(inputs)), step.device)
                factor = torch.full((), scale, dtype=torch.float32, device=step.device)
                if shard := step.shard:
                    stack.enter_context(shard.same_random_numbers(step.device))
                    inputs, targets = self._joined(inputs, "model"), self._joined(targets, "data")
            with self.calling(inputs, targets):
                if step.loss_fn is None:
                    self._result = step.predict(inputs, home)
                else:
                    self._result = self._train(inputs, targets, factor)
            return self.recorder.is_on

    def end(self) -> None:
        """Close the tape with all that the step must compute. It can be done again."""
        tensors = self.tensors
        self.tape.reopen()
        survivors = [memory for memory in tensors.pending() if not is_at_hand(memory)]
        self._survivors = [*survivors, *(m for m in tensors.written() if m not in survivors)]
        slots = [memory.slot for memory in self._survivors]
        leaves = {}
        for leaf, ref in self._gradients:
            if isinstance(ref, Ref):
                leaves[len(slots)] = leaf
                slots.append(ref.memory.slot if ref.slot is None else ref.slot)
        tensors.add_break(slots)
        self.tape.ended, self.tape.gradients = True, leaves

    @property
    def has_survivors(self) -> bool:
        """Say whether the user's objects hold shadows other than the step's results."""
        return sum(m.real is None for m in self._survivors) > len(tensors_in(self._result))

    def rescale(self, scale: float) -> bool:
        """Have the tape's backward pass start from another loss scale, if all of it is there."""
        if self._scale is not None:
            self._scale.fill_(scale)
        return self._scale is not None

    def outcome(self, computed: list[Tensor]) -> Outcome:
        """Give out the values that the tape's end waits for, but commit nothing yet."""
        outcome, shard = Outcome(self._result), self._step.shard
        new = dict(zip(self._survivors, computed, strict=False))
        for memory, tensor in new.items():
            real = memory.real
            if real is not None and memory.written:
                whole = real.shape == tensor.shape
                outcome.writes.append(
                    (real, tensor if whole or not shard else shard.own_rows(tensor))
                )
        self._fill({m: tensor for m, tensor in new.items() if not is_at_hand(m)})
        rest = iter(computed[len(new) :])
        for leaf, gradient in self._gradients:
            if isinstance(gradient, Ref):
                gradient = next(rest).clone() if gradient.memory in new else next(rest)
            if shard and gradient.shape != leaf.shape:
                gradient = shard.own_rows(gradient)
            outcome.gradients.append((leaf, gradient))
        return outcome

    def drop_results(self) -> Any:
        """Return the result as it stands, with its shadows, and let go of it."""
        result, self._result, self._gradients, self._survivors = self._result, None, [], []
        return result

    def abandon(self, compute: Callable[[list[int]], list[Tensor]], most_bytes: float) -> None:
        """Fill what the user's objects still hold. What cannot be computed gets NaNs, or zeros."""
        found = {}
        chosen = smallest(self.tensors.pending(), most_bytes)
        try:
            if chosen:
                slots = [memory.slot for memory in chosen]
                found = dict(zip(chosen, compute(slots), strict=True))
        finally:
            self._fill(found)

    def close(self) -> None:
        self.tensors.forget()
        self._result, self._gradients, self._survivors, self._filled = None, [], [], []

    def written(self) -> list[Tensor]:
        """Return the tensors from before the step that it writes to."""
        waiting = (memory.real for memory in self.tensors.written())
        written = self.tensors.journal.tensors.values()
        return [*written, *(real for real in waiting if real is not None)]

    def _fill(self, computed: dict[Memory, Tensor]) -> None:
        roots = {memory: memory.meta.laid_out(tensor) for memory, tensor in computed.items()}
        shadows = self.tensors.alive()
        self._filled += [(shadow, shadow.ref) for shadow in shadows if shadow.ref]
        for tensor, ref in self._filled:
            root = roots.get(ref.memory, ref.memory.real if is_at_hand(ref.memory) else None)
            if root is None:
                meta = ref.meta
                unknown = math.nan if meta.dtype.is_floating_point else 0
                real = torch.full((), unknown, dtype=meta.dtype, device="cpu").expand(meta.shape)
            else:
                real = root if ref.slot is None else ref.meta.view_of(root)
            give_values(tensor, real)
        for shadow in shadows:
            shadow.ref = None
        release(shadows, keep_graph=False)
        self.tensors.forget_shadows(shadows)

    def _joined(self, part: Any, role: Role) -> Any:
        """Each process records the step of the joint batch, of which it has only its own part."""
        shard = self._step.shard
        assert shard is not None
        return map_batch(partial(self._stand_in, role=role), part, shard.count, shard.joined_list)

    def _stand_in(self, tensor: Tensor, role: Role) -> Tensor:
        if not is_plain(tensor):
            return tensor
        assert self._step.shard is not None
        like, given = Value.of(tensor), tensor.detach()
        shape = self._step.shard.batch, *like.shape[1:]
        strides = torch.empty_permuted(shape, like.order, device="meta").stride()
        meta = interned(shape, strides, 0, like.dtype, tensor.device, tensor.is_conj())
        given = given if like.dense else like.empty().copy_(given)
        shadow = self.tensors.stand_in(given, meta, role)
        if tensor.requires_grad:
            self._originals[shadow.requires_grad_()] = tensor
        return shadow

    def _train(self, inputs: Any, targets: Any, factor: Tensor) -> Any:
        step, recorder = self._step, self.recorder
        loss, extras = step.loss(step.forward(inputs), targets)
        self.tape.backward_starts = len(self.tape.entries)
        recorder.is_in_a_call = False
        if not recorder.is_on:
            private.remove_modes(self.interception)
        breaks, recording = len(self.tape.breaks), recorder.is_on and recorder.recording
        with private.no_torch_function():
            seed = self.tensors.deferred(factor) if recording else factor
            # A repeat of the step must still find the graph that its inputs came from.
            keep = any(t.grad_fn for t in tensors_in((inputs, targets)))
        seed = seed.to(loss.device, loss.dtype).reshape(loss.shape)
        with (
            torch.autograd.set_multithreading_enabled(not recorder.is_on),
            Gradients(step.weights, lambda leaf: leaf in self._originals or _lasts(leaf)) as found,
        ):
            found.add(loss, lambda: step.backward(loss, seed, keep))
        for leaf, gradient in found.pairs:
            self._gradients.append((self._originals.get(leaf, leaf), self._ref_or_real(gradient)))
        if recording and breaks == len(self.tape.breaks):
            self._scale = factor if all(isinstance(g, Ref) for _, g in self._gradients) else None
        return self._settled(loss.detach()), extras

    def _settled(self, tensor: Tensor) -> Tensor:
        """A real tensor gets its recorded writes only when the step is committed."""
        with private.no_torch_function():
            waits = not getattr(tensor, "ref", None) and self.recorder.is_written(tensor)
        return tensor.clone() if waits else tensor

    def _ref_or_real(self, gradient: Tensor) -> Ref | Tensor:
        gradient = self._settled(gradient)
        return (isinstance(gradient, Shadow) and gradient.ref) or gradient


def _lasts(leaf: Tensor) -> bool:
    """A shadow that the user's code made a leaf of keeps its own gradient."""
    return not isinstance(leaf, Shadow)
