"""From a captured graph to a program: passes, partition, schedule."""

from dataclasses import dataclass

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import Graph
from memfit.autoscale.ir.printer import Printer
from memfit.autoscale.partition.axes import partition_graph
from memfit.autoscale.partition.partition import Banding, Partition
from memfit.autoscale.partition.rows import banding_for
from memfit.autoscale.passes.fusion import fuse_activations
from memfit.autoscale.passes.joining import join_calls
from memfit.autoscale.passes.layout import prefer_channels_last
from memfit.autoscale.passes.lowering import lower_for_bands
from memfit.autoscale.runtime.program import Program
from memfit.autoscale.schedule.known import KnownSchedules
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.printer import format_schedule
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.scheduler import find_schedule


@dataclass(frozen=True)
class Compiled:
    program: Program
    schedule: Schedule
    relative_time: float

    def explanation(self) -> list[str]:
        printer = Printer(self.program.partition.graph, self.program.partition.axes)
        return ["Graph:", *printer.graph(), "Schedule:", *format_schedule(self.schedule, printer)]


def compile_graph(
    graph: Graph,
    device: torch.device,
    hardware: Hardware,
    options: Options,
    limit: float | None,
    batches: tuple[int, int],
    training: bool,
    known: KnownSchedules,
) -> Compiled:
    """`limit` is in bytes of tensors. `batches` are the whole one, and the most of one process."""
    fused = join_calls(fuse_activations(graph))

    def partition(banding: Banding | None) -> Partition:
        graph = lower_for_bands(fused) if banding else fused
        if training and hardware.channels_last_below:
            graph = prefer_channels_last(graph, hardware)
        return partition_graph(graph, *batches, banding)

    samples = min(options.micro_batch or 1, batches[1])
    banding = banding_for(fused, batches[0], options.bands, samples)
    ways = [banding] if options.bands or not banding else [None, banding]
    schedule, relative_time = find_schedule(map(partition, ways), options, hardware, device, limit)
    if (slower := hardware.storing(schedule.stored_bytes)) != hardware:
        schedule, relative_time = find_schedule(
            map(partition, ways), options, slower, device, limit
        )
    return Compiled(Program(schedule), schedule, relative_time)
