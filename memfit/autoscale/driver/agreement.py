"""Makes the processes of a step take the same decisions."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from memfit.autoscale.capture.fallbacks import Untraceable, UnusedOutputs
from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.device.group import DisagreementError, PeerFailedError
from memfit.autoscale.device.torch_private import tree_leaves
from memfit.autoscale.errors import OffloadError, is_out_of_memory
from memfit.autoscale.state.shard import Shard

T = TypeVar("T")


@dataclass(frozen=True)
class OutOfMemory:
    cause: str


@dataclass(frozen=True)
class StoreFailed:
    reason: str


Setback = OutOfMemory | StoreFailed | Untraceable | UnusedOutputs
"""What another plan may cure."""


class StoppedWithPeerError(RuntimeError):
    """Another process met an error that no other plan would cure."""


def agreed(shard: Shard | None, topic: str, own: T, combine: Callable[[list[T]], T]) -> T:
    return combine(shard.group.exchange(topic, own)) if shard else own


def tried_together(shard: Shard | None, work: Callable[[], T | Setback]) -> T | Setback:
    """If any process has a setback, all get it, and if any has another error, all raise."""
    result: Any = None
    try:
        result = work()
        if not isinstance(result, Setback):
            return cast(T, result)
    except PeerFailedError:
        pass
    except OffloadError as error:
        result = StoreFailed(str(error))
    except Exception as error:
        if not is_out_of_memory(error):
            if shard:
                shard.group.failures(f"{type(error).__name__}: {error}")
            raise
        result = OutOfMemory(str(error).strip().partition("\n")[0])
    reports = shard.group.failures(result) if shard else {0: result}
    for rank, report in reports.items():
        if isinstance(report, str):
            raise StoppedWithPeerError(f"Process {rank} failed with {report}")
    return cast(Setback, reports[min(reports)])


def require_same_step(shard: Shard, trace: Trace) -> None:
    """Each process computes the reduced part of the step for itself, so all must have one graph."""
    numbers: list[Any] = [
        [node.name, *(x for x in tree_leaves(node.args) if isinstance(x, int | float))]
        for node in trace.graph.nodes
    ]
    numbers += [
        float(tensor.detach().double().sum())
        for value, tensor in trace.graph.captured.items()
        if value not in trace.writes
    ]
    digests = shard.group.exchange("the graph", hashlib.sha256(repr(numbers).encode()).digest())
    if len(set(digests)) > 1:
        raise DisagreementError(
            "The model or the loss differs between the processes, in its weights, its constants or "
            "its code path. Build both from one seed, and give every process the same settings."
        )
