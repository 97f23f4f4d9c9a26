"""Finds the stages that a GPU can run while the rest of their step is still being recorded."""

from collections.abc import Iterator
from typing import NamedTuple

from memfit.autoscale.capture.shadow import Meta
from memfit.autoscale.capture.signature import Signature
from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.driver.choice import RealBytes, Request
from memfit.autoscale.ir.graph import Node, Number
from memfit.autoscale.schedule.schedule import Schedule

_AHEAD = 5
"""Work for so many times the rest of the recording is enough, as both times are rough."""


class HeadStart(NamedTuple):
    stages: dict[int, int]
    """Once the tape has so many entries, the program runs until it has done so many stages."""
    idle_seconds: float
    """The device still waits so long for the recording."""


def head_start(
    request: Request, tape: Tape, trace: Trace, schedule: Schedule, real: RealBytes
) -> HeadStart:
    step, hardware = request.step, request.memory.hardware
    recording = len(tape.operators()) * hardware.recording_seconds
    if hardware.kind == "cpu" or step.shard or not step.loss_fn or tape.start or tape.rewrites:
        return HeadStart({}, recording)
    stages, idle, queued, length = dict[int, int](), 0.0, 0.0, 0
    first_break = next(at for at, entry in enumerate(tape.entries) if entry is tape.breaks[0])
    for count, (stage, needed) in enumerate(_lengths(tape, trace, schedule), 1):
        if needed > length:  # Each start costs as much as tens of calls, so they get ever rarer.
            length = max(needed, min(length + 2 ** (len(stages) + 2), first_break - 1))
        elapsed = recording * length / len(tape.entries)
        if length >= first_break or queued > _AHEAD * (recording - elapsed):
            break
        # The recording goes on beside all that this stage leaves in memory.
        beside = real.peaks[0] + _largest_draw(tape, length) - real.held[0]
        if schedule.held[stage + 1] + schedule.kernels.sum() + beside > schedule.peak:
            break
        stages[length] = count
        idle = max(idle, elapsed - queued)
        queued += schedule.seconds[stage]
    return HeadStart(stages, max(idle, recording - queued))


def _lengths(tape: Tape, trace: Trace, schedule: Schedule) -> Iterator[tuple[int, int]]:
    """Yield each stage that has work, and how many of the tape's entries it stems from."""
    table, partition = schedule.table, schedule.table.partition
    by_slot = {slot: call.position for call in tape.calls() for slot in call.results}
    inputs = {value: by_slot[slot] for value, slot in trace.slots.items()}
    numbers = {number: position for number, position, _ in trace.numbers}
    positions: dict[Node, int] = {}
    following = len(tape.entries)
    for node in reversed(partition.graph.nodes):  # One that a pass has added goes with the next.
        following = positions[node] = following if node.position is None else node.position
    length = 0
    for stage, indices in enumerate(schedule.actions_at):
        for node in filter(None, (table.actions[index].node for index in indices)):
            read = [inputs.get(value, 0) for value in partition.sources[node]]
            read += (numbers.get(arg, 0) for arg in node.args.values() if isinstance(arg, Number))
            last = len(tape.entries) if node.pauses else max([positions[node], *read])
            length = max(length, last + 1)
        if indices:
            yield stage, length


def _largest_draw(tape: Tape, start: int) -> int:
    """A random call is made once as it is recorded, to move its generator on."""
    draws = (each for each in tape.entries[start:] if isinstance(each, Signature) and each.random)
    return max(map(_bytes_of, draws), default=0)


def _bytes_of(call: Signature) -> int:
    tensors = (each for each in (*call.operands, *call.results) if isinstance(each, Meta))
    return call.workspace + sum(tensor.nbytes for tensor in tensors)
