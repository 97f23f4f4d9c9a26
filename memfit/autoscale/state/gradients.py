"""A backward pass whose gradients are collected, and not yet added to `.grad`."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor

from memfit.autoscale.device.torch_private import gradient_hooks_muted, no_torch_function


class Gradients:
    """Inside the block the leaves start without gradients, and their hooks wait for the commit."""

    def __init__(
        self, weights: Iterable[Tensor], collects: Callable[[Tensor], bool] = lambda leaf: True
    ) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self._weights, self._collects = weights, collects
        self._earlier: dict[Tensor, Tensor | None] = {}

    def __enter__(self) -> Self:
        return self

    def add(self, loss: Tensor, seed: Tensor, backward: Callable[[Tensor, Tensor], None]) -> None:
        with ExitStack() as stack:
            with no_torch_function():
                # A reentrant checkpoint hides its weights from the autograd graph.
                leaves = dict.fromkeys(
                    [*(w for w in self._weights if w.requires_grad), *leaves_of(loss)]
                )
                collected = list(filter(self._collects, leaves))
                for leaf in collected:
                    if leaf not in self._earlier:
                        self._earlier[leaf], leaf.grad = leaf.grad, None
                stack.enter_context(gradient_hooks_muted(collected))
            backward(loss, seed)

    def __exit__(self, *error: object) -> None:
        with no_torch_function():
            for leaf, earlier in self._earlier.items():
                if leaf.grad is not None:
                    self.pairs.append((leaf, leaf.grad))
                leaf.grad = earlier


def leaves_of(root: Tensor) -> list[Tensor]:
    """Every tensor that `backward` from `root` would give a gradient."""
    if root.grad_fn:
        return leaves_behind([root.grad_fn])
    return [root] if root.requires_grad else []


def leaves_behind(nodes: list[Any]) -> list[Tensor]:
    leaves, pending = [], list(dict.fromkeys(nodes))
    seen = set(pending)
    while pending:
        function = pending.pop()
        if hasattr(function, "variable"):
            leaves.append(function.variable)
        for parent, _ in function.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return leaves
