"""The user's step, as every route runs it, and what running it yields."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.device.accelerator import Accelerator, accelerator_of
from memfit.autoscale.device.hardware import CPU, GPU, Hardware
from memfit.autoscale.device.memory import copies_in_background
from memfit.autoscale.device.torch_private import own_parameters, run_backward, tree_map_only
from memfit.autoscale.state.batch import map_tensors, tensors_in
from memfit.autoscale.state.shard import Shard

LossFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Step:
    model: nn.Module
    loss_fn: LossFunction | None
    """This is None for a prediction."""
    device: torch.device
    autocast: torch.dtype | None
    float32_loss: bool
    """The loss gets float32 outputs and runs outside autocast."""
    shard: Shard | None = None
    """This is set if other processes hold the rest of the batch."""
    part: int = 0
    """This tells apart the modules of a wrapped model with which a step can begin."""

    @property
    def accelerator(self) -> Accelerator | None:
        return accelerator_of(self.device)

    @property
    def ends_with_a_wait(self) -> bool:
        """Then copies of the batch to the GPU need not block. A wrapped model's step does not."""
        return not self.part

    def hardware(self, budget: int | None) -> Hardware:
        """On a GPU this may measure it, inside the budget."""
        if not self.accelerator:
            return CPU if self.device.type == "cpu" else GPU
        weights = (p.dtype for p in self.model.parameters() if p.is_floating_point())
        return self.accelerator.hardware(self.autocast or next(weights, torch.float32), budget)

    @property
    def is_real(self) -> bool:
        """False in an estimate that can compute nothing."""
        return True

    @cached_property
    def modules(self) -> list[nn.Module]:
        roots = [root for root in (self.model, self.loss_fn) if isinstance(root, nn.Module)]
        return list(dict.fromkeys(module for root in roots for module in root.modules()))

    @cached_property
    def weights(self) -> list[Tensor]:
        return list(dict.fromkeys(p for module in self.modules for p in own_parameters(module)))

    def backward(self, loss: Tensor, seed: Tensor, keep_graph: bool) -> None:
        run_backward(loss, seed, keep_graph)

    def forward(self, inputs: Any) -> Any:
        inputs = self._fetched(inputs)
        with self._autocast(self.autocast):
            if isinstance(inputs, tuple):
                return self.model(*inputs)
            return self.model(**inputs) if isinstance(inputs, dict) else self.model(inputs)

    def predict(self, inputs: Any, home: torch.device) -> Any:
        """Return the output, on the device that the inputs came from."""
        return _moved(self.forward(inputs), home)

    def loss(self, output: Any, targets: Any) -> tuple[Tensor, dict[str, Any]]:
        assert self.loss_fn is not None
        if self.float32_loss and self.loss_fn is not own_loss:
            output = map_tensors(widened, output)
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
        # A step ends by waiting for the GPU, so the caller cannot reuse the batch too early.
        return _moved(batch, self.device, copies_in_background(self.device))

    def _autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        # The cache of cast weights would outlive a trace, or a weight update inside the caller's
        # own autocast block.
        return torch.autocast(self.device.type, dtype, enabled=bool(dtype), cache_enabled=False)


@dataclass
class Outcome:
    """Holds a finished step that has not been committed yet."""

    result: Any
    """The loss and extras, or a prediction."""
    gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Leaves and their gradients, still multiplied by the loss scale."""
    writes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Buffers and their new contents."""
    loss_value: float = math.nan
    forward_is_finite: bool = True
    is_finite: bool = True
    fresh_gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Zeros for the leaves with hooks and no `.grad`, so that committing allocates nothing."""


def device_of(model: nn.Module, inputs: Any) -> torch.device:
    first = next(chain(model.parameters(), model.buffers(), tensors_in(inputs)), None)
    return torch.device("cpu") if first is None else first.device


def _moved(tree: Any, device: torch.device, non_blocking: bool = False) -> Any:
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), tree)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def own_loss(output: Any, targets: None) -> tuple[Tensor, dict[str, Any]]:
    """Find the loss in the output of a model that returns its own."""
    terms = dict(output) if isinstance(output, Mapping) else {}
    loss = terms.get("loss", getattr(output, "loss", output))
    loss = loss[0] if isinstance(loss, tuple) and loss else loss
    scalars = {k: v for k, v in terms.items() if isinstance(v, Tensor) and v.numel() == 1}
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss, {key: term for key, term in scalars.items() if key != "loss"}
    if terms and len(scalars) == len(terms):
        return reduce(operator.add, scalars.values()), scalars
    got = (
        f"a tensor of shape {tuple(loss.shape)}"
        if isinstance(loss, Tensor)
        else type(loss).__name__
    )
    raise TypeError(
        "Without a loss_fn, the model must return its loss: a scalar, an output with a `loss`, or "
        f"a dict of scalars (got {got}). Give the model its labels, or the Autoscaler a loss_fn."
    )
