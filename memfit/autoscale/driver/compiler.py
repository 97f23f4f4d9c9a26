"""Compiles a captured graph into a program, through passes, a partition and a schedule."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import Graph
from memfit.autoscale.ir.printer import Printer
from memfit.autoscale.partition.axes import partition_graph
from memfit.autoscale.partition.partition import Banding, Partition
from memfit.autoscale.partition.regions import Regions
from memfit.autoscale.partition.rows import banding_for
from memfit.autoscale.partition.tiles import tile_regions
from memfit.autoscale.passes.casts import skip_wide_detours
from memfit.autoscale.passes.fusion import fuse_activations
from memfit.autoscale.passes.joining import join_calls
from memfit.autoscale.passes.layout import prefer_channels_last
from memfit.autoscale.passes.lowering import lower_for_bands, sliding_bounds
from memfit.autoscale.passes.resizing import resize_by_blends
from memfit.autoscale.passes.streaming import stream_weights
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


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes so many objects that collections would take as long as the work itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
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
    """Compile `graph`, which is left unchanged, to run within `limit` bytes of tensors.

    Without a limit the program is the smallest. `batches` are the samples of the whole batch, and
    the most that one process has.
    """

    detours = 0.0
    """The plain step takes so many seconds more than the graph that is planned, kept whole."""

    @cache
    def partition(banding: Banding | None, in_tiles: bool = False) -> Partition | None:
        if in_tiles and not ((plain := partition(None)) and Regions(plain).find()):
            return None
        nonlocal detours
        tuned = graph.copy()
        fuse_activations(tuned)
        join_calls(tuned)
        if banding:
            lower_for_bands(tuned)
        else:  # Bands resize with kernels of their own, which are less exact in 16 bits.
            detours = skip_wide_detours(tuned, hardware) * batches[1] / batches[0]
        if training:
            prefer_channels_last(tuned, hardware)
            resize_by_blends(tuned)
        stream_weights(tuned)
        made = partition_graph(tuned, *batches, banding, training)
        if in_tiles:
            tile_regions(made)
        return made

    samples = min(options.micro_batch or 1, batches[1])
    banding = banding_for(graph, batches[0], options.bands, samples)
    in_bands = [partial(partition, banding)] if banding else []
    in_samples = [partial(partition, None), partial(partition, None, in_tiles=True)]
    find = partial(
        find_schedule, in_bands if options.bands and banding else in_samples + in_bands, options
    )
    # The smallest plan uses the smallest pieces, and so suits only a step that has as many.
    kind = (batches, banding and banding.bands) if limit is None else None
    schedule, relative_time = find(hardware, device, limit, known, kind)
    if (slower := hardware.storing(schedule.stored_bytes)) != hardware:
        schedule, relative_time = find(slower, device, limit, known, (kind, "pageable"))
    for node in graph.nodes if schedule.table.partition.banding.bands > 1 else ():
        for bound in sliding_bounds(node).values():
            assert bound.on_fixing is not None
            bound.on_fixing()
    if detours and relative_time:
        relative_time /= 1 + detours * relative_time / schedule.total_seconds
    return Compiled(Program(schedule), schedule, relative_time)
