"""Makes the processes of a step take the same decisions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from memfit.autoscale.capture.signature import Signature
from memfit.autoscale.capture.tape import Input, Tape
from memfit.autoscale.device.group import DisagreementError, PeerFailedError
from memfit.autoscale.errors import OffloadError, is_missing_values, is_out_of_memory
from memfit.autoscale.state.shard import Shard

T = TypeVar("T")


@dataclass(frozen=True)
class OutOfMemory:
    cause: str


@dataclass(frozen=True)
class StoreFailed:
    reason: str


@dataclass(frozen=True)
class NeedsValues:
    """Compiled code has failed on a shadow, behind the back of torch's dispatcher."""

    cause: str


Retry = OutOfMemory | StoreFailed | NeedsValues
"""These are the failures that another plan may cure."""


class StoppedWithPeerError(RuntimeError):
    """Another process met an error that no other plan would cure."""


def agreed(shard: Shard | None, topic: str, own: T, combine: Callable[[list[T]], T]) -> T:
    return combine(shard.group.exchange(topic, own)) if shard else own


def tried_together(shard: Shard | None, work: Callable[[], T], may_fall_back: bool) -> T | Retry:
    """If any process must retry, all do, and if any has another error, all raise."""
    result: Any = None
    try:
        return work()
    except PeerFailedError:
        pass
    except OffloadError as error:
        result = StoreFailed(str(error))
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        if is_out_of_memory(error):
            result = OutOfMemory(summary)
        elif may_fall_back and is_missing_values(error):
            result = NeedsValues(summary)
        else:
            if shard:
                shard.group.failures(f"{type(error).__name__}: {error}")
            raise
    reports = shard.group.failures(result) if shard else {0: result}
    for rank, report in reports.items():
        if isinstance(report, str):
            raise StoppedWithPeerError(f"Process {rank} failed with {report}")
    return cast(Retry, reports[min(reports)])


def require_same_calls(shard: Shard, tape: Tape) -> None:
    """Each process computes the reduced part of the step for itself, so all must have one tape."""
    calls = tuple(entry.digest for entry in tape.entries if isinstance(entry, Signature))
    _require_same(shard, "the calls", hash((calls, tape.wanted)))


def require_same_tensors(shard: Shard, tape: Tape) -> None:
    """Weights and constants, that is. Buffers are left out, as each process may have its own."""
    read_only = dict(tape.inputs)
    for call in tape.calls():
        if isinstance(call.what, Input) and call.what.role != "other":
            del read_only[call.results[0]]
        for index in getattr(call.what, "writes", ()):
            read_only.pop(tape.roots[call.operands[index]], None)
    sums = [tensor.sum().item() for tensor in read_only.values()]
    _require_same(shard, "the weights", repr(sums))


def _require_same(shard: Shard, topic: str, digest: object) -> None:
    if len(set(shard.group.exchange(topic, digest))) > 1:
        raise DisagreementError(
            "The model or the loss differs between the processes, in its weights, its constants or "
            "its code path. Build both from one seed, and give every process the same settings."
        )
