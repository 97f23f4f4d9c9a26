"""Runs the user's code as it is: the plain step, or plain accumulation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.torch_private import tree_flatten, tree_unflatten
from memfit.autoscale.state.batch import batch_size, samples, tensors_in
from memfit.autoscale.state.gradients import Gradients
from memfit.autoscale.state.step import Outcome, Step


@dataclass(frozen=True)
class EagerRoute:
    """Buffers change as the code runs. Gradients come back in the outcome."""

    micro_batch: int | None = None
    """Plain accumulation, which is not exact for a model or loss that looks across samples."""

    def run(self, step: Step, inputs: Any, targets: Any, scale: float) -> Outcome:
        size = batch_size(inputs)
        micro = self.micro_batch or size
        results, shares = [], []
        with Gradients(step.weights) as gradients:
            for start in range(0, size, micro):
                stop = min(start + micro, size)
                batch = inputs, targets
                x, y = batch if micro >= size else samples(batch, size, start, stop)
                shares.append((stop - start) / size)
                results.append(_run(step, x, y, scale * shares[-1], gradients))
        return Outcome(_merged(results, shares), gradients.pairs)


def _run(step: Step, inputs: Any, targets: Any, scale: float, gradients: Gradients) -> Any:
    if step.loss_fn is None:
        home = next((tensor.device for tensor in tensors_in(inputs)), step.device)
        return step.predict(inputs, home)
    loss, extras = step.loss(step.forward(inputs), targets)
    keep = any(tensor.grad_fn for tensor in tensors_in((inputs, targets)))
    gradients.add(loss, lambda: step.backward(loss, torch.full_like(loss, scale), keep))
    return loss.detach(), extras


def _merged(results: list[Any], shares: list[float]) -> Any:
    """Single numbers are averaged over the micro-batches, and the rest joined."""
    if len(results) == 1:
        return results[0]
    flattened = [tree_flatten(result) for result in results]
    merged = []
    for parts in zip(*(leaves for leaves, _ in flattened), strict=True):
        if not isinstance(parts[0], Tensor):
            merged.append(parts[0])
        elif parts[0].ndim:
            merged.append(torch.cat(parts))
        else:
            merged.append(sum(part * share for part, share in zip(parts, shares, strict=True)))
    return tree_unflatten(merged, flattened[0][1])
