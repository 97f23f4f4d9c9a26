"""Captures a step, and chooses among the ways of running it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from memfit.autoscale.capture.fallbacks import Fallbacks, Untraceable
from memfit.autoscale.capture.gathered_loss import GatheredLoss
from memfit.autoscale.capture.trace import Trace, trace_step
from memfit.autoscale.driver.agreement import require_same_step
from memfit.autoscale.driver.choice import Choice, Request
from memfit.autoscale.driver.compiler import compile_graph
from memfit.autoscale.driver.eager_planner import EagerPlanner
from memfit.autoscale.driver.self_check import staging_fault
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.ir.printer import Printer
from memfit.autoscale.ops.losses import gathered_loss
from memfit.autoscale.partition.tiles import Tiling, prove_tiling
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.runtime.tiled import TiledRoute
from memfit.autoscale.schedule.options import Options


def choose(request: Request, fallbacks: Fallbacks) -> tuple[Choice, Fallbacks]:
    """The fastest route that fits, or else the smallest. And the fallbacks to remember."""
    trace = _capture(request, fallbacks)
    if isinstance(trace, Untraceable) and trace.part == "loss":
        return choose(request, fallbacks.after(trace))
    if isinstance(trace, Untraceable):
        choices = EagerPlanner(request, trace.reason).choices()
    else:
        choices = _traced_choices(request, trace)
    too_large = []
    for choice in choices:
        if request.memory.fits(choice.plan.peak_bytes):
            return choice, fallbacks
        too_large.append(choice)
    return min(too_large, key=lambda choice: choice.plan.peak_bytes), fallbacks


def _capture(request: Request, fallbacks: Fallbacks) -> Trace | Untraceable:
    step, hardware = request.step, request.memory.hardware
    # The tests cover the CPU. Another device may use other operators and kernels.
    if reason := fallbacks.model or (step.device.type != "cpu" and staging_fault(step.device)):
        return Untraceable("model", reason)
    gathered = None
    if fallbacks.loss:
        gathered = GatheredLoss(step, fallbacks.loss, hardware, request.batch, fallbacks.unused)
    with step.for_tracing() as traced:
        return trace_step(traced, request.inputs, request.targets, hardware, gathered)


def _traced_choices(request: Request, trace: Trace) -> Iterator[Choice]:
    """From fast to small: plain, staged, and for a prediction in ever smaller tiles."""
    fraction = request.local_batch / request.batch
    plain = request.memory.peak(trace.meter.peak * fraction, len(trace.meter.convolutions))
    if request.step.shard:
        require_same_step(request.step.shard, trace)
    elif not request.options.asks_for_savings(request.batch):
        choice = request.choice(EagerRoute(request.step), plain, plain)
        if request.explain:
            choice.explanation = ["Graph:", *Printer(trace.graph).graph()]
            choice.explanation += ["Schedule: none, as the whole batch fits in one stage."]
        yield choice

    staged = _staged(request, trace, plain)
    tiling = prove_tiling(trace) if request.step.loss_fn is None else None
    if isinstance(tiling, str) and not request.memory.fits(staged.plan.peak_bytes):
        note = f"tiles would not give the whole image's output, because {tiling}"
        staged.plan = replace(staged.plan, notes=(*staged.plan.notes, note))
    yield staged
    if isinstance(tiling, Tiling):
        yield from (_tiled(request, trace, tiling, tile, plain) for tile in tiling.tile_sizes())


def _staged(request: Request, trace: Trace, plain: int) -> Choice:
    memory, convolutions = request.memory, len(trace.meter.convolutions)
    compiled = compile_graph(
        trace.graph,
        trace.device,
        memory.hardware,
        request.options,
        memory.for_tensors(convolutions),
        batches=(request.batch, request.local_batch),
        training=request.step.loss_fn is not None,
    )
    schedule, notes = compiled.schedule, []
    if trace.gathered_loss:
        notes.append(f"the loss runs on the whole batch's output: {trace.gathered_loss.reason}")
    unsplit = (n.name for n in compiled.program.partition.unsplit if n.target is not gathered_loss)
    if names := ", ".join(dict.fromkeys(unsplit)):
        notes.append(f"these operators run on the whole batch: {names}")
    choice = request.choice(
        StagedRoute(trace, compiled.program, request.step.shard),
        memory.peak(schedule.peak, convolutions),
        plain,
        micro_batch=min(schedule.micro_batches, default=request.local_batch),
        stages=len(schedule.micro_batches),
        recomputed=schedule.recomputed,
        offloaded_bytes=schedule.offloaded_bytes,
        relative_time=round(compiled.relative_time, 2),
        notes=tuple(notes),
    )
    choice.explanation = compiled.explanation() if request.explain else []
    return choice


def _tiled(
    request: Request, trace: Trace, tiling: Tiling, tile: tuple[int, ...], plain: int
) -> Choice:
    memory, graph = request.memory, tiling.graph_of_tile(trace.graph, tile)
    as_it_is = Options(micro_batch=1, checkpointing=False, offload=False)
    compiled = compile_graph(graph, trace.device, memory.hardware, as_it_is, math.inf, (1, 1))
    outputs = sum(value.nbytes for value in trace.graph.outputs if value.device == trace.device)
    peak = memory.peak(compiled.schedule.peak + outputs, len(trace.meter.convolutions))
    route = TiledRoute(tiling, tile, StagedRoute(trace, compiled.program))
    return request.choice(route, peak, plain, micro_batch=1, tile=tile)
