"""Decides for each operator whether it waits on the tape or runs at once."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.capture.meter import Allocation, Meter
from memfit.autoscale.capture.shadow import Memory, Meta, Ref, Shadow, meta_of
from memfit.autoscale.capture.signature import (
    Signature,
    Signatures,
    is_plain,
    key_of,
    users_place,
    written_by,
)
from memfit.autoscale.capture.tape import Role, Tape
from memfit.autoscale.capture.tensors import Compute, Tensors
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import Value, aten, is_strided, name_of
from memfit.autoscale.ops.portable import portable_form
from memfit.autoscale.ops.transfers import fetched, fetched_shapes
from memfit.autoscale.state.batch import tensors_in
from memfit.autoscale.state.random_state import state_of
from memfit.autoscale.state.step import Step

_LARGE = 1 << 14
"""Elements. A smaller tensor that stems from neither the batch nor a weight is made at once."""
_DETACH, _TO_COPY = aten.detach.default, torch.ops.aten._to_copy.default
_SELECT_BACKWARD = aten.select_backward.default


@dataclass(frozen=True)
class Fallback:
    """After these calls, the rest of the forward pass runs eagerly."""

    operators: tuple[Any, ...]
    cause: str


class Recorder(private.TorchDispatchMode):
    """What derives from the batch or from a weight waits, and its results are shadows.

    Recording stops at a size that depends on values, and starts again where a weight meets a
    tensor with an entry for each sample. The backward pass follows the forward one in this.
    """

    def __init__(
        self,
        step: Step,
        signatures: Signatures,
        meter: Meter,
        compute: Compute,
        batch: int,
        fallback: Fallback | None = None,
    ) -> None:
        super().__init__()
        self.tensors = Tensors(self, meter, self._computed)
        self.meter, self.recording, self.batch = meter, True, batch
        self.is_on = self.is_in_a_call = False
        self.large_bytes = math.inf
        """A tensor of this size is worth some time to keep from existing whole."""
        self.spares_maps = False
        """Proposals will be pooled from the maps, so these wait on while those are filtered."""
        self.owner: object = None
        """This is the step that ends the recording, if the user's own backward pass does."""
        self.alarm: tuple[int, Callable[[], None]] | None = None
        """Once the tape has so many entries, that is called between two of the user's calls."""
        self._step, self._signatures, self._compute = step, signatures, compute
        self._fallback, self._has_fallen_back = fallback, False
        self._tape, self._default_dtype = self.tensors.tape, torch.get_default_dtype()
        self._as_outside = private.dispatch_state()
        node = private.running_autograd_node()
        self._outer_node = node and private.creation_order(node)
        """A reentrant checkpoint takes a whole step inside one node of another backward pass."""
        self._lock = threading.RLock()
        self._given: dict[int, Role] = {}
        """These are the storages of the arguments that have an entry for each sample."""
        self._largest_met, self._began_with_one = 0, batch == 1
        self._has_read = False
        """This says whether values of the batch have been read since a weight was last used."""
        self._nodes: dict[int, Signature | None] = {}
        """For each autograd node this has its forward call, or None if recording had stopped."""

    def expect(self, tensors: list[Tensor], role: Role) -> None:
        """Calls on these tensors of the batch wait, even before they meet a weight."""
        keys = [private.storage_key(t) for t in tensors if is_plain(t) and t.numel()]
        self._given.update(dict.fromkeys(keys, role))
        if self._step.ends_with_a_wait:  # Then the loop cannot refill them before they are read.
            self.tensors.steady.update(keys)

    def meet(self, operands: list[Tensor]) -> None:
        """Learn the batch's size from a layer's call: the largest input that has met no weight."""
        data = [t for t in operands if not isinstance(t, nn.Parameter) and is_strided(t)]
        refs = [tensor.ref for tensor in data if isinstance(tensor, Shadow) and tensor.ref]
        is_known = refs or any(map(self._is_given, data))
        is_late = self._largest_met and (self._tape.breaks or self._tape.start or not is_known)
        if not data or is_late or self._step.shard or any(r.memory.is_weighted for r in refs):
            return
        images = max(data, key=Tensor.numel)
        # A first axis of one is mere broadcasting, unless the step was given a single sample.
        has_samples = images.ndim > 1 and (len(images) > 1 or self._began_with_one)
        if has_samples and images.numel() > self._largest_met:
            self._largest_met = images.numel()
            # Frames, windows and views of a sample are often folded into the first axis.
            is_folded = self._given and self.batch > 1 and len(images) % self.batch == 0
            self.batch = self.batch if is_folded else len(images)
            if is_plain(images) and not isinstance(images, Shadow):
                self._given.setdefault(private.storage_key(images), "model")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is _DETACH:
            if isinstance(args[0], Shadow) and args[0].ref and args[0].ref.memory.filler is self:
                return self.tensors.shadow(args[0].ref)
        elif self.is_on and func.namespace not in ("prim", "profiler"):
            with self._lock, private.no_torch_function():
                if (form := portable_form(func)) and all(map(_is_ordinary, tensors_in(args))):
                    with self:
                        return form(*args, **(kwargs or {}))
                if func is _TO_COPY and self._is_a_fetch(args[0], **kwargs):
                    options = {"order": Value.of(args[0]).order, "device": kwargs["device"]}
                    return self.call(fetched, (), {"self": args[0], **options}, fetched_shapes)
                if func is _SELECT_BACKWARD and self._places_a_sample(*args):
                    return self._placed(*args)
                result = self.call(func, args, kwargs or {})
                while self.alarm and self.alarm[0] <= len(self._tape.entries):
                    (_, ring), self.alarm = self.alarm, None
                    with self._apart():
                        ring()
                return result
        with private.no_torch_function():
            return func(*args, **(kwargs or {}))

    def _is_a_fetch(self, tensor: Tensor, non_blocking: bool = False, **options: Any) -> bool:
        """Say whether this is memfit's own copy of the batch to the GPU."""
        moves = tensor.is_cpu and options.get("device", tensor.device) != tensor.device
        same = options.get("dtype", tensor.dtype) == tensor.dtype and is_strided(tensor)
        if not (moves and same and non_blocking and self._step.ends_with_a_wait):
            return False
        ref = tensor.ref if isinstance(tensor, Shadow) else None
        is_given = ref.memory.real is not None if ref else self._is_given(tensor)
        return is_given and self._waits([tensor], None) is True

    def _places_a_sample(self, grad: Tensor, shape: list[int], axis: int, index: int) -> bool:
        """A loss that takes `logits[i]` in turn makes a gradient of the whole batch for each."""
        is_large = grad.nbytes * self.batch > self.large_bytes and grad.ndim > 1
        return is_large and (axis, shape[0]) == (0, self.batch) and bool(self._running_node())

    def _placed(self, grad: Tensor, shape: list[int], axis: int, index: int) -> Any:
        """Record it, and autograd's sum of them, in a form that is cut by samples."""
        self._nodes.pop(private.creation_order(self._running_node()), None)
        chosen = torch.arange(self.batch, device=grad.device) == index % self.batch
        where = self.tensors.deferred(chosen.view(-1, *[1] * grad.ndim))
        zero = torch.zeros((), dtype=grad.dtype, device=grad.device)
        return self.call(aten.where.self, (where, grad, zero), {})

    def call(
        self, op: Any, args: Any, kwargs: dict[str, Any], shapes: Callable[..., Any] | None = None
    ) -> Any:
        """`shapes` is given for a function of ours, which is always recorded."""
        operands: list[Tensor] = []
        key = key_of(args, operands)
        if kwargs:
            key = key, tuple(kwargs), key_of(kwargs.values(), operands)
        node = self._running_node()
        waits = True if shapes else self._waits(operands, node)
        if waits is False:
            return self._run(op, args, kwargs, operands)

        refs: list[Ref | None] = []
        metas = []
        for tensor in operands:
            if isinstance(tensor, Shadow) and tensor.ref and tensor.ref.memory.filler is not self:
                tensor.ref.memory.filler.expose([tensor], "another step", writable=False)
            if isinstance(tensor, Shadow) and tensor.ref:
                refs.append(tensor.ref)
                metas.append(tensor.ref.meta)
            elif _is_ordinary(tensor):
                refs.append(None)
                metas.append(meta_of(tensor))
            else:
                return self._run(
                    op, args, kwargs, operands, f"{name_of(op)} reads an unusual tensor"
                )
        key = op, key, tuple(metas), self._default_dtype
        signature = self._signatures.known.get(key)
        if signature is None:
            forward = self._nodes.get(private.creation_order(node)) if node else None
            place = forward.place if forward else users_place()
            signature = self._signatures.add(key, op, args, kwargs, key[2], place, shapes)

        if signature.refusal:
            return self._run(op, args, kwargs, operands, signature.refusal, signature.sizes_vary)
        if waits is None and not self._makes_samples(signature):
            return self._run(op, args, kwargs, operands)
        if any(ref and not ref.writable for ref in (refs[i] for i in signature.writes)):
            return self._run(op, args, kwargs, operands, f"{name_of(op)} writes through a view")
        if signature.target is not None and signature.views and not refs[0]:  # As `weight.t_()`.
            return self._run(op, args, kwargs, operands)
        if self._parted_from_aliases(signature, operands, refs):
            return self.call(op, args, kwargs, shapes)
        if not node:
            self._nodes.setdefault(private.autograd_nodes_made() - 1, signature)
        result = self._record(signature, operands, refs, [*args, *kwargs.values()])
        if signature.writes:  # A NumPy array on the same memory must show the write at once.
            shared = self.tensors.is_shared_with_numpy
            memories = self._memories([operands[index] for index in signature.writes])
            self.tensors.fill(m for m in memories if m.real is not None and shared(m.real))
        return result

    def expose(self, tensors: list[Tensor], how: str, writable: bool) -> None:
        with self._lock, private.without_modes():
            self._fill(tensors, f"{how} reads a tensor's values")
            for tensor in tensors if writable else ():
                if is_strided(tensor):
                    self.tensors.before_writing(tensor)

    def before_compiled_code(self, tensors: list[Tensor]) -> None:
        """A custom function in the user's loop may call an extension, and cannot be repeated."""
        with self._lock, private.without_modes():
            memories = [] if self._running_node() else self._memories(tensors)
            if any(len(memory.meta.shape) > 2 for memory in memories):
                self._stop("a custom autograd function outside the model may call compiled code")
            self.tensors.fill(memory for memory in memories if not memory.filled)

    def is_written(self, tensor: Tensor) -> bool:
        """Say whether the tape holds a write to this real tensor."""
        return is_strided(tensor) and any(each.written for each in self.tensors.sharing(tensor))

    def _waits(self, operands: list[Tensor], node: Any) -> bool | None:
        """Say whether a call is recorded. None leaves that to its results."""
        if torch.is_inference_mode_enabled():  # Its tensors could not be filled outside it.
            return False
        # The tape runs under its first default dtype, which only a call without floats can notice.
        is_default_changed = torch.get_default_dtype() != self._default_dtype
        if is_default_changed and not any(map(Tensor.is_floating_point, operands)):
            return False
        if not node and self._falls_back():
            self._tape.eager_sizes += (t.shape for t in operands if is_strided(t))
            self._nodes.setdefault(private.autograd_nodes_made() - 1, None)
            return False
        pending = any(isinstance(tensor, Shadow) and tensor.ref for tensor in operands)
        if node:
            return self._waits_in_backward(operands, private.creation_order(node), pending)
        weighs = any(isinstance(tensor, nn.Parameter) for tensor in operands)
        self._has_read &= not weighs
        if pending or any(map(self.is_written, operands)):
            return True
        if self._tape.start and not (self.is_in_a_call or torch.is_grad_enabled()):
            return False  # An optimiser is at work between two backward passes.
        if self.recording and any(map(self._is_given, operands)):
            return True
        if weighs:
            samples = [t for t in operands if self._has_samples(t)]
            predicts = self.is_in_a_call and self._step.loss_fn is None
            if self.recording and (samples or predicts or torch.is_grad_enabled()):
                return True
            are_large = any(tensor.ndim > 3 or tensor.numel() >= _LARGE for tensor in samples)
            if are_large or any(map(self._is_worth_tiling, operands)):
                self.recording = True
                return True
        if not self.recording:
            self._nodes.setdefault(private.autograd_nodes_made() - 1, None)
        return None if self.recording and self._given else False

    def _running_node(self) -> Any:
        node = private.running_autograd_node()
        return node if node and private.creation_order(node) != self._outer_node else None

    def _falls_back(self) -> bool:
        fallback, tape = self._fallback, self._tape
        if fallback and tape.calls_made >= len(fallback.operators):
            self._fallback, self._has_fallen_back = None, tape.operators() == fallback.operators
            if self._has_fallen_back and self.recording:
                self._stop(fallback.cause)
        return self._has_fallen_back

    def _is_given(self, tensor: Tensor) -> bool:
        return is_strided(tensor) and private.storage_key(tensor) in self._given

    def _waits_in_backward(self, operands: list[Tensor], order: int, pending: bool) -> bool:
        if order in self._nodes and self._nodes[order] is None:
            if any(memory.meta.value.numel > 1 for memory in self._memories(operands)):
                self.tensors.fill(self.tensors.pending())
            return False
        if pending or any(map(self.is_written, operands)):
            return True
        return order in self._nodes and any(
            self._has_samples(tensor) and (tensor.ndim > 2 or tensor.numel() >= _LARGE)
            for tensor in operands
        )

    def _has_samples(self, tensor: Tensor) -> bool:
        if not is_strided(tensor) or isinstance(tensor, nn.Parameter):
            return False
        return tensor.ndim > 1 and tensor.shape[0] == self.batch

    def _is_worth_tiling(self, tensor: Tensor) -> bool:
        """Say whether it looks like a head's input, with an entry for each region or prompt."""
        is_made = (
            is_strided(tensor) and tensor.ndim > 2 and self.tensors.is_made_by_the_step(tensor)
        )
        return is_made and 0 < self.large_bytes < 4 * tensor.nbytes

    def _makes_samples(self, signature: Signature) -> bool:
        if signature.views is not None or signature.writes:
            return False
        values = [result.value for result in signature.results if isinstance(result, Meta)]
        return (signature.makes_blank and self.is_in_a_call) or any(
            (value.ndim > 1 and value.shape[0] == self.batch)
            or (value.numel >= _LARGE and value.shape[0] % self.batch == 0)
            for value in values
        )

    def _parted_from_aliases(
        self, signature: Signature, operands: list[Tensor], refs: list[Ref | None]
    ) -> bool:
        """Compute any written aliases of the operands, since the tape's inputs are independent."""
        for index, (tensor, ref) in enumerate(zip(operands, refs, strict=True)):
            real, writing = ref.memory.real if ref else tensor, index in signature.writes
            if real is None or (ref and not writing):
                continue
            if aliases := self.tensors.sharing(real):
                own = ref.memory if ref else self.tensors.find(real, signature.operands[index])
                if aliases := [m for m in aliases if m is not own and (writing or m.written)]:
                    self.tensors.fill(aliases)
                    return True
        return False

    def _record(
        self, signature: Signature, operands: list[Tensor], found: list[Ref | None], args: list[Any]
    ) -> Any:
        tensors, tape, meter = self.tensors, self._tape, self.meter
        if not any(isinstance(result, Meta) for result in signature.results):
            return signature.results[0]  # A question about shapes.
        refs, slots = [], []
        for tensor, meta, ref in zip(operands, signature.operands, found, strict=True):
            if ref is None:
                memory = tensors.find(tensor, meta) or tensors.enter(
                    tensor, meta, self._role(tensor)
                )
                ref = Ref(memory, meta)
            refs.append(ref)
            slots.append(ref.memory.slot if ref.slot is None else ref.slot)
        if signature.random:
            slots.append(self._draw(signature, args))
        tape.add(signature, signature.form, tuple(slots))
        tape.calls_made += 1
        for index in signature.writes:
            refs[index].memory.written = True
        is_weighted = any(ref.memory.is_weighted for ref in refs)

        if signature.views is not None:
            memory, writable = refs[0].memory, refs[0].writable and signature.invertible
            made = [
                Ref(memory, m, tape.new_slot(m, memory.slot), writable) for m in signature.results
            ]
            if signature.target is not None:
                return operands[0].reshaped(made[0])  # type: ignore[attr-defined]
            results = [tensors.shadow(ref) for ref in made]
        elif signature.target is not None:
            return operands[signature.target]
        else:
            results = [
                self._new(result, is_weighted) if isinstance(result, Meta) else result
                for result in signature.results
            ]
            meter.plain_peak = max(meter.plain_peak, meter.plain + signature.workspace)
            meter.convolutions.update(signature.kernels)
        return signature.container(results) if signature.container else results[0]

    def _role(self, tensor: Tensor) -> Role:
        """A tensor that only looks like a part of the batch costs time at worst."""
        if self._is_given(tensor) and tensor.shape[:1] == (self.batch,):
            return self._given[private.storage_key(tensor)]
        is_steady = private.storage_key(tensor) in self.tensors.steady
        is_state = isinstance(tensor, nn.Parameter) or (is_steady and not self._is_given(tensor))
        is_map = tensor.ndim > 2 and tensor.numel() > len(tensor)
        is_data = is_map and not (is_state or self._step.shard)
        if self._has_samples(tensor) and (is_data or self._tape.breaks or not self._given):
            return "model" if self.is_in_a_call or self._running_node() else "data"
        # The samples may yet be stacked, or moved to the first axis.
        return "data" if is_data and not self._running_node() else "other"

    def _new(self, meta: Meta, is_weighted: bool) -> Shadow:
        memory = Memory(self, meta, self._tape.new_slot(meta), is_weighted=is_weighted)
        if meta.device == self.meter.device:
            memory.allocation = Allocation(self.meter, meta.nbytes)
        return self.tensors.shadow(Ref(memory, meta))

    def _draw(self, signature: Signature, args: list[Any]) -> int:
        """Move the generator on as the call would, and give the tape the state that it had."""
        generator = next((arg for arg in args if isinstance(arg, torch.Generator)), None)
        device = next(r.device for r in signature.results if isinstance(r, Meta))
        state = generator.get_state() if generator else state_of(device)
        # A backward kernel is given its seeds.
        if self._step.is_real and not name_of(signature.op).endswith("_backward"):
            blanks = [meta.empty() for meta in signature.operands]
            named = signature.bound(blanks)
            if generator:
                self.tensors.journal.before_drawing(generator)
                named["generator"] = generator
            args, kwargs = private.positional(signature.op, named)
            signature.op(*args, **kwargs)
        return self._tape.add_input(state, meta_of(state), "other")

    def _run(
        self,
        op: Any,
        args: Any,
        kwargs: dict[str, Any],
        operands: list[Tensor],
        cause: str | None = None,
        sizes_vary: bool = False,
    ) -> Any:
        if sizes_vary and cause and self._memories(operands):
            self._stop(cause, self._spared())
        self._fill(operands, cause)
        for tensor in written_by(op, args, kwargs):
            if is_strided(tensor):
                self.tensors.before_writing(tensor)
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, torch.Generator):
                self.tensors.journal.before_drawing(arg)
        result = op(*args, **kwargs)
        self.meter.observe(op, args, kwargs, operands, result)
        return result

    def _memories(self, tensors: list[Tensor]) -> list[Memory]:
        """Return the memories that these tensors wait for."""
        memories = []
        for tensor in tensors:
            if isinstance(tensor, Shadow) and tensor.ref:
                memories.append(tensor.ref.memory)
            elif is_strided(tensor):
                memories += [each for each in self.tensors.sharing(tensor) if each.written]
        return memories

    def _fill(self, tensors: list[Tensor], cause: str | None) -> None:
        if memories := self._memories(tensors):
            values = [memory.meta.value for memory in memories]
            large = any(value.ndim > 1 and value.numel > self.batch for value in values)
            forward = cause and large and not self._running_node()
            # A matcher reads again and again, and a first step would run the network each time.
            if cause and forward and self._has_read and self.recording:
                self._stop(cause)
            self.tensors.fill(memories, cause if large else None)
            self._has_read |= bool(forward)

    def _spared(self) -> list[Memory]:
        maps = [memory for memory in self.tensors.pending() if len(memory.meta.shape) == 4]
        are_large = sum(memory.meta.nbytes for memory in maps) > self.large_bytes / 1.5
        is_first = not any(pause.stops for pause in self._tape.breaks)
        return maps if self.spares_maps and are_large and is_first else []

    def _stop(self, cause: str, spared: Collection[Memory] = ()) -> None:
        self.recording = False
        self._nodes.setdefault(private.autograd_nodes_made() - 1, None)
        wanted = (memory for memory in self.tensors.pending() if memory not in spared)
        self.tensors.fill(wanted, cause, stops=True)

    def _computed(self, tape: Tape, meter: Meter) -> list[Tensor]:
        with self._apart():
            return self._compute(tape, meter)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """Run the program apart from the user's autocast and hooks, which are not meant for it."""
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        hooks = nullcontext() if private.is_transformed() else unhooked
        now = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            with hooks, self._as_outside(), torch.no_grad():
                yield
        finally:
            torch.set_default_dtype(now)


def _is_ordinary(tensor: Tensor) -> bool:
    return isinstance(tensor, Shadow) or is_plain(tensor)
