"""Decides which weights stay on the device: all if a plan allows that, and else as many as fit."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from memfit.autoscale.device.budget import MemoryLimit
from memfit.autoscale.device.hardware import CPU
from memfit.autoscale.device.host_tensor import is_offloaded
from memfit.autoscale.device.torch_private import storage_key
from memfit.autoscale.driver.choice import Choice, Request
from memfit.autoscale.state.placement import Placement

_WORTH_MOVING = 0.9
"""Weights leave only if that brings the peak, or the time of a slow plan, down to this share."""
_SLOW = 1.5
"""A plan is slow beyond this relative time."""
_COPIES_IN_A_STAGE = 6
"""A stage may have so many copies of a weight and of its gradient, in flight or summed."""
_PASSES_OF_AN_UPDATE = 20
"""Torch's plain AdamW reads or writes a tensor of a weight's size about so many times."""


@dataclass(frozen=True)
class Placed:
    """A plan, and where the weights must be for it."""

    choice: Choice
    away: set[Tensor]
    memory: MemoryLimit

    @property
    def peak(self) -> int:
        return self.choice.plan.peak_bytes

    @property
    def fits(self) -> bool:
        return self.memory.fits(self.peak)


@dataclass(frozen=True)
class Placing:
    request: Request
    placement: Placement
    plan: Callable[[Request], Choice]
    plain_bytes: int
    """The plain step's own tensors, its gradients among them, take so many bytes."""

    def best(self, may_return: bool, may_leave: bool) -> Placed:
        """Return the plan that fits with the fewest weights on the host, or else the smallest."""
        fewest, memory = set() if may_return else self.placement.offloaded, self.request.memory
        floor = self._memory_if(fewest).peak(0, 0)
        if not may_leave:
            return self._planned(fewest)
        first = self._planned(fewest) if memory.budget is None or memory.fits(floor) else None
        if first and first.fits:
            is_crowded = floor - memory.hardware.context_bytes > first.peak - floor
            if not (is_crowded and (first.choice.plan.relative_time or 1) > _SLOW):
                return first
        most = set(self.placement.weights)
        saving = floor - self._memory_if(most).peak(0, 0)
        if saving <= (1 - _WORTH_MOVING) * (first.peak if first else floor):
            return first or self._planned(fewest)
        last = self._with_offload(most, fewest)
        if last.fits:
            is_faster = first and last.choice.seconds < _WORTH_MOVING * first.choice.seconds
            return first if first and first.fits and not is_faster else last
        if last.peak < _WORTH_MOVING * floor:
            return first if first and first.fits else last
        first = first or self._planned(fewest)
        return first if first.fits or last.peak >= _WORTH_MOVING * first.peak else last

    def _with_offload(self, most: set[Tensor], fewest: set[Tensor]) -> Placed:
        """Weights stay in the room that all activations leave, or else that a plan has left."""
        memory, weights = self._memory_if(most), self.placement.weights
        movable = [weight for weight in weights if weight not in fewest]
        totals = list(accumulate(map(self.placement.cost_of_staying, movable)))
        room = memory.for_tensors(0) or 0

        def leaving(needed: float) -> set[Tensor]:
            count = bisect_right(totals, room - needed)
            is_worth_a_plan = count and totals[count - 1] > (1 - _WORTH_MOVING) * room
            return most - set(movable[:count]) if is_worth_a_plan else most

        trains = self.request.step.loss_fn is not None
        gradients = sum(weight.nbytes for weight in weights if trains and weight.requires_grad)
        in_a_stage = _COPIES_IN_A_STAGE * max(weight.nbytes for weight in weights)
        away = leaving(max(0, self.plain_bytes - gradients) + in_a_stage)
        if away != most and (placed := self._planned(away)).fits:
            return placed
        placed = self._planned(most)
        away = leaving(memory.hardware.allocator.live(placed.peak - memory.fixed(0)))
        return roomier if away != most and (roomier := self._planned(away)).fits else placed

    def _memory_if(self, away: set[Tensor]) -> MemoryLimit:
        memory = self.request.memory
        return (
            self.placement.memory_if(memory, away) if away or self.placement.offloaded else memory
        )

    def _planned(self, away: set[Tensor]) -> Placed:
        placement, memory = self.placement, self._memory_if(away)
        if not (away or placement.offloaded):
            return Placed(self.plan(self.request), away, memory)
        decided = {storage_key(weight): weight in away for weight in placement.weights}

        def is_on_host(tensor: Tensor) -> bool:
            return decided.get(storage_key(tensor), is_offloaded(tensor))

        choice = self.plan(replace(self.request, memory=memory, is_on_host=is_on_host))
        plan, updated = choice.plan, sum(weight.nbytes for weight in placement.updated(away))
        if plan.relative_time and memory.hardware.kind != "cpu":
            seconds = choice.seconds + _PASSES_OF_AN_UPDATE * updated / CPU.bytes_per_second
            plan = replace(
                plan, relative_time=round(plan.relative_time * seconds / choice.seconds, 2)
            )
            choice.seconds = seconds
        choice.plan = replace(
            plan,
            plain_peak_bytes=plan.plain_peak_bytes
            + self._memory_if(set()).resident
            - memory.resident,
            offloaded_weight_bytes=sum(weight.nbytes for weight in away),
            host_bytes=plan.host_bytes + placement.host_bytes(away),
        )
        return Placed(choice, away, memory)
