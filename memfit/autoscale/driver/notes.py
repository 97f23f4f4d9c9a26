"""Tells the user which of their lines keep a step from being split, and at what cost."""

from collections.abc import Iterator
from itertools import pairwise

from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.plan import format_bytes


def break_notes(tape: Tape) -> Iterator[str]:
    costs: dict[tuple[bool, str, str], int] = {}
    for pause, following in pairwise(tape.breaks):
        if pause.cause:
            key = pause.stops, pause.place, pause.cause
            cost = following.peak_bytes if pause.stops else pause.handed_bytes
            costs[key] = max(cost, costs.get(key, 0))
    for (stops, place, cause), cost in costs.items():
        what = f"the code from {place} on runs eagerly" if stops else f"{place} needs whole tensors"
        yield f"{what}, which takes {format_bytes(cost)}: {cause}"


def pageable_notes(stored_bytes: int, hardware: Hardware) -> Iterator[str]:
    if (excess := stored_bytes - hardware.pinnable_bytes) > 0:
        yield (
            f"{format_bytes(excess)} are offloaded to pageable memory, which is slower, since only "
            f"{format_bytes(hardware.pinnable_bytes)} may be pinned"
        )


def unsplit_notes(partition: Partition) -> Iterator[str]:
    costs: dict[tuple[str, str], int] = {}
    for node in partition.unsplit:
        cost = sum(value.nbytes for value in (*node.inputs, *node.results))
        costs[node.name, node.place] = max(cost, costs.get((node.name, node.place), 0))
    if costs:
        listed = (f"{name} ({place}, {format_bytes(n)})" for (name, place), n in costs.items())
        yield f"these operators run on the whole batch: {', '.join(listed)}"
