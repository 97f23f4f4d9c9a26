"""Finds a schedule for a partition."""

from dataclasses import replace

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.partition.axes import Partition
from memfit.autoscale.partition.stages import cut_into_stages
from memfit.autoscale.schedule.actions import ActionTable, list_actions
from memfit.autoscale.schedule.chunks import narrow_chunks, widen_chunks
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.search import Search, SearchSpace


def find_schedule(
    partition: Partition,
    options: Options,
    hardware: Hardware,
    device: torch.device,
    limit: float | None,
) -> tuple[Schedule, float]:
    """The fastest under the limit, or else the smallest. And its time against the plain step's."""
    batch = partition.local_batch
    sizes = (*(1 << i for i in range((batch - 1).bit_length())), batch)
    if options.micro_batch:
        sizes = (min(options.micro_batch, batch),)
    space = SearchSpace(sizes, options.checkpointing is not False, options.offload)

    coarse, fine = cut_into_stages(partition), cut_into_stages(partition, fine=True)
    tables = [list_actions(partition, coarse, hardware, device)]
    plain_seconds = Schedule(tables[0], batch).total_seconds
    if options.checkpointing is True and sum(stage.loops for stage in coarse) <= 3:
        tables = [list_actions(partition, fine, hardware, device)]
    elif len(fine) + 1 > 1.5 * (len(coarse) + 1):  # Else BatchNorm cuts about as finely already.
        tables.append(list_actions(partition, fine, hardware, device))

    if limit is not None and limit > 0:
        for table in tables:
            if schedule := _fitting(table, space, options, limit):
                widen_chunks(schedule, limit)
                return schedule, schedule.total_seconds / plain_seconds
    # This search does not depend on the limit, so its peak is always a limit that works.
    schedule = min((_smallest(table, space) for table in tables), key=lambda found: found.peak)
    limit = max(schedule.peak, limit or 0)
    widen_chunks(schedule, limit)
    Search(schedule, space).relax(limit)
    return schedule, schedule.total_seconds / plain_seconds


def _fitting(
    table: ActionTable, space: SearchSpace, options: Options, limit: float
) -> Schedule | None:
    search = Search(Schedule(table, space.micro_batches[-1]), space)
    if options.asks_for_savings(table.batch) and space.recompute:
        search.drop_values(heavy=False)
    if options.checkpointing is True and not search.schedule.recomputed:
        search.drop_values(heavy=True)
    if search.schedule.peak > limit:
        if not search.fit(limit):
            return None
        search.relax(limit)
    return search.schedule


def _smallest(table: ActionTable, space: SearchSpace) -> Schedule:
    narrow_chunks(table)
    schedule = Schedule(table, space.micro_batches[0])
    Search(schedule, replace(space, micro_batches=space.micro_batches[:1])).shrink()
    return schedule
