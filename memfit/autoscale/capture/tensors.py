"""Keeps real tensors and shadows consistent, as the user's code goes from one to the other."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.capture.journal import Journal
from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.shadow import Filler, Memory, Meta, Ref, Shadow, meta_of, plain
from memfit.autoscale.capture.signature import users_place
from memfit.autoscale.capture.tape import GraphBreak, Role, Tape
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.host_tensor import HostTensor, is_offloaded

Compute = Callable[[Tape, Meter], list[Tensor]]
"""It returns what the tape's latest graph break waits for, each in memory of its own."""


class Tensors:
    """A real tensor that a recorded call reads is an input of the tape, and must not change.

    So a recorded write to it waits on the tape, and before a real one the tape gets a copy.
    """

    def __init__(self, filler: Filler, meter: Meter, compute: Compute) -> None:
        self.tape, self.journal = Tape(), Journal(meter)
        self._filler, self._meter, self._compute = filler, meter, compute
        self._shadows: list[weakref.ref[Shadow]] = []
        self._inputs: dict[int, dict[Any, Memory]] = defaultdict(dict)
        """These are the real tensors that the tape refers to, by storage and place in it."""
        self._slots: dict[int, list[int]] = defaultdict(list)
        """These are the slots of the tape's inputs, by storage."""
        self.entered: list[Tensor] = []
        """These are the real tensors that became inputs, as the user's code has them."""
        self.steady: set[int] = set()
        """These storages are taken not to change unseen, even if NumPy could share them."""
        self.leaves: dict[Memory, Tensor] = {}
        """These memories are the gradients of those leaves, in a backward pass that is ending."""
        self.fills_instead: Callable[[list[Memory]], list[Memory]] | None = None
        """If this is set, each graph break ends the tape, and computes what this returns."""

    def shadow(self, ref: Ref) -> Shadow:
        shadow = Shadow.of(ref)
        self._shadows.append(weakref.ref(shadow))
        return shadow

    def stand_in(self, tensor: Tensor, meta: Meta, role: Role) -> Shadow:
        """Return a shadow for the joint batch, of which `tensor` is this process's part."""
        memory = Memory(self._filler, meta, self.add_input(tensor, meta, role), plain(tensor))
        self._inputs[private.storage_key(tensor)][memory] = memory
        return self.shadow(Ref(memory, meta))

    def deferred(self, tensor: Tensor) -> Shadow:
        """Return a shadow for a real tensor, so that all calls on it are recorded."""
        memory = self.enter(tensor, meta_of(tensor), "other")
        return self.shadow(Ref(memory, memory.meta))

    def alive(self) -> list[Shadow]:
        shadows = [each for each in private.alive(self._shadows) if not is_offloaded(each)]
        self._shadows = list(map(weakref.ref, shadows))
        return shadows

    def pending(self) -> list[Memory]:
        """Return the memories that the living shadows wait for."""
        return list(dict.fromkeys(s.ref.memory for s in self.alive() if s.ref))

    def sharing(self, tensor: Tensor) -> Iterable[Memory]:
        """Return the tape's inputs that lie in a real tensor's storage."""
        memories = self._inputs.get(private.storage_key(tensor))
        return memories.values() if memories else ()

    def written(self) -> list[Memory]:
        return [m for memories in self._inputs.values() for m in memories.values() if m.written]

    def find(self, tensor: Tensor, meta: Meta) -> Memory | None:
        memories = self._inputs.get(private.storage_key(tensor))
        return memories.get((tensor.storage_offset(), meta)) if memories else None

    def enter(self, tensor: Tensor, meta: Meta, role: Role) -> Memory:
        """Make a real tensor an input of the tape."""
        given = real = plain(tensor)
        self.entered.append(tensor)
        if self.is_shared_with_numpy(tensor):
            self._meter.count(given := strided_copy(real))
        memory = Memory(self._filler, meta, self.add_input(given, meta, role), real)
        memory.is_weighted = isinstance(tensor, nn.Parameter)
        self._inputs[private.storage_key(real)][real.storage_offset(), meta] = memory
        return memory

    def is_shared_with_numpy(self, tensor: Tensor) -> bool:
        """Torch marks such memory as not resizable, as it does a loader's shared memory."""
        storage = Tensor.untyped_storage(tensor)
        if (
            storage.resizable()
            or isinstance(tensor, nn.Parameter | HostTensor)
            or not tensor.is_cpu
        ):
            return False
        return not (storage.is_shared() or private.storage_key(tensor) in self.steady)

    def add_input(self, tensor: Tensor, meta: Meta, role: Role) -> int:
        slot = self.tape.add_input(tensor, meta, role)
        self._slots[private.storage_key(tensor)].append(slot)
        return slot

    def fill(
        self,
        memories: Iterable[Memory],
        cause: str | None = None,
        stops: bool = False,
        ends: bool = False,
    ) -> None:
        """Compute them, and give their values to all the shadows and real tensors on them.

        Args:
            stops: The code after this graph break runs eagerly.
            ends: This is the end of a backward pass, for which the tape is planned as a whole.
        """
        if torch.is_inference_mode_enabled():  # Autograd could not use what is made in it.
            with torch.inference_mode(False), torch.no_grad():
                return self.fill(memories, cause, stops, ends)
        if self.fills_instead:
            memories, stops = self.fills_instead([] if stops else list(memories)), False
        wanted = list(dict.fromkeys(memories))
        computed = [memory for memory in wanted if memory.written or not is_at_hand(memory)]
        ends |= bool(self.fills_instead and computed)
        results = []
        if computed or stops or ends:
            self.add_break([memory.slot for memory in computed], cause, stops)
            self.tape.ended = ends
            leaves = ((at, self.leaves.pop(memory, None)) for at, memory in enumerate(computed))
            self.tape.gradients = {at: leaf for at, leaf in leaves if leaf is not None}
            results = self._compute(self.tape, self._meter)
            if ends:
                self.tape.go_on()
                self._meter.real_peak -= sum(each.nbytes for each in results if is_offloaded(each))
        for memory in wanted:
            memory.filled, memory.written, memory.allocation = True, False, None
            if memory.real is not None:
                known = self._inputs[private.storage_key(memory.real)]
                for key in [key for key, each in known.items() if each is memory]:
                    del known[key]
        for memory in computed:
            if memory.real is not None and is_at_hand(memory):
                self.before_writing(memory.real)
                memory.real.data.copy_(results.pop(0))
            else:
                memory.real = memory.meta.laid_out(results.pop(0))
                self._meter.count(memory.real)
        for shadow in self.alive() if wanted else ():
            if shadow.ref and shadow.ref.memory.filled:
                shadow.fill(shadow.ref.real())

    def add_break(self, slots: list[int], cause: str | None = None, stops: bool = False) -> None:
        tape, meter = self.tape, self._meter
        handed = sum(tape.metas[slot].value.nbytes for slot in slots)
        peak = max(meter.real_peak, meter.real)
        tape.add_break(GraphBreak(cause, users_place(), handed, meter.real, peak, stops), slots)
        meter.real_peak = meter.real + handed

    def before_writing(self, tensor: Tensor) -> None:
        """The tape keeps the old values, and the shadows that are views of it become real."""
        self.fill(self.sharing(tensor))
        for slot in self._slots.pop(private.storage_key(tensor), ()):
            self.tape.inputs[slot] = strided_copy(self.tape.inputs[slot])
            self._meter.count(self.tape.inputs[slot])
            self.tape.rewrites += 1
        self.journal.before_writing(tensor)

    def keep_copies_for(self, memories: list[Memory]) -> None:
        """Make these computable for good, although writes to their inputs are no longer seen."""
        tape = self.tape
        calls = tape.needed_for([memory.slot for memory in memories]) if memories else []
        needed = {slot for call in calls for slot in call.results}
        private_slots = needed - {slot for slots in self._slots.values() for slot in slots}
        tape.inputs = {slot: tensor for slot, tensor in tape.inputs.items() if slot in needed}
        for slot in tape.inputs.keys() - private_slots:
            tape.inputs[slot] = strided_copy(tape.inputs[slot])
            self._meter.count(tape.inputs[slot])
        for table in (self._slots, self._inputs, self.entered):
            table.clear()

    def follow(self, key: int, weight: Tensor) -> None:
        """Read a weight, whose storage had that key, from where it has been moved to."""
        root, new_key = plain(weight), private.storage_key(weight)

        def moved(old: Tensor) -> Tensor:
            geometry = old.shape, old.stride(), old.storage_offset()
            return root.as_strided(*geometry) if old.dtype == root.dtype else old

        self._slots[new_key], self._inputs[new_key] = (
            self._slots.pop(key, []),
            self._inputs.pop(key, {}),
        )
        for slot in self._slots[new_key]:
            self.tape.replace_input(slot, moved(self.tape.inputs[slot]))
        for memory in self._inputs[new_key].values():
            assert memory.real is not None
            memory.real = moved(memory.real)
        self.tape.rewrites += 1

    def is_made_by_the_step(self, tensor: Tensor) -> bool:
        """Say whether letting go of it could free memory, since the tape does not hold it."""
        key = private.storage_key(tensor) if tensor.layout == torch.strided else None
        return key in self._meter.allocations and key not in self._slots

    def forget_shadows(self, shadows: list[Shadow]) -> None:
        released = set(map(id, shadows))
        self._shadows = [each for each in self._shadows if id(each()) not in released]

    def forget(self) -> None:
        """Let go of all tensors."""
        for table in (self._inputs, self.tape.inputs, self.tape.gradients, self.entered):
            table.clear()
        self.journal.forget()


def is_at_hand(memory: Memory) -> bool:
    """Say whether a real tensor has its shape, which one process's part of a batch has not."""
    real, meta = memory.real, memory.meta
    return real is not None and real.shape == meta.shape


def smallest(memories: list[Memory], most_bytes: float) -> list[Memory]:
    """Return as many of those that must be computed as fit in so many bytes."""
    waiting = sorted((m for m in memories if not is_at_hand(m)), key=lambda m: m.meta.nbytes)
    totals = accumulate(memory.meta.nbytes for memory in waiting)
    return [memory for memory, total in zip(waiting, totals, strict=True) if total <= most_bytes]


def strided_copy(tensor: Tensor) -> Tensor:
    """Return a copy with the same strides, whatever gaps or repeats they leave."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0
    return meta_of(tensor).view_of(torch.as_strided(tensor, (extent,), (1,)).clone())
