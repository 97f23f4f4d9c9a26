"""The memory that stays on the device between steps: weights, gradients, optimiser state."""

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memfit.autoscale.device.accelerator import accelerator_of
from memfit.autoscale.device.torch_private import TorchDispatchMode
from memfit.autoscale.state.batch import tensors_in
from memfit.autoscale.state.optimizers import watched_optimizers

_TWIN_SHAPE, _TWINS = (7, 11), 8
_stepped_optimizers = watched_optimizers
"""A module that was pickled whole in format 1 has this name in it."""


class ResidentBytes(NamedTuple):
    lasting: int
    """These are on the device when a step begins."""
    update: int
    """The optimiser's step takes these as well, for the new gradients and its temporaries."""


class _Appetite(NamedTuple):
    """Says what an optimiser takes, in copies of the weights."""

    state: float
    temporaries: int
    """These are of all the weights at once."""
    largest: int
    """These are of one weight at a time."""


_LIKE_ADAM = _Appetite(2, 1, 0)


class Resident:
    """A step counts the gradients that it makes, so only earlier ones count here."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        if not (optimizer is None or hasattr(optimizer, "param_groups")):
            raise TypeError(
                f"optimizer must be an optimiser that has been built, not {optimizer!r}. Give one "
                "such as torch.optim.AdamW(model.parameters())."
            )
        self.optimizer = optimizer
        self._appetites: dict[int, _Appetite] = {}
        self.optimizers = watched_optimizers()

    def of(
        self, weights: list[Tensor], buffers: list[Tensor], device: torch.device, training: bool
    ) -> ResidentBytes:
        """In training, the given optimiser's state counts before it exists."""
        gradients = [p.grad for p in weights if p.grad is not None]
        total = float(_bytes_on(device, [*weights, *buffers, *gradients, *self._states(weights)]))
        if accelerator := accelerator_of(device):
            total = max(total, accelerator.memory.allocated())
        optimizer, temporaries = self.optimizer, 0
        for index, group in enumerate(optimizer.param_groups if optimizer and training else ()):
            assert optimizer is not None
            trained = [p for p in group["params"] if p.requires_grad and self._is_on(p, device)]
            if trained and index not in self._appetites:
                self._appetites[index] = _appetite(optimizer, self._options(group))
            state, together, largest = self._appetites.get(index, _LIKE_ADAM)
            sizes = [weight.nbytes for weight in trained]
            total += state * sum(p.nbytes for p in trained if self._lacks_state(p))
            temporaries = max(temporaries, together * sum(sizes) + largest * max(sizes, default=0))
        new = _bytes_on(device, (p for p in weights if p.requires_grad and p.grad is None))
        return ResidentBytes(round(total), temporaries + new if training else 0)

    def _states(self, weights: list[Tensor]) -> list[Tensor]:
        own, states = set(weights), []
        for optimizer in {self.optimizer, *self.optimizers.seen}:
            if optimizer is not None and not own.isdisjoint(optimizer.state):
                states += tensors_in(list(optimizer.state.values()))
        return states

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        return group

    def _is_on(self, weight: Tensor, device: torch.device) -> bool:
        return weight.device == device

    def _lacks_state(self, weight: Tensor) -> bool:
        return self.optimizer is not None and weight not in self.optimizer.state


def _bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    return sum(t.nbytes for t in tensors if t.device == device and t.layout == torch.strided)


class _Temporaries(TorchDispatchMode):
    """Counts the most bytes that the tensors which are made under it take at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        self._made |= {t.untyped_storage() for t in tensors_in(result) if t.ndim} - given
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._made))
        return result


def _appetite(optimizer: Optimizer, group: dict[str, Any]) -> _Appetite:
    """Find it from two steps of a twin of the optimiser, on a few small weights."""
    for inner in vars(optimizer).values():  # A wrapper's copy would still change what it wraps.
        if isinstance(inner, Optimizer):
            return _appetite(inner, group)
    first = group["params"][0]
    like = first.detach().new_ones(_TWIN_SHAPE, device="cpu" if first.is_meta else None)
    weights = [nn.Parameter(like.clone()) for _ in range(_TWINS)]
    for weight in weights:
        weight.grad = like.clone()
    try:
        twin = copy.copy(optimizer)
        vars(twin).update(param_groups=[group | {"params": weights}], state=defaultdict(dict))
        if twin.param_groups is optimizer.param_groups:  # It keeps them elsewhere.
            return _LIKE_ADAM
        twin.step()
        with _Temporaries() as temporaries:
            twin.step()
    except Exception:  # It needs a closure.
        return _LIKE_ADAM
    state = sum(t.nbytes for t in tensors_in(twin.state[weights[0]]) if t.ndim) / like.nbytes
    return _Appetite(state, *divmod(math.ceil(temporaries.peak / like.nbytes), _TWINS))
