"""Finds a schedule for a traced step."""

from dataclasses import replace

import torch

from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.partition.axes import SplitGraph
from memfit.autoscale.schedule.actions import Stages, cut_into_stages
from memfit.autoscale.schedule.chunks import narrow_chunks, widen_chunks
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.search import Freedom, Search


class StagedPlanner:
    def __init__(
        self,
        trace: Trace,
        split: SplitGraph,
        options: Options,
        hardware: Hardware,
        device: torch.device,
    ) -> None:
        batch = split.local_batch
        self._thrifty = options.asks_for_savings(batch) and options.checkpointing is not False
        self._insistent = options.checkpointing is True
        sizes = (*(1 << i for i in range((batch - 1).bit_length())), batch)
        if options.micro_batch:
            sizes = (min(options.micro_batch, batch),)
        self._freedom = Freedom(sizes, options.checkpointing is not False, options.offload)
        coarse, fine = (
            cut_into_stages(split, trace.model_inputs, hardware, device, fine)
            for fine in (False, True)
        )
        # With BatchNorm throughout, the pools already cut about as finely as is of any use.
        self._cuts = [coarse, fine] if len(fine.split) > 1.5 * len(coarse.split) else [coarse]
        if options.checkpointing is True and sum(coarse.split) <= 3:
            self._cuts = [fine]
        self.plain_seconds = Schedule(coarse, batch).total_seconds

    def fastest(self, limit: float | None) -> Schedule:
        """Under the limit, or else the smallest that can be found."""
        for stages in self._cuts if limit is not None and limit > 0 else ():
            assert limit is not None
            if schedule := self._fitting(stages, limit):
                widen_chunks(schedule, limit)
                return schedule
        # This search does not depend on the limit, so its peak is always a limit that works.
        schedule = min(map(self._smallest, self._cuts), key=lambda schedule: schedule.peak)
        limit = max(schedule.peak, limit or 0)
        widen_chunks(schedule, limit)
        Search(schedule, self._freedom).relax(limit)
        return schedule

    def _fitting(self, stages: Stages, limit: float) -> Schedule | None:
        search = Search(Schedule(stages, self._freedom.micro_batches[-1]), self._freedom)
        if self._thrifty:
            search.drop_values(heavy=False)
        if self._insistent and not search.schedule.recomputed:
            search.drop_values(heavy=True)
        if search.schedule.peak > limit:
            if not search.fit(limit):
                return None
            search.relax(limit)
        return search.schedule

    def _smallest(self, stages: Stages) -> Schedule:
        narrow_chunks(stages)
        sizes = self._freedom.micro_batches[:1]
        schedule = Schedule(stages, sizes[0])
        Search(schedule, replace(self._freedom, micro_batches=sizes)).shrink()
        return schedule
