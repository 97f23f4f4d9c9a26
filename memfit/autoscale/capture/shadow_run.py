"""Runs the user's step once, on shadows, and puts real numbers where it has left any."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.interception import Interception, sync_batch_norm_made_plain
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.saved import Offload, saving
from memfit.autoscale.capture.shadow import Memory, Ref, Shadow, interned, meta_of, release
from memfit.autoscale.capture.signature import is_plain
from memfit.autoscale.capture.tape import Role
from memfit.autoscale.capture.tensors import is_at_hand
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.state.batch import batch_size, map_batch, tensors_in
from memfit.autoscale.state.gradients import Gradients
from memfit.autoscale.state.step import Outcome, Step


class ShadowRun:
    def __init__(self, step: Step, recorder: Recorder) -> None:
        self._step, self._recorder, self._tensors = step, recorder, recorder.tensors
        self.tape, self.meter = recorder.tensors.tape, recorder.meter
        self.journal = recorder.tensors.journal
        self._originals: dict[Tensor, Tensor] = {}
        """For each stand-in that needs a gradient, the batch's tensor."""
        self._scale: Tensor | None = None
        self._result: Any = None
        self._gradients: list[tuple[Tensor, Ref | Tensor]] = []
        self._survivors: list[Memory] = []
        self._filled: list[tuple[Tensor, Ref]] = []

    def record(self, inputs: Any, targets: Any, scale: float, offload: Offload | None) -> None:
        step, count = self._step, batch_size(inputs)
        home = next((tensor.device for tensor in tensors_in(inputs)), step.device)
        inputs = map_batch(lambda t: self._stand_in(t, "model"), inputs, count, step.joined)
        targets = map_batch(lambda t: self._stand_in(t, "loss"), targets, count, step.joined)
        factor = torch.full((), scale, dtype=torch.float32, device=step.device)
        try:
            with self._recording(offload):
                if step.loss_fn is None:
                    self._result = step.predict(inputs, home)
                else:
                    self._result = self._train(inputs, targets, factor)
        finally:
            self._originals.clear()

    def end(self) -> None:
        """Close the tape with all that the step must compute. It can be done again."""
        tensors = self._tensors
        self.tape.reopen()
        survivors = [memory for memory in tensors.pending() if not is_at_hand(memory)]
        self._survivors = [*survivors, *(m for m in tensors.written() if m not in survivors)]
        slots = [tensors.slot_of(memory) for memory in self._survivors]
        for _, ref in self._gradients:
            if isinstance(ref, Ref):
                slots.append(tensors.slot_of(ref.memory) if ref.slot is None else ref.slot)
        tensors.add_barrier(slots)
        self.tape.ended = True

    @property
    def has_survivors(self) -> bool:
        """Beyond the step's results and its writes to real tensors."""
        return sum(m.real is None for m in self._survivors) > len(tensors_in(self._result))

    def rescale(self, scale: float) -> bool:
        """Have the tape's backward pass start from another loss scale, if all of it is there."""
        if self._scale is not None:
            self._scale.fill_(scale)
        return self._scale is not None

    def outcome(self, computed: list[Tensor]) -> Outcome:
        """From what the tape's end waits for."""
        outcome, shard = Outcome(self._result), self._step.shard
        new = dict(zip(self._survivors, computed, strict=False))
        for memory, tensor in new.items():
            real = memory.real
            if real is not None and memory.written and real.device == tensor.device:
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
            outcome.gradients.append((leaf, gradient.to(leaf.device)))
        return outcome

    def drop_results(self) -> None:
        self._result, self._gradients = None, []

    def has_shadows(self) -> bool:
        return bool(self._tensors.pending())

    def abandon(self, compute: Callable[[list[int]], list[Tensor]], most_bytes: float) -> None:
        """Fill what the user's objects still hold. What cannot be computed gets NaNs, or zeros."""
        found = {}
        waiting = [memory for memory in self._tensors.pending() if not is_at_hand(memory)]
        chosen = []
        for memory in sorted(waiting, key=lambda each: each.meta.nbytes):
            most_bytes -= memory.meta.nbytes
            if most_bytes >= 0:
                chosen.append(memory)
        try:
            if chosen:
                slots = [self._tensors.slot_of(memory) for memory in chosen]
                found = dict(zip(chosen, compute(slots), strict=True))
        finally:
            self._fill(found)

    def close(self) -> None:
        self._tensors.forget()
        self._result, self._gradients, self._survivors, self._filled = None, [], [], []

    def written(self) -> list[Tensor]:
        """The tensors from before the step that it writes to."""
        waiting = (memory.real for memory in self._tensors.written())
        return [*self.journal.tensors.values(), *(real for real in waiting if real is not None)]

    def _fill(self, computed: dict[Memory, Tensor]) -> None:
        roots = {memory: memory.meta.laid_out(tensor) for memory, tensor in computed.items()}
        shadows = self._tensors.alive()
        self._filled += [(shadow, shadow.ref) for shadow in shadows if shadow.ref]
        for tensor, ref in self._filled:
            root = roots.get(ref.memory, ref.memory.real if is_at_hand(ref.memory) else None)
            if root is None:
                meta = ref.meta
                unknown = math.nan if meta.dtype.is_floating_point else 0
                real = torch.full((), unknown, dtype=meta.dtype, device="cpu").expand(meta.shape)
            else:
                real = root if ref.slot is None else ref.meta.view_of(root)
            private.set_data(tensor, real)
        for shadow in shadows:
            shadow.ref = None
        release(shadows)
        self._tensors.forget_shadows()

    def _stand_in(self, tensor: Tensor, role: Role) -> Tensor:
        """Every process runs the whole batch's step."""
        if not is_plain(tensor) or not (self._step.fetches or tensor.device == self._step.device):
            return tensor
        step, like, given = self._step, Value.of(tensor), tensor
        shape, strides = like.shape, tensor.stride()
        if step.shard or (tensor.device != step.device and not like.dense):
            shape = (step.shard.batch, *shape[1:]) if step.shard else shape
            strides = torch.empty_permuted(shape, like.order, device="meta").stride()
            given = tensor if like.dense else like.empty().copy_(tensor.detach())
        meta = interned(shape, strides, 0, like.dtype, step.device, tensor.is_conj())
        self._recorder.has_rows |= role == "model"
        shadow = self._tensors.stand_in(given, meta, role)
        if tensor.requires_grad:
            self._originals[shadow.requires_grad_()] = tensor
        return shadow

    def _train(self, inputs: Any, targets: Any, factor: Tensor) -> Any:
        step, recorder = self._step, self._recorder
        loss, extras = step.loss(step.forward(inputs), targets)
        self.tape.backward_starts = len(self.tape.entries)
        barriers, recording = len(self.tape.barriers), recorder.recording
        seed = factor
        if recording:
            with private.no_torch_function():
                seed = self._tensors.stand_in(factor, meta_of(factor), "other")
        seed = seed.to(loss.device, loss.dtype).reshape(loss.shape)
        with Gradients(step.weights, lambda leaf: leaf in self._originals or _lasts(leaf)) as found:
            found.add(loss, seed, step.backward)
        for leaf, gradient in found.pairs:
            self._gradients.append((self._originals.get(leaf, leaf), self._ref_or_real(gradient)))
        if recording and barriers == len(self.tape.barriers):
            self._scale = factor if all(isinstance(g, Ref) for _, g in self._gradients) else None
        return self._settled(loss.detach()), extras

    def _settled(self, tensor: Tensor) -> Tensor:
        """A real tensor gets its recorded writes only when the step is committed."""
        with private.no_torch_function():
            waits = not getattr(tensor, "ref", None) and self._recorder.is_written(tensor)
        return tensor.clone() if waits else tensor

    def _ref_or_real(self, gradient: Tensor) -> Ref | Tensor:
        gradient = self._settled(gradient)
        return (type(gradient) is Shadow and gradient.ref) or gradient

    @contextmanager
    def _recording(self, offload: Offload | None) -> Iterator[None]:
        step = self._step
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(private.views_replayed())
            if step.shard:
                stack.enter_context(step.shard.same_random_numbers(step.device))
                stack.enter_context(sync_batch_norm_made_plain(step.modules))
            if step.loss_fn is not None and self._recorder.saves:
                stack.enter_context(saving(self._tensors, offload))
            stack.enter_context(self._recorder)
            stack.enter_context(Interception(self._recorder))
            yield


def _lasts(leaf: Tensor) -> bool:
    """A shadow that the user's code made a leaf of keeps its own gradient."""
    return type(leaf) is not Shadow
