"""A step to be planned, and the outcome of planning it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.plan import Plan
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.runtime.tiled import TiledRoute
from memfit.autoscale.schedule.options import Options, Room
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


@dataclass(frozen=True)
class Request:
    step: Step
    inputs: Any
    targets: Any
    options: Options
    room: Room

    @property
    def batch(self) -> int:
        return self.step.share.batch if self.step.share else batch_size(self.inputs)

    @property
    def local_batch(self) -> int:
        """The most samples that one process has."""
        return max(self.step.share.counts) if self.step.share else self.batch

    def choice(self, route: Route, peak: int, plain_peak: int, **details: Any) -> Choice:
        budget = peak if self.room.budget is None else self.room.budget
        autocast = _AUTOCAST_NAMES.get(self.step.autocast)
        plan = Plan(self.batch, self.batch, peak, plain_peak, budget, autocast=autocast)
        plan = replace(plan, processes=self.step.share.team.size) if self.step.share else plan
        context = self.room.hardware.context_bytes
        return Choice(route, replace(plan, **details), self.room.resident, context)
