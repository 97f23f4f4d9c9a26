"""The memory that stays on the device between steps: weights, gradients, optimiser state."""

import copy
import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memfit.autoscale.device.accelerator import accelerator_of
from memfit.autoscale.device.host_tensor import is_offloaded
from memfit.autoscale.device.torch_private import TorchDispatchMode
from memfit.autoscale.state.batch import tensors_in
from memfit.autoscale.state.optimizers import watched_optimizers
from memfit.autoscale.state.random_state import RandomState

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
        self._appetites: dict[Any, _Appetite] = {}
        self.optimizers = watched_optimizers()
        self._found: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.originals: dict[Tensor, Tensor] | None = None
        """An estimate is recorded on copies of the weights. This has the optimiser's own."""

    def __reduce__(self) -> Any:
        """A copy looks for itself."""
        return type(self), (self.optimizer,)

    @property
    def given(self) -> list[Optimizer]:
        """In training, the state of these optimisers counts before it exists."""
        return [*self._found] if self.optimizer is None else [self.optimizer]

    def of(
        self, weights: list[Tensor], buffers: list[Tensor], device: torch.device, training: bool
    ) -> ResidentBytes:
        gradients = [p.grad for p in weights if p.grad is not None]
        total = float(_bytes_on(device, [*weights, *buffers, *gradients, *self._states(weights)]))
        if accelerator := accelerator_of(device):
            total = max(total, accelerator.memory.allocated())

        def is_here(weight: Tensor) -> bool:
            return self._is_on(weight, device) and not is_offloaded(weight)

        if not training:
            return ResidentBytes(round(total), 0)
        total += sum(size for weight, size in self.state_to_come().items() if is_here(weight))
        return ResidentBytes(round(total), self.update_bytes(weights, is_here))

    def state_to_come(self) -> dict[Tensor, float]:
        """Return the bytes of the state that the optimisers have yet to make, by weight."""
        sizes: dict[Tensor, float] = defaultdict(float)
        for optimizer, appetite, trained in self._groups():
            for weight in (each for each in trained if self._lacks_state(optimizer, each)):
                sizes[weight] += appetite.state * weight.nbytes
        return sizes

    def update_bytes(self, weights: list[Tensor], is_here: Callable[[Tensor], bool]) -> int:
        """Return the bytes of the new gradients and of the optimiser's temporaries."""
        temporaries = 0
        for _, (_, together, largest), trained in self._groups():
            sizes = [weight.nbytes for weight in trained if is_here(weight)]
            temporaries = max(temporaries, together * sum(sizes) + largest * max(sizes, default=0))
        new = (p for p in weights if p.requires_grad and p.grad is None and is_here(p))
        return temporaries + sum(p.nbytes for p in new if p.layout == torch.strided)

    def find_optimizers(self, weights: list[Tensor]) -> None:
        """Look for those that nobody has named, such as a framework's. It takes a while."""
        own = set(weights)
        for each in gc.get_objects():
            if issubclass(type(each), Optimizer) and "state" in vars(each):  # Else it wraps one.
                groups = vars(each).get("param_groups", ())
                if any(weight in own for group in groups for weight in group["params"]):
                    self._found.add(each)

    def states_of(self, weight: Tensor) -> list[dict[Any, Any]]:
        """Return each optimiser's table for that weight."""
        optimizers = {*self.given, *self.optimizers.seen}
        tables = {id(own := each.state.get(weight)): own for each in optimizers}
        return list(filter(None, tables.values()))

    def others(self, weights: list[Tensor]) -> list[Tensor] | None:
        """Return the further weights that count against the budget, if those are known."""
        return None

    def _groups(self) -> Iterator[tuple[Optimizer, _Appetite, list[Tensor]]]:
        for optimizer in self.given:
            for index, group in enumerate(optimizer.param_groups):
                if trained := [weight for weight in group["params"] if weight.requires_grad]:
                    if (key := (id(optimizer), type(optimizer), index)) not in self._appetites:
                        self._appetites[key] = _appetite(optimizer, self._options(group))
                    yield optimizer, self._appetites[key], trained

    def _states(self, weights: list[Tensor]) -> list[Tensor]:
        own, states = set(weights), []
        for optimizer in {*self.given, *self.optimizers.seen}:
            if not own.isdisjoint(optimizer.state):
                states += tensors_in(list(optimizer.state.values()))
        return states

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        return group

    def _is_on(self, weight: Tensor, device: torch.device) -> bool:
        return weight.device == device

    def _lacks_state(self, optimizer: Optimizer, weight: Tensor) -> bool:
        return weight not in optimizer.state


def _bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    here = (tensor for tensor in tensors if tensor.device == device and not is_offloaded(tensor))
    return sum(tensor.nbytes for tensor in here if tensor.layout == torch.strided)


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
    random_state = RandomState(like.device)  # Some optimisers draw noise.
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
    finally:
        random_state.restore()
    state = sum(t.nbytes for t in tensors_in(twin.state[weights[0]]) if t.ndim) / like.nbytes
    return _Appetite(state, *divmod(math.ceil(temporaries.peak / like.nbytes), _TWINS))
