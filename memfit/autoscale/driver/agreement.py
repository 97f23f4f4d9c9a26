"""Makes the processes of a step take the same decisions."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.device.group import DisagreementError, Team
from memfit.autoscale.device.torch_private import tree_leaves
from memfit.autoscale.errors import (
    OffloadError,
    OutputsUsedChangedError,
    UntraceableError,
    is_out_of_memory,
)
from memfit.autoscale.state.shard import Share

T = TypeVar("T")

_CURABLE = (OutputsUsedChangedError, UntraceableError, OffloadError)


def agreed(share: Share | None, topic: str, own: T, combine: Callable[[list[T]], T]) -> T:
    return combine(share.team.exchange(topic, own)) if share else own


def shared_error(team: Team, error: Exception) -> Exception:
    """What every process acts on once any has failed, so that all retry or all stop."""
    report: Exception = RuntimeError(f"{type(error).__name__}: {error}")
    if isinstance(error, _CURABLE):
        report = type(error)(*error.args)
    elif is_out_of_memory(error):
        report = MemoryError(str(error))
    reports = team.failures(error, report)
    fatal = [rank for rank, found in reports.items() if type(found) is RuntimeError]
    if not fatal:
        return reports[min(reports)]
    if team.rank in fatal:
        return error
    return StoppedWithPeerError(f"Process {fatal[0]} failed with {reports[fatal[0]]}")


class StoppedWithPeerError(RuntimeError):
    """Another process met an error that no other plan would cure."""


def require_same_step(share: Share, trace: Trace) -> None:
    """Each process computes the pooled part of the step for itself, so all must have one graph."""
    numbers: list[Any] = [
        [node.name, *(x for x in tree_leaves(node.args) if isinstance(x, int | float))]
        for node in trace.graph.nodes
    ]
    numbers += [
        float(tensor.detach().double().sum())
        for value, tensor in trace.graph.captured.items()
        if value not in trace.writes
    ]
    digests = share.team.exchange("the graph", hashlib.sha256(repr(numbers).encode()).digest())
    if len(set(digests)) > 1:
        raise DisagreementError(
            "The model or the loss differs between the processes, in its weights, its constants or "
            "its code path. Build both from one seed, and give every process the same settings."
        )
