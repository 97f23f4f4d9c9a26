"""A step to be planned, and the outcome of planning it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from memfit.autoscale.device.budget import MemoryLimit
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.plan import Plan
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.runtime.tiled import TiledRoute
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.step import Step, batch_size

Route = AveragedRoute | EagerRoute | StagedRoute | TiledRoute

_AUTOCAST_NAMES = {None: None, torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass
class Choice:
    route: Route
    plan: Plan
    resident: int
    """The part of the plan's peak that was on the device before the step."""
    context: int
    """The part that the driver and the libraries take."""
    explanation: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    step: Step
    inputs: Any
    targets: Any
    options: Options
    memory: MemoryLimit
    explain: bool = False

    @property
    def batch(self) -> int:
        return self.step.shard.batch if self.step.shard else batch_size(self.inputs)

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
