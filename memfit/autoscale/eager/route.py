"""Runs the user's code as it is: the plain step, with recompute and offload if need be."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.device.torch_private import gradient_hooks_muted, tree_flatten, tree_unflatten
from memfit.autoscale.eager.recompute import recomputed
from memfit.autoscale.eager.saved_tensors import offloading_saved_tensors
from memfit.autoscale.runtime.stores import Store
from memfit.autoscale.state.step import Outcome, Step, batch_size, leaves_of, samples, tensors_in


@dataclass
class EagerRoute:
    """Buffers change as the code runs. Gradients come back in the outcome."""

    step: Step
    segments: Sequence[nn.Module] = ()
    """The modules to recompute."""
    store: Store | None = None
    micro_batch: int | None = None
    """Plain accumulation, which is not exact for a model or loss that looks across samples."""
    on_offload: Callable[[Tensor, object], None] | None = None
    quiet: bool = False
    """Keep gradient hooks from firing."""

    def run(self, inputs: Any, targets: Any, scale: float) -> Outcome:
        size = batch_size(inputs)
        micro = self.micro_batch or size
        earlier: dict[Tensor, Tensor | None] = {}
        results, shares = [], []
        try:
            for start in range(0, size, micro):
                stop = min(start + micro, size)
                batch = inputs, targets
                x, y = batch if micro >= size else samples(batch, size, start, stop)
                shares.append((stop - start) / size)
                results.append(self._run(x, y, scale * shares[-1], earlier))
            gradients = [(leaf, leaf.grad) for leaf in earlier if leaf.grad is not None]
        finally:
            if self.store:
                self.store.flush()
            for leaf, gradient in earlier.items():
                leaf.grad = gradient
        return Outcome(_merged(results, shares), gradients, hooks_ran=True)

    def _run(self, inputs: Any, targets: Any, scale: float, earlier: dict[Tensor, Any]) -> Any:
        step = self.step
        if step.loss_fn is None:
            with torch.no_grad():
                return step.predict(inputs)
        with ExitStack() as stack:
            stack.enter_context(recomputed(self.segments, step.device))
            if self.store:
                resident = [
                    *step.model.parameters(),
                    *step.model.buffers(),
                    *tensors_in((inputs, targets)),
                ]
                stack.enter_context(offloading_saved_tensors(self.store, resident, self.on_offload))
            loss, extras = step.loss(step.forward(inputs), targets)
        # A reentrant checkpoint in the model hides its weights from the autograd graph.
        leaves = [*leaves_of(loss), *(p for p in step.model.parameters() if p.requires_grad)]
        for leaf in leaves:
            if leaf not in earlier:
                earlier[leaf], leaf.grad = leaf.grad, None
        with gradient_hooks_muted(leaves if self.quiet else ()):
            torch.autograd.backward(loss if scale == 1 else loss * scale)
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
