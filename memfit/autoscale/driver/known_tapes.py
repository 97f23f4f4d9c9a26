"""The tapes that have a program, and where a step stops being the same from batch to batch."""

from dataclasses import dataclass
from typing import Any

from memfit.autoscale.capture.recorder import Horizon
from memfit.autoscale.capture.shadow import Meta
from memfit.autoscale.capture.signature import Form, Signature, Signatures
from memfit.autoscale.capture.tape import Input, Tape
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.driver.choice import Choice

_MOST_ENTRIES = 40_000
"""On all the tapes that are kept. A small network can so have hundreds."""
_CHANGES_IN_A_ROW = 2


@dataclass
class _Known:
    structure: list[tuple[Any, tuple[int, ...]]]
    choice: Choice


class KnownTapes:
    def __init__(self) -> None:
        self.horizon: Horizon | None = None
        self.held_count = 0
        """How many pieces of memory the user's code last held after a wrapped forward pass."""
        self._known: list[_Known] = []
        """The latest is first."""
        self._changes = 0
        self._signatures: Signatures | None = None

    def signatures(self, hardware: Hardware) -> Signatures:
        self._signatures = self._signatures or Signatures(hardware)
        return self._signatures

    def choices_after(self, tape: Tape) -> list[Choice]:
        """Those of the steps that began as this unfinished one has."""
        length, begun = len(tape.structure), tape.structure
        longer = (known for known in self._known if len(known.structure) > length)
        return [known.choice for known in longer if known.structure[:length] == begun]

    def choice_for(self, tape: Tape) -> Choice | None:
        return next((k.choice for k in self._known if k.structure == tape.structure), None)

    def note(self, tape: Tape, choice: Choice) -> None:
        others = [known for known in self._known if known.structure != tape.structure]
        is_new = len(others) == len(self._known)
        self._changes = self._changes + 1 if is_new and others else 0
        if self._changes:
            self._learn(tape, others[0].structure)
        self._known = [_Known(list(tape.structure), choice), *others]
        while len(self._known) > 2 and sum(len(k.structure) for k in self._known) > _MOST_ENTRIES:
            self._known.pop()

    def _learn(self, tape: Tape, last: list[tuple[Any, tuple[int, ...]]]) -> None:
        """Sizes that change late in the forward pass, as box counts do, are not worth new plans."""
        pairs = enumerate(zip(tape.structure, last, strict=False))
        position = next((index for index, (new, old) in pairs if new != old), None)
        if position is None or position >= tape.backward_starts:
            return
        new, old = tape.structure[position][0], last[position][0]
        from_data = isinstance(new, Input) and isinstance(old, Input)
        resized = isinstance(new, Form) and isinstance(old, Form) and new.op is old.op
        if not (from_data or (resized and self._changes >= _CHANGES_IN_A_ROW)):
            return
        before, after = (
            [entry for entry in part if isinstance(entry, Signature)]
            for part in (tape.entries[:position], tape.entries[position : tape.backward_starts])
        )
        if _bytes_made(before) > _bytes_made(after):
            self.horizon = Horizon(len(before), "its sizes change from step to step")


def _bytes_made(calls: list[Signature]) -> int:
    results = (result for call in calls if call.views is None for result in call.results)
    return sum(result.nbytes for result in results if isinstance(result, Meta))
