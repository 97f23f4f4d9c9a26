"""The calls of one step, in the order in which the user's code made them."""

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from memfit.autoscale.capture.shadow import Meta
from memfit.autoscale.capture.signature import Signature
from memfit.autoscale.device.host_tensor import is_offloaded

Role = Literal["model", "data", "other"]
"""An input is the model's batch, any further data such as a loss's targets, or neither."""


class Input(NamedTuple):
    meta: Meta
    role: Role
    is_offloaded: bool


@dataclass
class GraphBreak:
    """Here the user's code needs values. The last graph break is the step's end."""

    cause: str | None
    """Set if the user should hear of it."""
    place: str
    handed_bytes: int
    held_bytes: int
    """The real tensors that the step has made and still holds take so many bytes."""
    peak_bytes: int
    """Real tensors have taken at most so many bytes since the previous break."""
    stops: bool = False
    """The code after it runs eagerly."""


class Call(NamedTuple):
    position: int
    what: Signature | Input | GraphBreak
    operands: tuple[int, ...]
    results: range


@dataclass
class Tape:
    """Each tensor on it has a slot, and they are numbered in the order of their making."""

    entries: list[Signature | Input | GraphBreak] = field(default_factory=list)
    structure: list[tuple[Any, tuple[int, ...]]] = field(default_factory=list)
    """This has each entry's form and operands. Tapes of one structure share a plan."""
    metas: list[Meta] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)
    """For each slot, this has the slot of the tensor that owns its memory."""
    inputs: dict[int, Tensor] = field(default_factory=dict)
    breaks: list[GraphBreak] = field(default_factory=list)
    """These are the ones from `start` on."""
    start: int = 0
    """All that came before this position belongs to backward passes that are over."""
    calls_made: int = 0
    backward_starts: int = sys.maxsize
    rewrites: int = 0
    """This counts the times that an input has been replaced by a copy."""
    ended: bool = False
    eager_sizes: list[tuple[int, ...]] = field(default_factory=list)
    """These are the shapes that the calls after a fallback have read."""
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """For each gradient that its end waits for, this has its place in `wanted`, and its leaf."""
    _firsts: list[int] = field(default_factory=list)

    def add(
        self, what: Signature | Input | GraphBreak, form: Any, operands: tuple[int, ...]
    ) -> None:
        """Add an entry, whose results are the slots that are made next."""
        self.entries.append(what)
        self.structure.append((form, operands))
        self._firsts.append(len(self.metas))

    def new_slot(self, meta: Meta, root: int | None = None) -> int:
        slot = len(self.metas)
        self.metas.append(meta)
        self.roots.append(slot if root is None else root)
        return slot

    def add_input(self, tensor: Tensor, meta: Meta, role: Role) -> int:
        what = Input(meta, role, is_offloaded(tensor))
        self.add(what, what, ())
        self.inputs[len(self.metas)] = tensor
        return self.new_slot(meta)

    def replace_input(self, slot: int, tensor: Tensor) -> None:
        """The same values have moved to or from the host."""
        position = bisect_right(self._firsts, slot) - 1
        what = self.entries[position]
        assert isinstance(what, Input)
        what = what._replace(is_offloaded=is_offloaded(tensor))
        self.inputs[slot], self.entries[position], self.structure[position] = (
            tensor,
            what,
            (what, ()),
        )

    def add_break(self, pause: GraphBreak, slots: Sequence[int]) -> None:
        self.add(pause, GraphBreak, tuple(slots))
        self.breaks.append(pause)
        self.gradients = {}

    def reopen(self) -> None:
        """Take its end off, if it has one."""
        if self.ended:
            for entries in (self.entries, self.structure, self._firsts, self.breaks):
                entries.pop()
        self.ended = False

    def go_on(self) -> None:
        """Go on after its end has been computed, since the step may have another backward pass."""
        self.start, self.breaks, self.ended = len(self.entries), [], False

    @property
    def wanted(self) -> tuple[int, ...]:
        """Return the slots that the latest graph break waits for."""
        return self.structure[-1][1]

    def operators(self, end: int | None = None) -> tuple[Any, ...]:
        return tuple(entry.op for entry in self.entries[:end] if isinstance(entry, Signature))

    def calls(self) -> Iterator[Call]:
        ends = [*self._firsts[1:], len(self.metas)]
        for position, what in enumerate(self.entries):
            results = range(self._firsts[position], ends[position])
            yield Call(position, what, self.structure[position][1], results)

    def needed_for(self, slots: Sequence[int]) -> list[Call]:
        """Return the inputs and operators that those slots' present values depend on."""
        roots, calls = self.roots, []
        memories = {roots[slot] for slot in slots}
        for call in reversed(list(self.calls())):
            written = call.what.writes if isinstance(call.what, Signature) else ()
            changed = (*call.results, *(call.operands[index] for index in written))
            if any(roots[slot] in memories for slot in changed):
                calls.append(call)
                memories.update(roots[slot] for slot in call.operands)
        return calls[::-1]
