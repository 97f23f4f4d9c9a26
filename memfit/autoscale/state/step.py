"""The user's step, as every route runs it, and what running it yields."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.device.card import Card, card_of
from memfit.autoscale.device.hardware import CPU, GPU, Hardware
from memfit.autoscale.device.torch_private import tree_leaves, tree_map_only
from memfit.autoscale.state.shard import Shard

LossFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Step:
    model: nn.Module
    loss_fn: LossFunction | None
    """None for a prediction."""
    device: torch.device
    autocast: torch.dtype | None
    float32_loss: bool
    """The loss gets float32 outputs and runs outside autocast."""
    shard: Shard | None = None
    """Set if other processes hold the rest of the batch."""

    @property
    def card(self) -> Card | None:
        return card_of(self.device) if self.device.type == "cuda" else None

    @property
    def hardware(self) -> Hardware:
        if not self.card:
            return CPU if self.device.type == "cpu" else GPU
        weights = (p.dtype for p in self.model.parameters() if p.is_floating_point())
        return self.card.hardware(self.autocast or next(weights, torch.float32))

    def for_tracing(self) -> AbstractContextManager["Step"]:
        """Itself, unless it stands for a step on another device."""
        return nullcontext(self)

    def forward(self, inputs: Any) -> Any:
        inputs = self._fetched(inputs)
        with self._autocast(self.autocast):
            if isinstance(inputs, tuple):
                return self.model(*inputs)
            return self.model(**inputs) if isinstance(inputs, dict) else self.model(inputs)

    def predict(self, inputs: Any) -> Any:
        """The output, on the inputs' device."""
        home = next((tensor.device for tensor in tensors_in(inputs)), self.device)
        return _moved(self.forward(inputs), home)

    def loss(self, output: Any, targets: Any) -> tuple[Tensor, dict[str, Any]]:
        assert self.loss_fn is not None
        if self.float32_loss:
            output = tree_map_only(Tensor, widened, output)
        with self._autocast(None if self.float32_loss else self.autocast):
            result = self.loss_fn(output, self._fetched(targets))
        loss, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and isinstance(extras, dict)):
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(
                f"loss_fn must return a one-element tensor, alone or with a dict (got {got})"
            )
        return loss, tree_map_only(Tensor, Tensor.detach, extras)

    def _fetched(self, batch: Any) -> Any:
        # A training step ends by waiting for the card, so the caller cannot reuse the batch's
        # memory too early. A copy to the host must block, or its result would be read too early.
        non_blocking = self.loss_fn is not None and self.device.type == "cuda"
        return _moved(batch, self.device, non_blocking)

    def _autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        # The cache of cast weights would outlive a trace, or a weight update inside the caller's
        # own autocast block.
        return torch.autocast(self.device.type, dtype, enabled=bool(dtype), cache_enabled=False)


@dataclass
class Outcome:
    """A finished step that has not been committed yet."""

    result: Any
    """The loss and extras, or a prediction."""
    gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Leaves and their gradients, still multiplied by the loss scale."""
    writes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Buffers and their new contents."""
    hooks_ran: bool = False
    """Whether the gradients have already passed through the leaves' hooks."""
    loss_value: float = math.nan
    forward_is_finite: bool = True
    is_finite: bool = True
    fresh_gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Zeros for the leaves that have no `.grad` yet, so that committing allocates nothing."""


def _moved(tree: Any, device: torch.device, non_blocking: bool = False) -> Any:
    if all(tensor.device == device for tensor in tensors_in(tree)):
        return tree
    return tree_map_only(Tensor, lambda t: t.to(device, non_blocking=non_blocking), tree)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def batch_size(inputs: Any) -> int:
    return max(1, next((len(tensor) for tensor in tensors_in(inputs) if tensor.ndim), 1))


def samples(tree: Any, size: int, start: int, stop: int) -> Any:
    """Samples `start` to `stop` of every tensor whose first axis has the batch's `size`."""
    return tree_map_only(Tensor, lambda t: t[start:stop] if t.ndim and len(t) == size else t, tree)


def leaves_of(*roots: Tensor) -> list[Tensor]:
    """Every tensor that `backward` from `roots` would give a gradient."""
    leaves = [root for root in roots if root.is_leaf and root.requires_grad]
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        function = pending.pop()
        if hasattr(function, "variable"):
            leaves.append(function.variable)
        for parent, _ in function.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return list(dict.fromkeys(leaves))
