"""Finds a schedule and its partition, by adapting a known schedule or else by searching."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import cast

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.partition.stages import cut_into_stages, large_outputs
from memfit.autoscale.schedule.actions import ActionTable, list_actions, set_times
from memfit.autoscale.schedule.chunks import chunks_of, narrow_chunks, set_chunks, widen_chunks
from memfit.autoscale.schedule.known import KnownSchedules, Sketch, labelled
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.search import Search, SearchSpace
from memfit.autoscale.schedule.stored import StoredSketch

_FAST_ENOUGH = 1.25
"""Beyond this relative time, a plan that runs samples one by one is compared with bands."""
_NEAR_THE_BEST = 1.05
"""Below this relative time, searching on could gain too little."""
_WORTH_BANDS = 0.9
"""The smallest plan has bands only if they bring its peak down to this share."""
_NEAR_MISS = 1.15
"""A search that ends within so many times the limit is worth restarting."""
_REACH, _REACH_OF_THE_SMALLEST = 2.5, 1.5
"""A known schedule is adapted to loads up to so many times larger or smaller than its own."""
_TOLERANCE = 1.1
"""An adapted schedule may take so many times the time that a search is expected to reach."""
_REPAIR_ROUND = 6
"""The round of the search at whose price of memory a repair starts."""


def find_schedule(
    partitions: Sequence[Callable[[], Partition | None]],
    options: Options,
    hardware: Hardware,
    device: torch.device,
    limit: float | None,
    known: KnownSchedules,
    kind: Hashable = None,
) -> tuple[Schedule, float]:
    """Return the fastest schedule under the limit, or else the smallest, and its relative time.

    `partitions` are made only when needed. Those with tiles and bands, if any, come last. A `known`
    schedule serves only a graph of the same layers, with the same options and `kind`.
    """
    planners = [_Planner(make, options, hardware.weighted(), device) for make in partitions]
    plain = planners[0].plain
    load = max(1, sum(plain.size)) / (limit if limit and 0 < limit < inf else 1)
    layers = tuple(a.node.name for a in plain.actions if a.node and (a.heavy or a.chunk))
    kind = kind, layers, options, limit is None, limit == inf
    schedule, sketch = None, known.nearest(kind, plain.structure, load)
    if sketch and any(planners[sketch.partition :][:1]):
        schedule = planners[sketch.partition].adapted(sketch, load, limit)
    if schedule is None:
        stored = StoredSketch(plain, options, limit)
        if (sketch := stored.load()) and any(planners[sketch.partition :][:1]):
            schedule = planners[sketch.partition].restored(sketch)
        if not (sketch and schedule):
            schedule = _searched(planners, plain.plain_seconds(), limit)
            stored.save(sketch := _sketched(schedule, planners, load, limit))
        if limit is None or schedule.peak <= limit:
            known.add(kind, sketch)
    if hardware != hardware.weighted():
        set_times(plain, hardware)
        if schedule.table is not plain:
            set_times(schedule.table, hardware)
        schedule.refresh(range(len(schedule.micro)))
    plain_seconds = plain.plain_seconds()  # It is 0 if all was computed as it was recorded.
    return schedule, schedule.total_seconds / plain_seconds if plain_seconds else 1.0


def _sketched(
    schedule: Schedule, planners: list["_Planner"], load: float, limit: float | None
) -> Sketch:
    table = schedule.table
    places = ((i, key, made) for i, p in enumerate(planners) for key, made in p.tables.items())
    position, staging = next((i, key) for i, key, made in places if made is table)
    stages, runs = labelled(schedule)
    return Sketch(
        partition=position,
        staging=staging,
        structure=planners[0].plain.structure,
        stages=stages,
        runs=runs,
        bands=table.partition.banding.bands,
        chunks=chunks_of(table),
        peak=schedule.peak,
        slowdown=planners[position].slowdown(schedule),
        load=load,
        is_tight=limit is not None and schedule.peak > 0.8 * limit,
    )


def _searched(planners: list["_Planner"], plain_seconds: float, limit: float | None) -> Schedule:
    fitting = []
    for planner in filter(None, planners):
        if limit is not None and limit > 0:
            fitting += planner.fitting(limit)
        if fitting:
            search = min(fitting, key=_time_then_peak)
            best = search.schedule
            one_by_one = min(best.micro_batches, default=0) == 1
            if not one_by_one or best.total_seconds < _FAST_ENOUGH * plain_seconds:
                break
    if fitting and limit:
        if best.total_seconds > _NEAR_THE_BEST * plain_seconds:
            search.improve(limit)
        return best

    missed = [search for planner in planners for search in planner.near_misses]
    if missed and limit:  # The smallest plan, relaxed, can be several times as slow.
        search = min(missed, key=lambda found: found.schedule.peak)
        search.improve(limit)
        if search.schedule.peak <= limit:
            widen_chunks(search.schedule, limit)
            return search.schedule

    # This search does not depend on the limit, so its peak is always a limit that works.
    planner, best = planners[0], planners[0].smallest()
    for other in filter(None, planners[1:]) if best.peak > (limit or 0) else ():
        smaller = other.smallest()
        if smaller.peak <= max(_WORTH_BANDS * best.peak, limit or 0):
            planner, best = other, smaller
    limit = max(best.peak, limit or 0)
    widen_chunks(best, limit)
    Search(best, planner.space).relax(limit)
    return best


def _time_then_peak(search: Search) -> tuple[float, float]:
    return round(search.schedule.total_seconds, 9), search.schedule.peak


class _Planner:
    """Schedules one partition. It makes the partition and its tables when they are first needed."""

    def __init__(
        self,
        make: Callable[[], Partition | None],
        options: Options,
        hardware: Hardware,
        device: torch.device,
    ) -> None:
        self._make, self._options, self._hardware, self._device = make, options, hardware, device
        self.near_misses: list[Search] = []
        self.tables: dict[tuple[bool, bool], ActionTable] = {}
        """The tables made so far, by the arguments `fine` and `late` of `cut_into_stages`."""

    def __bool__(self) -> bool:
        """Say whether the graph can be cut in this way."""
        return self._make() is not None

    @cached_property
    def partition(self) -> Partition:
        return cast(Partition, self._make())

    @cached_property
    def space(self) -> SearchSpace:
        sizes = _micro_batches(self.partition, self._options)
        return SearchSpace(sizes, self._options.checkpointing is not False, self._options.offload)

    @cached_property
    def _late(self) -> bool:
        return bool(large_outputs(self.partition))

    @property
    def plain(self) -> ActionTable:
        return self._table(False, self._late)

    def _table(self, fine: bool, late: bool) -> ActionTable:
        if (fine, late) not in self.tables:
            stages = cut_into_stages(self.partition, fine, late)
            table = list_actions(self.partition, stages, self._hardware, self._device)
            self.tables[fine, late] = table
        return self.tables[fine, late]

    def _tables(self, late: bool) -> Iterator[ActionTable]:
        """Yield the tables that are worth searching, the one with longer stages first."""
        coarse = self._table(False, late)
        needs_fine = self._options.checkpointing is True and sum(coarse.loops) - late <= 3
        if not needs_fine:
            yield coarse
        stages = len(cut_into_stages(self.partition, True, late)) + 1
        if needs_fine or stages > 1.5 * len(coarse.loops):  # Else normalisation cuts as finely.
            yield self._table(True, late)

    def _may_gather_early(self, room: float) -> bool:
        """Gathering last can be worse only if the outputs and their pieces nearly fill `room`."""
        pieces = sum(node.output.nbytes for node in large_outputs(self.partition))
        outputs = sum(self.plain.size[value] for value in self.plain.outputs)
        return self._late and outputs + pieces > 0.8 * room

    def slowdown(self, schedule: Schedule) -> float:
        pieces = -(-schedule.table.batch // self.space.micro_batches[-1])
        plain = schedule.table.plain_seconds(pieces)
        return schedule.total_seconds / plain if plain else 1.0  # Nothing may be left to compute.

    def restored(self, sketch: Sketch) -> Schedule | None:
        """Return a stored schedule, unless the model of memory has changed since it was stored."""
        return self._from_sketch(sketch, sketch.chunks, lambda found: found.peak == sketch.peak)

    def adapted(self, sketch: Sketch, load: float, limit: float | None) -> Schedule | None:
        """Return another size's schedule made to fit, unless a search would do much better."""
        growth, reach = load / sketch.load, _REACH_OF_THE_SMALLEST if limit is None else _REACH

        def repair(schedule: Schedule) -> bool:
            if limit is None:
                return schedule.peak <= _NEAR_THE_BEST * sketch.peak * max(1, growth)
            is_limited = sketch.is_tight or schedule.peak > limit
            if schedule.peak > limit or (sketch.is_tight and growth < 1 / _TOLERANCE):
                search = Search(schedule, self.space)
                if not search.fit(limit, _REPAIR_ROUND):
                    return False
                if self.slowdown(schedule) > _TOLERANCE:
                    search.relax(limit)
            widen_chunks(schedule, limit)
            if self._options.checkpointing is True and not schedule.recomputed:
                return False
            # Near the smallest plan, a search's extra time falls about as the cube of the load.
            expected = 1 + (sketch.slowdown - 1) * min(growth, growth**3)
            return not is_limited or self.slowdown(schedule) <= _TOLERANCE * expected

        if not 1 / reach <= growth <= reach:
            return None
        narrowest = map(min, sketch.chunks, chunks_of(self._table(*sketch.staging)))
        return self._from_sketch(sketch, list(narrowest), repair)

    def _from_sketch(
        self, sketch: Sketch, chunks: list[int], accept: Callable[[Schedule], bool]
    ) -> Schedule | None:
        table = self._table(*sketch.staging)
        if len(before := chunks_of(table)) != len(chunks):
            return None
        set_chunks(table, chunks)
        if accept(schedule := sketch.applied_to(table, self.space.micro_batches)):
            return schedule
        set_chunks(table, before)
        return None

    def fitting(self, limit: float) -> list[Search]:
        """Return the searches that fit. Long stages are best if they do, unless halos grow."""
        found, banded = [], self.partition.banding.bands > 1
        for late in (self._late, False):
            for table in self._tables(late):
                if _floor(table, self.space.micro_batches[0]) > limit:
                    continue
                if search := self._fitted(table, limit):
                    widen_chunks(search.schedule, limit)
                    found.append(search)
                    seconds = search.schedule.total_seconds
                    if not banded or seconds < _FAST_ENOUGH * self.plain.plain_seconds():
                        break
            if not (late and self._may_gather_early(found[0].schedule.peak if found else limit)):
                break
        return found

    def smallest(self) -> Schedule:
        *others, last = self._tables(self._late)
        best = self._shrunk(last)
        for table in (*others, *(self._tables(False) if self._may_gather_early(best.peak) else ())):
            if _floor(table, self.space.micro_batches[0]) <= best.peak:
                best = min(self._shrunk(table), best, key=lambda found: found.peak)
        return best

    def _fitted(self, table: ActionTable, limit: float) -> Search | None:
        options, space = self._options, self.space
        search = Search(Schedule(table, space.micro_batches[-1]), space)
        if options.asks_for_savings(table.partition.local_batch) and space.recompute:
            search.drop_values(heavy=False)
        if options.checkpointing is True and not search.schedule.recomputed:
            search.drop_values(heavy=True)
        if search.schedule.peak > limit:
            if not (search.fit(limit) or search.fit_past_a_dead_end(limit)):
                if search.schedule.peak <= _NEAR_MISS * limit:
                    self.near_misses.append(search)
                return None
            search.relax(limit)
        return search

    def _shrunk(self, table: ActionTable) -> Schedule:
        narrow_chunks(table)
        space = replace(self.space, micro_batches=self.space.micro_batches[:1])
        schedule = Schedule(table, space.micro_batches[0])
        Search(schedule, space).shrink()
        return schedule


