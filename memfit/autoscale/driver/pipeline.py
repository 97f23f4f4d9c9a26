"""Chooses the route of a step: plain if it fits, else staged, else eager with savings."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from memfit.autoscale.capture.gathered_loss import GatheredLoss
from memfit.autoscale.capture.trace import Trace, UntraceableLossError, trace_step
from memfit.autoscale.driver.agreement import require_same_step
from memfit.autoscale.driver.choice import Choice, Request
from memfit.autoscale.driver.eager_planner import EagerPlanner
from memfit.autoscale.driver.self_check import staging_fault
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.partition.axes import split_graph
from memfit.autoscale.partition.tiles import NotLocalError, Tiling, prove_tiling
from memfit.autoscale.passes.fusion import fuse_activations
from memfit.autoscale.passes.layout import prefer_channels_last
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.runtime.tiled import TiledRoute
from memfit.autoscale.schedule.actions import Kind, cut_into_stages
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.scheduler import StagedPlanner


@dataclass
class Fallbacks:
    """What has turned out not to be traceable, and why."""

    model: str | None = None
    loss: str | None = None
    unused_outputs: frozenset[int] = frozenset()
    """Those of the model's outputs that an untraced loss was last seen to ignore."""


def choose(request: Request, fallbacks: Fallbacks) -> Choice:
    """The fastest route that fits. If none does, the smallest."""
    try:
        choices = _traced_choices(request, _trace(request, fallbacks))
    except UntraceableError as error:
        choices = EagerPlanner(request, str(error)).choices()
    too_large = []
    for choice in choices:
        if request.room.fits(choice.plan.peak_bytes):
            return choice
        too_large.append(choice)
    return min(too_large, key=lambda choice: choice.plan.peak_bytes)


def _trace(request: Request, fallbacks: Fallbacks) -> Trace:
    step, hardware = request.step, request.room.hardware
    # The tests cover the CPU. Another device may use other operators and kernels.
    reason = fallbacks.model or (step.device.type != "cpu" and staging_fault(step.device))
    if reason:
        raise UntraceableError(reason)
    with step.for_tracing() as traced:
        if fallbacks.loss is None:
            try:
                return trace_step(traced, request.inputs, request.targets, hardware)
            except UntraceableLossError as error:
                fallbacks.loss = str(error)
        unused = fallbacks.unused_outputs
        gathered = GatheredLoss(step, fallbacks.loss, hardware, request.batch, unused)
        return trace_step(traced, request.inputs, request.targets, hardware, gathered)


def _traced_choices(request: Request, trace: Trace) -> Iterator[Choice]:
    fraction = request.local_batch / request.batch
    plain = request.room.peak(trace.meter.peak * fraction, len(trace.meter.convolutions))
    if request.step.share:
        require_same_step(request.step.share, trace)
    elif not request.options.asks_for_savings(request.batch):
        yield request.choice(EagerRoute(request.step), plain, plain)
    if request.step.loss_fn is not None:
        yield _staged(request, trace, plain)
        return
    try:
        tiling = prove_tiling(trace)
    except NotLocalError as error:
        staged = _staged(request, trace, plain)
        if not request.room.fits(staged.plan.peak_bytes):
            note = f"tiles would not give the whole image's output, because {error}"
            staged.plan = replace(staged.plan, notes=(*staged.plan.notes, note))
        yield staged
    else:
        tiled = [_tiled(request, trace, tiling, tile, plain) for tile in tiling.tile_sizes()]
        yield _staged(request, trace, plain)  # After the tiles, as it rewrites the graph.
        yield from tiled


def _staged(request: Request, trace: Trace, plain: int) -> Choice:
    room, device, convolutions = request.room, trace.device, len(trace.meter.convolutions)
    fuse_activations(trace.graph)
    if room.hardware.prefers_channels_last and request.step.loss_fn is not None:
        prefer_channels_last(trace.graph)
    split = split_graph(trace.graph, request.batch, request.local_batch)
    planner = StagedPlanner(trace, split, request.options, room.hardware, device)
    schedule = planner.fastest(room.limit(convolutions))
    notes = []
    if trace.gathered_loss:
        notes.append(f"the loss runs on the whole batch's output: {trace.gathered_loss.reason}")
    if unsplit := [name for name in split.unsplit if name != "gathered_loss"]:
        notes.append(f"these operators run on the whole batch: {', '.join(unsplit)}")
    return request.choice(
        StagedRoute(trace, split, schedule, device, request.step.share),
        room.peak(schedule.peak, convolutions),
        plain,
        relative_time=round(schedule.total_seconds / planner.plain_seconds, 2),
        notes=tuple(notes),
        **_summary(schedule),
    )


def _tiled(
    request: Request, trace: Trace, tiling: Tiling, tile: tuple[int, ...], plain: int
) -> Choice:
    room, device = request.room, trace.device
    part = tiling.trace_of_tile(trace, tile)
    split = split_graph(part.graph, 1)
    schedule = Schedule(cut_into_stages(split, part.model_inputs, room.hardware, device, False), 1)
    outputs = sum(value.nbytes for value in trace.graph.outputs if value.device == device)
    return request.choice(
        TiledRoute(trace, tiling, tile, StagedRoute(part, split, schedule, device)),
        room.peak(schedule.peak + outputs, len(trace.meter.convolutions)),
        plain,
        micro_batch=1,
        tile=tile,
    )


def _summary(schedule: Schedule) -> dict[str, int]:
    stages = schedule.stages
    runs = [stages.tasks[index] for index, _ in schedule.runs()]
    loops = [s for s, split in enumerate(stages.split) if split and schedule.tasks_at[s]]
    return {
        "micro_batch": min((schedule.micro[stage] for stage in loops), default=stages.batch),
        "stages": len(loops),
        "recomputed": schedule.recomputed,
        "offloaded_bytes": sum(stages.size[t.inputs[0]] for t in runs if t.kind is Kind.SPILL),
    }
