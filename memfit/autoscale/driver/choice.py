"""A step to be planned, and the outcome of planning it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.capture.trace import EagerPart
from memfit.autoscale.device.budget import MemoryLimit
from memfit.autoscale.device.host_tensor import is_offloaded
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.plan import Plan
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.schedule.known import KnownSchedules
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.step import Step

Route = AveragedRoute | EagerRoute | StagedRoute

_AUTOCAST_NAMES = {None: None, torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class RealBytes:
    """Describes the memory that eager code takes beside the program."""

    held: tuple[int, ...] = ()
    """It holds these while the program runs up to each graph break."""
    peaks: tuple[int, ...] = ()
    """These are its peaks before each graph break."""

    @classmethod
    def of(cls, tape: Tape) -> "RealBytes":
        return cls(*zip(*((each.held_bytes, each.peak_bytes) for each in tape.breaks), strict=True))

    @classmethod
    def largest(cls, several: list["RealBytes"]) -> "RealBytes":
        held = zip(*(each.held for each in several), strict=True)
        peaks = zip(*(each.peaks for each in several), strict=True)
        return cls(tuple(map(max, held)), tuple(map(max, peaks)))

    def beyond(self, room: "RealBytes") -> int:
        """Return by how much a plan's peak could rise, if it has only that room."""
        pairs = zip(self.held + self.peaks, room.held + room.peaks, strict=True)
        return max(0, *(needed - given for needed, given in pairs))

    def times(self, margin: float) -> "RealBytes":
        held, peaks = (tuple(int(n * margin) for n in part) for part in (self.held, self.peaks))
        return RealBytes(held, peaks)

    @property
    def growth(self) -> int:
        return max(self.held) - self.held[0]

    def levelled(self) -> "RealBytes":
        """Count the most that it holds throughout, so that the program can start at any time."""
        return replace(self, held=(max(self.held),) * len(self.held))

    def after_each_break(self, device: torch.device) -> Iterator[EagerPart]:
        """Yield what it takes beyond what it holds from the start."""
        for held, peak in zip(self.held[1:], self.peaks[1:], strict=True):
            more = Value((max(0, held - self.held[0]),), torch.uint8, device, (0,))
            yield EagerPart(max(0, peak - self.held[0]), more)


@dataclass(eq=False)
class Choice:
    route: Route
    plan: Plan
    resident: int
    """This part of the plan's peak was on the device before the step."""
    context: int
    """The driver and the libraries take this part."""
    real: RealBytes = RealBytes()
    """The plan has room for this."""
    stored_bytes: int = 0
    """At most so many bytes are offloaded at one time."""
    smallest: bool = False
    explanation: list[str] = field(default_factory=list)
    seconds: float = 0.0
    """This is the cost model's time for a staged step."""
    head_start: dict[int, int] = field(default_factory=dict)
    """Once the tape has so many entries, so many of its stages can have run."""

    @property
    def is_eager(self) -> bool:
        return isinstance(self.route, EagerRoute | AveragedRoute)


@dataclass(frozen=True)
class Request:
    step: Step
    batch: int
    """This counts the samples of all the processes together."""
    options: Options
    memory: MemoryLimit
    explain: bool = False
    schedules: KnownSchedules = field(default_factory=KnownSchedules)
    is_on_host: Callable[[Tensor], bool] = is_offloaded
    """This says which tensors are offloaded, or will be if the plan is taken."""

    @property
    def may_run_whole(self) -> bool:
        return not (self.step.shard or self.options.asks_for_savings(self.batch))

    @property
    def local_batch(self) -> int:
        """Return the most samples that one process has."""
        return max(self.step.shard.counts) if self.step.shard else self.batch

    def choice(self, route: Route, peak: int, plain_peak: int, **details: Any) -> Choice:
        budget = peak if self.memory.budget is None else self.memory.budget
        autocast = _AUTOCAST_NAMES.get(self.step.autocast)
        plan = Plan(self.batch, self.batch, peak, plain_peak, budget, autocast=autocast)
        plan = replace(plan, processes=self.step.shard.group.size) if self.step.shard else plan
        context = self.memory.hardware.context_bytes
        return Choice(route, replace(plan, **details), self.memory.resident, context)
