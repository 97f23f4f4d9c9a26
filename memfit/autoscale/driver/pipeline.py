"""From a tape to a way of computing it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.capture.trace import Trace, partial_trace, whole_trace
from memfit.autoscale.driver.agreement import agreed, require_same_tensors
from memfit.autoscale.driver.choice import Choice, RealBytes, Request
from memfit.autoscale.driver.compiler import Compiled, compile_graph
from memfit.autoscale.driver.head_start import head_start
from memfit.autoscale.driver.notes import break_notes, pageable_notes, unsplit_notes
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.ir.printer import Printer
from memfit.autoscale.runtime.replay import Replay
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.schedule.options import Options

_ONE_AT_A_TIME = Options(micro_batch=1, checkpointing=False, offload=False)
_MOST_SPARE = 1 / 8
_NEGLIGIBLE_BYTES = 1 << 16


def choose_route(request: Request, tape: Tape, meter: Meter, real: RealBytes) -> Choice:
    """Return the fastest route for a finished tape that fits, or else the smallest."""
    too_large = []
    for choice in _choices(request, tape, meter, real):
        if request.memory.fits(choice.plan.peak_bytes):
            return choice
        too_large.append(choice)
    return replace(min(too_large, key=lambda choice: choice.plan.peak_bytes), smallest=True)


def compute_once(request: Request, tape: Tape, meter: Meter, slots: Sequence[int]) -> list[Tensor]:
    """Compute those slots without knowing what the step does next, and keep nothing."""
    step, limit = request.step, request.memory.for_tensors(len(meter.convolutions))
    if limit is not None:
        limit -= agreed(step.shard, "the bytes held", meter.real, max)
    replay = Replay(tape, slots)
    may_replay = request.may_run_whole and not _streams(request, tape)
    if not slots or (may_replay and replay.peak(step.device) <= (limit or 0)):
        return replay.run()
    trace = partial_trace(tape, slots)
    if limit is None:  # The search for the smallest plan would take longer than it is worth.
        options = replace(_ONE_AT_A_TIME, bands=request.options.bands or 1)
        request, limit = replace(request, options=options), math.inf
    program = _compiled(request, tape, trace, limit).program
    return next(StagedRoute(trace, program, step.device, step.shard).run(tape))


def _choices(request: Request, tape: Tape, meter: Meter, real: RealBytes) -> Iterator[Choice]:
    """Yield the routes from fast to small: plain, staged, and last the inexact ones."""
    step, fraction = request.step, request.local_batch / request.batch
    plain = request.memory.peak(meter.plain_peak * fraction, len(meter.convolutions))
    if step.shard:
        require_same_tensors(step.shard, tape)
    if request.may_run_whole and not _streams(request, tape):
        notes = () if request.memory.fits(plain) else tuple(break_notes(tape))
        choice = request.choice(EagerRoute(), plain, plain, notes=notes)
        if request.explain:
            graph = Printer(partial_trace(tape, tape.wanted).graph).graph()
            schedule = "Schedule: none, as the whole batch fits in one stage."
            choice.explanation = ["Graph:", *graph, schedule]
        yield choice

    if real.growth <= max(_NEGLIGIBLE_BYTES, (request.memory.for_tensors(0) or 0) / 2):
        yield _staged(request, tape, meter, real.levelled(), plain)
    if real.growth > _NEGLIGIBLE_BYTES:
        yield _staged(request, tape, meter, real, plain)
    if not request.options.exact and any(pause.cause for pause in tape.breaks):
        yield from _accumulating(request, tape, meter, plain)


def _streams(request: Request, tape: Tape) -> bool:
    return any(map(request.is_on_host, tape.inputs.values()))


def _compiled(request: Request, tape: Tape, trace: Trace, limit: float | None) -> Compiled:
    given = ((value, tape.inputs.get(slot)) for value, slot in trace.slots.items())
    on_host = (value for value, each in given if each is not None and request.is_on_host(each))
    leaves = tape.gradients if trace.output_slots == tape.wanted else {}
    to_host = (place for place, leaf in leaves.items() if request.is_on_host(leaf))
    return compile_graph(
        replace(trace.graph, on_host=frozenset(on_host), to_host=frozenset(to_host)),
        request.step.device,
        request.memory.hardware,
        request.options,
        limit,
        batches=(request.batch, request.local_batch),
        training=request.step.loss_fn is not None,
        known=request.schedules,
    )


def _staged(request: Request, tape: Tape, meter: Meter, real: RealBytes, plain: int) -> Choice:
    trace = whole_trace(tape, real.after_each_break(request.step.device))
    step, memory, convolutions = request.step, request.memory, len(meter.convolutions)
    limit, spare = memory.for_tensors(convolutions), _room_for_gradients(request)
    room = None if limit is None else limit - real.held[0] - spare
    compiled = _compiled(request, tape, trace, room)
    schedule, hardware = compiled.schedule, memory.hardware
    start = head_start(request, tape, trace, schedule, real)
    seconds = schedule.total_seconds + start.idle_seconds
    choice = request.choice(
        StagedRoute(trace, compiled.program, step.device, step.shard),
        memory.peak(max(schedule.peak + real.held[0], real.peaks[0]), convolutions),
        plain,
        micro_batch=min(schedule.micro_batches, default=request.local_batch),
        stages=max(1, len(schedule.micro_batches)),
        bands=schedule.bands,
        tile=_band_size(trace, schedule.bands) if step.loss_fn is None else None,
        recomputed=schedule.recomputed,
        offloaded_bytes=schedule.offloaded_bytes + meter.offloaded,
        host_bytes=schedule.stored_bytes + meter.offloaded,
        transferred_bytes=schedule.transferred_bytes + 2 * meter.offloaded,
        relative_time=round(compiled.relative_time * seconds / (schedule.total_seconds or 1), 2),
        notes=(
            *break_notes(tape),
            *unsplit_notes(compiled.program.partition),
            *pageable_notes(schedule.stored_bytes, hardware),
        ),
    )
    choice.stored_bytes, choice.seconds = schedule.stored_bytes, seconds
    choice.head_start = start.stages
    choice.real, choice.explanation = real, compiled.explanation() if request.explain else []
    return choice


def _room_for_gradients(request: Request) -> int:
    """Where it costs little, a loop that keeps this step's gradients needs no second plan."""
    step = request.step
    trained = (weight for weight in step.weights if weight.requires_grad and step.loss_fn)
    size = sum(w.nbytes for w in trained if w.grad is None and not request.is_on_host(w))
    return size if size <= _MOST_SPARE * (request.memory.budget or 0) else 0


def _band_size(trace: Trace, bands: int) -> tuple[int, ...] | None:
    images = [value.shape[2:] for value in trace.graph.model_inputs if value.ndim > 2]
    return (-(-images[0][0] // bands), *images[0][1:]) if images and bands > 1 else None


def _accumulating(request: Request, tape: Tape, meter: Meter, plain: int) -> Iterator[Choice]:
    shard, batch, forced = request.step.shard, request.local_batch, request.options.micro_batch
    note = "the model is split with BatchNorm and the loss of each part alone"
    gradients = sum(weight.nbytes for weight in request.step.weights if weight.requires_grad)
    largest = batch if shard else batch - 1  # In one process, the whole batch is the plain step.
    for size in [min(forced, batch)] if forced else range(largest, 0, -1):
        route = EagerRoute(size)
        needed = meter.plain_peak * size / request.batch + gradients
        yield request.choice(
            AveragedRoute(route, shard) if shard else route,
            request.memory.peak(needed, len(meter.convolutions)),
            plain,
            micro_batch=size,
            exact=False,
            notes=(note, *break_notes(tape)),
        )