def _micro_batches(partition: Partition, options: Options) -> tuple[int, ...]:
    """Return the sizes that a stage may have, counted in the smallest pieces."""
    bands = partition.banding.bands
    if bands == 1 and options.micro_batch:
        return (min(options.micro_batch, partition.pieces),)
    if bands > 1 and options.bands:
        return (1,)
    most = bands if options.micro_batch else partition.pieces
    return (*(1 << i for i in range((most - 1).bit_length())), most)


def _floor(table: ActionTable, micro: int) -> float:
    """Return a lower bound on the peak of any schedule.

    None needs less than one operator's operands and results, or than a piece of all that a stage
    reads of earlier work, since it recomputes or loads that before its own work, or than a loop's
    offloaded weights and their gradients.
    """

    def least(value: int) -> float:
        return table.size[value] * (micro / table.batch if table.in_pieces[value] else 1)

    working = (a for a in table.actions if a.node and not a.slices)
    one_operator = max((sum(map(least, a.inputs + a.outputs)) for a in working), default=0)
    read: dict[int, set[int]] = {}
    made: list[int] = [len(table.actions)] * len(table.size)
    first: dict[int, int] = {}
    for index, action in enumerate(table.actions):
        if action.home is None:
            continue
        start = first.setdefault(action.home, index)
        read.setdefault(action.home, set()).update(v for v in action.inputs if made[v] < start)
        for value in () if action.slices else action.outputs:
            made[value] = index
    weights = [0] * len(table.loops)
    for action in table.actions if table.transfers else ():
        if action.home is not None and table.loops[action.home]:
            weights[action.home] += sum(table.size[value] for value in action.reduced)
    for stage, index in {(a.home, i) for a in table.actions for i in a.transfers}:
        if stage is not None and table.loops[stage]:
            weights[stage] += table.transfers[index].held
    return max(one_operator, *(sum(map(least, values)) for values in read.values()), *weights)
