"""Moves weights to the host and back, each with its gradient, optimiser state and averages."""

import gc
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, distributed, nn

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.accelerator import accelerator_of
from memfit.autoscale.device.budget import Budget, MemoryLimit
from memfit.autoscale.device.host_tensor import (
    SMALLEST_BYTES,
    HostTensor,
    is_offloaded,
    loaded,
    offloaded,
    placed_like,
    replace_values,
)
from memfit.autoscale.state.batch import map_tensors, tensors_in
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.step import Step

Moved = Callable[[int, Tensor], None]
"""It gets the key of a weight's old storage, and the weight."""
_MAPPED_AT_ONCE = 5
"""A CPU's update has so many copies of one weight in memory: its operands and its temporaries."""


def is_movable(weight: Tensor) -> bool:
    """An alias, as in a `state_dict` that the loop holds, would be left behind with old values."""
    kinds = nn.Parameter, HostTensor, private.FakeTensor
    if (
        type(weight) not in kinds
        or weight.layout != torch.strided
        or weight.nbytes < SMALLEST_BYTES
    ):
        return False
    if isinstance(weight, private.FakeTensor):
        return True
    storage = weight.untyped_storage()
    is_shared = type(weight) is nn.Parameter and weight.is_cpu and storage.is_shared()
    return storage.nbytes() == weight.nbytes and not (is_shared or private.has_other_users(weight))


def among_processes() -> bool:
    """DistributedDataParallel keeps all gradients on the device, and hooks on the old weights."""
    is_joined = distributed.is_available() and distributed.is_initialized()
    return is_joined or os.environ.get("WORLD_SIZE", "1") != "1"


def offload_before_moving(
    module: nn.Module, convert: Callable[[Tensor], Tensor], budget: Budget
) -> None:
    """Leave a module's weights on the host, if `convert` moves it to a GPU too small for Adam."""
    weights = [weight for weight in module.parameters() if weight.is_cpu and is_movable(weight)]
    if not weights or among_processes():
        return
    like = convert(torch.empty(0, dtype=weights[0].dtype, device="cpu"))
    accelerator = accelerator_of(like.device)
    size = sum(
        weight.numel() * like.itemsize * (1 + 3 * weight.requires_grad) for weight in weights
    )
    if accelerator and size > (budget.in_bytes(accelerator, 0) or accelerator.largest_budget):
        for weight in weights:
            values = weight.on_host if isinstance(weight, HostTensor) else weight
            replace_values(weight, offloaded(values, like.device))
        Placement.moves += 1


