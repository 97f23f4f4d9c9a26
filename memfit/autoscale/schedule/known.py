"""Keeps the schedules that were searched for, so that a new size of the same graph needs no search.

A schedule is valid for any table with the same `structure`. Sizes decide only its peak and time.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import log

from memfit.autoscale.schedule.actions import ActionTable
from memfit.autoscale.schedule.schedule import Schedule

_MOST_KINDS, _MOST_OF_A_KIND = 32, 16


@dataclass(frozen=True)
class Sketch:
    """A schedule as plain data, without the table that it was found for."""

    partition: int
    """Its partition's position among those that the search was offered."""
    staging: Sequence[bool]
    structure: str
    runs: Sequence[Sequence[int]]
    micro: list[int]
    bands: int
    chunks: list[int]
    peak: float
    relative_time: float
    load: float
    """The bytes of all the graph's values, divided by the limit if there is one."""
    is_tight: bool
    """Whether the limit shaped it."""

    def applied_to(self, table: ActionTable, sizes: Sequence[int]) -> Schedule:
        """Each stage takes the largest of the micro-batch `sizes` that is no larger than it had."""
        scale = table.partition.banding.bands / self.bands
        micro = [max(s for s in sizes if s <= max(1, old * scale, sizes[0])) for old in self.micro]
        return Schedule(table, micro, self.runs)


class KnownSchedules:
    """A `PlanCache` keeps one for as long as it lives, and hands it to each compilation.

    Its answers depend only on the order of the calls, so all processes get the same ones.
    """

    def __init__(self) -> None:
        self._sketches: dict[Hashable, list[Sketch]] = {}

    def nearest(self, kind: Hashable, load: float) -> Sketch | None:
        sketches = self._sketches.get(kind, [])
        return min(sketches, key=lambda sketch: abs(log(sketch.load / load)), default=None)

    def add(self, kind: Hashable, sketch: Sketch) -> None:
        self._sketches[kind] = [sketch, *self._sketches.pop(kind, [])][:_MOST_OF_A_KIND]
        if len(self._sketches) > _MOST_KINDS:
            del self._sketches[next(iter(self._sketches))]
