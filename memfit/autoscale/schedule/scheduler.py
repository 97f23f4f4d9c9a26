"""Finds a schedule, and the partition that it is for."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import tee

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.partition.stages import cut_into_stages
from memfit.autoscale.schedule.actions import ActionTable, list_actions, set_times
from memfit.autoscale.schedule.chunks import narrow_chunks, widen_chunks
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.search import Search, SearchSpace
from memfit.autoscale.schedule.stored import StoredSchedule

_FAST_ENOUGH = 1.25
"""Against the plain step. Beyond it, a plan that runs samples one by one is compared with bands."""
_NEAR_THE_BEST = 1.05
"""Against the plain step. Searching on could gain no more than that."""
_WORTH_BANDS = 0.9
"""The smallest plan has bands only if they bring its peak down to this share."""
_NEAR_MISS = 1.15
"""A search that ends within so many times the limit is worth restarting."""


def find_schedule(
    partitions: Iterable[Partition],
    options: Options,
    hardware: Hardware,
    device: torch.device,
    limit: float | None,
) -> tuple[Schedule, float]:
    """The fastest under the limit, or else the smallest. And its time against the plain step's.

    `partitions` are made only when asked for, and the one with bands comes last.
    """
    made = (_Planner(partition, options, hardware.weighted(), device) for partition in partitions)
    leading, to_load, to_search = tee(made, 3)
    first = next(leading)
    stored = StoredSchedule(first.tables[0], options, limit)
    schedule = stored.load(table for planner in to_load for table in planner.tables)
    if schedule is None:
        schedule = _searched(to_search, first.plain_seconds, limit)
        stored.save(schedule)
    for table in (schedule.table, first.plain):
        set_times(table, hardware)
    schedule.refresh(range(len(schedule.micro)))
    return schedule, schedule.total_seconds / _plain_seconds(first.plain)


def _plain_seconds(table: ActionTable) -> float:
    return Schedule(table, table.batch).total_seconds


def _searched(
    available: Iterable["_Planner"], plain_seconds: float, limit: float | None
) -> Schedule:
    planners, fitting = [], []
    for planner in available:
        planners.append(planner)
        if limit is not None and limit > 0:
            fitting += planner.fitting(limit)
        if fitting:
            search = min(fitting, key=lambda found: found.schedule.total_seconds)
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
    for other in planners[1:] if best.peak > (limit or 0) else ():
        smaller = other.smallest()
        if smaller.peak <= max(_WORTH_BANDS * best.peak, limit or 0):
            planner, best = other, smaller
    limit = max(best.peak, limit or 0)
    widen_chunks(best, limit)
    Search(best, planner.space).relax(limit)
    return best


class _Planner:
    def __init__(
        self, partition: Partition, options: Options, hardware: Hardware, device: torch.device
    ) -> None:
        self._options, self._banded = options, partition.banding.bands > 1
        self.near_misses: list[Search] = []
        sizes = _micro_batches(partition, options)
        self.space = SearchSpace(sizes, options.checkpointing is not False, options.offload)
        coarse, fine = cut_into_stages(partition), cut_into_stages(partition, fine=True)
        self.plain = list_actions(partition, coarse, hardware, device)
        self.tables, self.plain_seconds = [self.plain], _plain_seconds(self.plain)
        if options.checkpointing is True and sum(stage.loops for stage in coarse) <= 3:
            self.tables = [list_actions(partition, fine, hardware, device)]
        elif len(fine) + 1 > 1.5 * (len(coarse) + 1):  # Else normalisation cuts about as finely.
            self.tables.append(list_actions(partition, fine, hardware, device))

    def fitting(self, limit: float) -> list[Search]:
        """Long stages are best if they fit, unless their halos grow."""
        found = []
        for table in self.tables:
            if _floor(table, self.space.micro_batches[0]) > limit:
                continue
            if search := self._fitted(table, limit):
                widen_chunks(schedule := search.schedule, limit)
                found.append(search)
                if not self._banded or schedule.total_seconds < _FAST_ENOUGH * self.plain_seconds:
                    break
        return found

    def smallest(self) -> Schedule:
        *longer, best = *self.tables[:-1], self._shrunk(self.tables[-1])
        for table in longer:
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
            if not search.fit(limit):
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
    """The sizes that a stage may have, counted in the smallest pieces."""
    bands = partition.banding.bands
    if bands == 1 and options.micro_batch:
        return (min(options.micro_batch, partition.pieces),)
    if bands > 1 and options.bands:
        return (1,)
    most = bands if options.micro_batch else partition.pieces
    return (*(1 << i for i in range((most - 1).bit_length())), most)


def _floor(table: ActionTable, micro: int) -> float:
    """No schedule needs less than one operator's operands and results.

    Nor less than a piece of all that a stage reads of earlier work, since what it recomputes or
    loads of that comes before its own work.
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
    return max(one_operator, *(sum(map(least, values)) for values in read.values()), 0)