class Placement:
    """Knows the weights of a step that may move, and what the device holds if some of them do."""

    moves: ClassVar[int] = 0
    """Any measurement from before this count has changed is out of date."""

    def __init__(self, step: Step, resident: Resident, trains: bool) -> None:
        """Make it before the step is recorded, while the tape refers to no weight."""
        self._step, self._resident, self._trains = step, resident, trains
        self.may_move = True
        """They may not while a backward pass could still read them where they are."""
        self.is_estimate = resident.originals is not None
        known = (*step.weights, *(resident.others(step.weights) or ()))
        self._weights = [w for w in known if w.device == step.device and is_movable(w)]

    @property
    def offloaded(self) -> set[Tensor]:
        return set(filter(is_offloaded, self._weights))

    @property
    def is_trained(self) -> bool:
        copies = (copy for weight in self.weights for copy in self._with_twins(weight))
        return any(isinstance(copy, HostTensor) and copy.is_trained for copy in copies)

    @cached_property
    def weights(self) -> list[Tensor]:
        """List first those that gain most by staying: the step's own, frozen and small ones."""
        own, twins = set(self._step.weights), set().union(*self._twins.values())
        leading = (weight for weight in self._weights if weight not in twins)
        return sorted(leading, key=lambda w: (w not in own, w.requires_grad, w.nbytes))

    def keep_in_place(self, tensors: Iterable[Tensor]) -> None:
        keys = set(map(private.storage_key, tensors))
        self._weights = [w for w in self._weights if private.storage_key(w) not in keys]
        vars(self).pop("weights", None)

    def memory_if(self, memory: MemoryLimit, away: Collection[Tensor]) -> MemoryLimit:
        """Return what the present limit would be with just those weights on the host."""
        step, change, gone = self._step, 0, set()
        for weight in self.weights:
            for copy in self._with_twins(weight):
                change += (is_offloaded(copy) - (weight in away)) * self._lasting(copy)
                gone |= {copy, self._original(copy)} if weight in away else set()
        movable = set(self._weights)

        def is_here(weight: Tensor) -> bool:
            is_on_device = self.is_estimate or weight.device == step.device
            return (
                is_on_device
                and weight not in gone
                and (weight in movable or not is_offloaded(weight))
            )

        update = self._resident.update_bytes(step.weights, is_here) if self._trains else 0
        if memory.hardware.kind == "cpu" and (trained := self.updated(away)):
            update += _MAPPED_AT_ONCE * max(weight.nbytes for weight in trained)
        return replace(memory, resident=memory.resident + change, update=update)

    def cost_of_staying(self, weight: Tensor) -> int:
        """Allow for its gradient and a temporary, and for Adam if no optimiser is known."""
        copies = (2 if self._is_optimised(weight) else 4) * (self._trains and weight.requires_grad)
        return sum(map(self._lasting, self._with_twins(weight))) + copies * weight.nbytes

    def host_bytes(self, away: Collection[Tensor]) -> int:
        lasting = sum(self._lasting(copy) for weight in away for copy in self._with_twins(weight))
        return lasting + sum(w.nbytes for w in away if self._trains and w.requires_grad)

    def updated(self, away: Collection[Tensor]) -> list[Tensor]:
        """Return those that an optimiser will update on the host."""
        return [weight for weight in away if self._trains and self._is_optimised(weight)]

    def move(self, away: Collection[Tensor], moved: Moved = lambda key, weight: None) -> None:
        """Have just those weights on the host. Some leave before any others come back."""
        if self.is_estimate:
            return
        for weight in sorted(self.weights, key=lambda weight: weight not in away):
            for copy in self._with_twins(weight):
                if is_offloaded(copy) != (weight in away):
                    key = private.storage_key(copy)
                    move(copy, self._resident)
                    moved(key, copy)

    def note_trained(self) -> None:
        for weight in self._weights:
            if isinstance(weight, HostTensor):
                weight.is_trained = True

    @cached_property
    def _twins(self) -> dict[Tensor, list[Tensor]]:
        """Find copies of the model, such as a weight average. Their `state_dict`s must agree."""
        model, twins = self._step.model, dict[Tensor, list[Tensor]]()
        counts = self._step.accelerator or self._resident.others([]) is not None
        own = list(model.parameters())
        for other in gc.get_objects() if counts and self._weights else ():
            if type(other) is type(model) and other is not model and "_modules" in vars(other):
                copies = list(other.parameters())
                if [(w.shape, w.device) for w in copies] == [(w.shape, w.device) for w in own]:
                    for weight, copy in zip(own, copies, strict=True):
                        if copy is not weight and is_movable(copy):
                            twins.setdefault(weight, []).append(copy)
        in_step = set(self._step.weights)
        return {
            w: [c for c in dict.fromkeys(each) if c not in in_step] for w, each in twins.items()
        }

    @cached_property
    def _to_come(self) -> dict[Tensor, float]:
        return self._resident.state_to_come()

    def _with_twins(self, weight: Tensor) -> list[Tensor]:
        return [weight, *self._twins.get(weight, ())]

    def _original(self, weight: Tensor) -> Tensor:
        return (self._resident.originals or {}).get(weight, weight)

    def _is_optimised(self, weight: Tensor) -> bool:
        return self._original(weight) in self._to_come or bool(self._resident.states_of(weight))

    def _lasting(self, weight: Tensor) -> int:
        """Return the bytes that move with a weight, of those that a step finds on the device."""
        states = [] if self.is_estimate else self._resident.states_of(weight)
        tensors = (
            t for t in tensors_in([weight, weight.grad, states]) if t.layout == torch.strided
        )
        to_come = self._to_come.get(self._original(weight), 0) if self._trains else 0
        return sum(t.nbytes for t in tensors if t.nbytes >= SMALLEST_BYTES) + round(to_come)


@torch.inference_mode(False)
@torch.no_grad()
def move(weight: Tensor, resident: Resident) -> None:
    """Move a weight to the other side of the bus."""

    def follow(state: Any) -> Any:
        return placed_like(weight, state) if state.device == weight.device else state

    replace_values(weight, loaded(weight) if is_offloaded(weight) else offloaded(weight))
    for table in resident.states_of(weight):
        table.update(map_tensors(follow, dict(table)))
    Placement.moves += 1
