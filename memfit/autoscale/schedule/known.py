"""Keeps the schedules that were searched for, so that a new size of the same graph needs no search.

Actions are named by their place in the network, so a schedule also carries over where a size adds
a padding, or leaves a coarse map too small for bands.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf, log

from memfit.autoscale.schedule.actions import ActionTable, Kind
from memfit.autoscale.schedule.schedule import Schedule

_MOST_KINDS, _MOST_OF_A_KIND = 32, 16


@dataclass(frozen=True)
class Sketch:
    """A schedule as plain data, without the table that it was found for."""

    partition: int
    """Its partition's position among those that the search was offered."""
    staging: Sequence[bool]
    structure: str
    """That of the first partition's table, which has no bands unless they are forced."""
    stages: Sequence[tuple[str, int]]
    """For each stage that loops, the label of an action whose home it is, and its micro-batch."""
    runs: Sequence[tuple[str, int]]
    """The label of each action that runs away from its home, and that stage's place in `stages`."""
    bands: int
    chunks: list[int]
    peak: float
    slowdown: float
    """Its time against that of the largest micro-batch allowed, with every value kept."""
    load: float
    """The bytes of all the graph's values, divided by the limit if there is one."""
    is_tight: bool
    """Whether the limit shaped it."""

    def applied_to(self, table: ActionTable, sizes: Sequence[int]) -> Schedule:
        """Return a valid schedule for `table`, without those runs that have no place in it.

        Each stage takes the largest of the micro-batch `sizes` that is no larger than it had.
        """
        actions, index = table.actions, {label: i for i, label in enumerate(table.labels)}
        scale, micro = table.partition.banding.bands / self.bands, [sizes[0]] * len(table.loops)
        stages, latest = {}, -1
        for old, (label, size) in enumerate(self.stages):
            home = actions[index[label]].home if label in index else None
            if home is not None and home > latest and table.loops[home]:
                allowed = max(s for s in sizes if s <= max(size * scale, sizes[0]))
                micro[latest + 1 :] = [allowed] * (len(micro) - latest - 1)
                stages[old] = latest = home
        runs = [(i, action.home) for i, action in enumerate(actions) if action.home is not None]
        exists = {value: home for i, home in runs for value in actions[i].outputs}
        for label, old in self.runs:
            if label not in index or old not in stages:
                continue
            action, stage = actions[index[label]], stages[old]
            first = exists.get(action.inputs[0], inf) if action.home is None else action.home
            is_split = action.outputs and all(table.in_pieces[value] for value in action.outputs)
            if is_split and first < stage + (action.kind is Kind.STORE):
                runs.append((index[label], stage))
                exists.setdefault(action.outputs[0], stage)
        return Schedule(table, micro, runs)


def labelled(schedule: Schedule) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
    """Return the `stages` and the `runs` of a schedule's sketch."""
    table = schedule.table
    looping = [(a.home, i) for i, a in enumerate(table.actions) if a.home is not None]
    anchors = dict(sorted(run for run in looping if table.loops[run[0]]))
    places = {stage: place for place, stage in enumerate(anchors)}
    away = [(i, stage) for i, stage in schedule.runs() if table.actions[i].home != stage]
    return (
        [(table.labels[i], schedule.micro[stage]) for stage, i in anchors.items()],
        [(table.labels[i], places[stage]) for i, stage in away if stage in places],
    )


class KnownSchedules:
    """A `PlanCache` keeps one for as long as it lives, and hands it to each compilation.

    Its answers depend only on the order of the calls, so all processes get the same ones.
    """

    def __init__(self) -> None:
        self._sketches: dict[Hashable, list[Sketch]] = {}

    def nearest(self, kind: Hashable, structure: str, load: float) -> Sketch | None:
        """Only a limit shows whether a schedule for another structure saves enough."""
        sketches = [
            s for s in self._sketches.get(kind, []) if s.is_tight or s.structure == structure
        ]
        return min(sketches, key=lambda sketch: abs(log(sketch.load / load)), default=None)

    def add(self, kind: Hashable, sketch: Sketch) -> None:
        self._sketches[kind] = [sketch, *self._sketches.pop(kind, [])][:_MOST_OF_A_KIND]
        if len(self._sketches) > _MOST_KINDS:
            del self._sketches[next(iter(self._sketches))]
