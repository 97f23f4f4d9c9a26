"""The memory that stays on the device between steps: weights, gradients, optimiser state."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from memfit.autoscale.device.accelerator import accelerator_of
from memfit.autoscale.state.batch import tensors_in

_STAND_IN_SHAPE = (7, 11)
_LIKE_ADAM = 2.0


class _SteppedOptimizers:
    """Notes every optimiser that takes a step, for as long as any `Resident` needs to know.

    All share one hook. Were there several, collecting one could remove it while torch runs them.
    """

    def __init__(self) -> None:
        seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        hook = register_optimizer_step_post_hook(lambda optimizer, *_: seen.add(optimizer))
        weakref.finalize(self, hook.remove)
        self.seen = seen
        _watchers.add(self)

    def __reduce__(self) -> Any:
        return _stepped_optimizers, ()


_watchers: weakref.WeakSet[_SteppedOptimizers] = weakref.WeakSet()


def _stepped_optimizers() -> _SteppedOptimizers:
    return next(iter(_watchers), None) or _SteppedOptimizers()


class Resident:
    def __init__(self, optimizer: Optimizer | None, expects_gradients: bool = True) -> None:
        """A step counts the gradients that it makes. `expects_gradients` is for earlier ones."""
        if not (optimizer is None or hasattr(optimizer, "param_groups")):
            raise TypeError(
                f"optimizer must be an optimiser that has been built, not {optimizer!r}. Give one "
                "such as torch.optim.AdamW(model.parameters())."
            )
        self.optimizer, self._expects_gradients = optimizer, expects_gradients
        self._copies: dict[int, float] = {}
        self._stepped = _stepped_optimizers()

    def bytes(
        self, weights: list[Tensor], buffers: list[Tensor], device: torch.device, training: bool
    ) -> int:
        """In training, gradients and the given optimiser's state count before they exist."""
        gradients = [p.grad for p in weights if p.grad is not None]
        total = float(_bytes_on(device, [*weights, *buffers, *gradients, *self._states(weights)]))
        if accelerator := accelerator_of(device):
            total = max(total, accelerator.memory.allocated())
        if training and self._expects_gradients:
            total += _bytes_on(device, (p for p in weights if p.requires_grad and p.grad is None))
        return round(total + (self._state_to_come(device) if training else 0))

    def _states(self, weights: list[Tensor]) -> list[Tensor]:
        own, states = set(weights), []
        for optimizer in {self.optimizer, *self._stepped.seen}:
            if optimizer is not None and not own.isdisjoint(optimizer.state):
                states += tensors_in(list(optimizer.state.values()))
        return states

    def _lacks_state(self, weight: Tensor, device: torch.device) -> bool:
        assert self.optimizer is not None
        return weight.device == device and weight not in self.optimizer.state

    def _state_to_come(self, device: torch.device) -> float:
        optimizer, total = self.optimizer, 0.0
        for index, group in enumerate(optimizer.param_groups if optimizer else ()):
            assert optimizer is not None
            waiting = [
                p for p in group["params"] if p.requires_grad and self._lacks_state(p, device)
            ]
            if waiting and index not in self._copies:
                self._copies[index] = _state_per_weight(optimizer, group)
            total += self._copies.get(index, 0) * sum(weight.nbytes for weight in waiting)
        return total


def _bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    return sum(t.nbytes for t in tensors if t.device == device and t.layout == torch.strided)


def _state_per_weight(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """How many copies of the weights an optimiser keeps, from one step of a twin on a stand-in."""
    for inner in vars(optimizer).values():  # A wrapper's copy would still change what it wraps.
        if isinstance(inner, Optimizer):
            return _state_per_weight(inner, group)
    first = group["params"][0]
    weight = nn.Parameter(first.new_ones(_STAND_IN_SHAPE, device="cpu" if first.is_meta else None))
    weight.grad = torch.ones_like(weight)
    try:
        twin = copy.copy(optimizer)
        vars(twin).update(param_groups=[group | {"params": [weight]}], state=defaultdict(dict))
        if twin.param_groups is optimizer.param_groups:  # It keeps them elsewhere.
            return _LIKE_ADAM
        twin.step()
    except Exception:  # It needs a closure.
        return _LIKE_ADAM
    return sum(t.nbytes for t in tensors_in(twin.state[weight]) if t.ndim) / weight.nbytes
