"""A step to be planned, and the outcome of planning it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.device.budget import MemoryLimit
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.plan import Plan
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.schedule.known import KnownSchedules
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.step import Step

Route = AveragedRoute | EagerRoute | StagedRoute

_AUTOCAST_NAMES = {None: None, torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class RealBytes:
    """What the code that runs as it is takes, beside the program."""

    held: int = 0
    """The most while the program runs."""
    peaks: tuple[int, ...] = ()
    """Before each barrier."""

    @classmethod
    def of(cls, tape: Tape) -> "RealBytes":
        held = max(barrier.held_bytes for barrier in tape.barriers)
        return cls(held, tuple(barrier.peak_bytes for barrier in tape.barriers))

    @classmethod
    def largest(cls, several: list["RealBytes"]) -> "RealBytes":
        peaks = zip(*(each.peaks for each in several), strict=True)
        return cls(max(each.held for each in several), tuple(map(max, peaks)))

    def beyond(self, room: "RealBytes") -> int:
        """By how much a plan's peak could rise, if it has only that room."""
        peaks = zip((self.held, *self.peaks), (room.held, *room.peaks), strict=True)
        return max(0, *(needed - given for needed, given in peaks))

    def times(self, margin: float) -> "RealBytes":
        return RealBytes(int(self.held * margin), tuple(int(peak * margin) for peak in self.peaks))


@dataclass(eq=False)
class Choice:
    route: Route
    plan: Plan
    resident: int
    """The part of the plan's peak that was on the device before the step."""
    context: int
    """The part that the driver and the libraries take."""
    real: RealBytes = RealBytes()
    """What the plan has room for."""
    stored_bytes: int = 0
    """The most that is offloaded at one time."""
    smallest: bool = False
    explanation: list[str] = field(default_factory=list)

    @property
    def is_eager(self) -> bool:
        return isinstance(self.route, EagerRoute | AveragedRoute)


@dataclass(frozen=True)
class Request:
    step: Step
    batch: int
    """Of all the processes together."""
    options: Options
    memory: MemoryLimit
    explain: bool = False
    schedules: KnownSchedules = field(default_factory=KnownSchedules)

    @property
    def may_run_whole(self) -> bool:
        return not (self.step.shard or self.options.asks_for_savings(self.batch))

    @property
    def local_batch(self) -> int:
        """The most samples that one process has."""
        return max(self.step.shard.counts) if self.step.shard else self.batch

    def choice(self, route: Route, peak: int, plain_peak: int, **details: Any) -> Choice:
        budget = peak if self.memory.budget is None else self.memory.budget
        autocast = _AUTOCAST_NAMES.get(self.step.autocast)
        plan = Plan(self.batch, self.batch, peak, plain_peak, budget, autocast=autocast)
        plan = replace(plan, processes=self.step.shard.group.size) if self.step.shard else plan
        context = self.memory.hardware.context_bytes
        return Choice(route, replace(plan, **details), self.memory.resident, context)
