"""The tapes that have a program, and where a step stops being the same from batch to batch."""

import math
from dataclasses import dataclass
from typing import Any

from memfit.autoscale.capture.recorder import Fallback
from memfit.autoscale.capture.shadow import Meta
from memfit.autoscale.capture.signature import Form, Signature, Signatures
from memfit.autoscale.capture.tape import Input, Tape
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.driver.choice import Choice

_MOST_ENTRIES = 40_000
"""This limits the tapes beyond the first few. A small network can so have hundreds."""
_FEWEST_TAPES = 64
_CHANGES_IN_A_ROW = 2
_REPEATS_IN_A_ROW = 8
"""After so many steps of one size, a fallback that was for changing sizes ends."""
_VARYING = "its sizes change from step to step"


@dataclass
class _Known:
    structure: list[tuple[Any, tuple[int, ...]]]
    start: int
    choice: Choice

    def matches(self, tape: Tape) -> bool:
        return self.start == tape.start and self.structure == tape.structure


class KnownTapes:
    def __init__(self) -> None:
        self.fallback: Fallback | None = None
        self.held_count = 0
        """The user's code held so many pieces of memory after the latest backward pass."""
        self._known: list[_Known] = []
        """The latest is first."""
        self._changes = self._repeats = 0
        self._eager_sizes: list[tuple[int, ...]] = []
        self._signatures: Signatures | None = None

    @property
    def runs_eagerly(self) -> bool:
        return self.fallback is not None and not self.fallback.operators

    def signatures(self, hardware: Hardware) -> Signatures:
        self._signatures = self._signatures or Signatures(hardware)
        return self._signatures

    def choices_after(self, tape: Tape) -> list[Choice]:
        """Return the plans of the steps that began as this unfinished one has."""
        length, begun = len(tape.structure), tape.structure
        longer = (k for k in self._known if len(k.structure) > length and k.start == tape.start)
        return [known.choice for known in longer if known.structure[:length] == begun]

    def choice_for(self, tape: Tape) -> Choice | None:
        return next((known.choice for known in self._known if known.matches(tape)), None)

    def note(self, tape: Tape, choice: Choice, limit: float | None) -> None:
        others = [known for known in self._known if not known.matches(tape)]
        is_new = len(others) == len(self._known)
        self._changes = self._changes + 1 if is_new and others else 0
        if self._changes:
            self._learn(tape, others[0].structure, limit or math.inf)
        if tape.eager_sizes and self.fallback and self.fallback.cause == _VARYING:
            self._repeats = self._repeats + 1 if tape.eager_sizes == self._eager_sizes else 0
            self._eager_sizes = tape.eager_sizes
            self.fallback = None if self._repeats >= _REPEATS_IN_A_ROW else self.fallback
        self._known = [_Known(list(tape.structure), tape.start, choice), *others]
        entries = sum(len(known.structure) for known in self._known)
        while len(self._known) > _FEWEST_TAPES and entries > _MOST_ENTRIES:
            entries -= len(self._known.pop().structure)

    def _learn(self, tape: Tape, last: list[tuple[Any, tuple[int, ...]]], limit: float) -> None:
        """Sizes that change late in the forward pass, as box counts do, are not worth new plans."""
        pairs = enumerate(zip(tape.structure, last, strict=False))
        position = next((index for index, (new, old) in pairs if new != old), None)
        if position is None or not tape.start <= position < tape.backward_starts:
            return
        new, old = tape.structure[position][0], last[position][0]
        are_inputs = isinstance(new, Input) and isinstance(old, Input)
        from_data = are_inputs and new.meta.shape != old.meta.shape
        resized = isinstance(new, Form) and isinstance(old, Form) and new.op is old.op
        if not (from_data or (resized and self._changes >= _CHANGES_IN_A_ROW)):
            return
        before, after = (
            [entry for entry in part if isinstance(entry, Signature)]
            for part in (tape.entries[:position], tape.entries[position : tape.backward_starts])
        )
        # The eager part holds what it reads and makes, and as much again for its gradients.
        read = {meta for call in after for meta in call.operands}
        needed = 2 * (_bytes_made(after) + sum(meta.nbytes for meta in read))
        if _bytes_made(before) > _bytes_made(after) and needed < limit:
            self.fallback, self._repeats = Fallback(tape.operators(position), _VARYING), 0


def _bytes_made(calls: list[Signature]) -> int:
    results = (result for call in calls if call.views is None for result in call.results)
    return sum(result.nbytes for result in results if isinstance(result, Meta))
