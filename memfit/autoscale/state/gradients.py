"""A backward pass whose gradients are collected, and not yet added to `.grad`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from memfit.autoscale.device.host_tensor import placed_like
from memfit.autoscale.device.torch_private import data_of, gradient_hooks_muted, no_torch_function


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

    def add(self, loss: Tensor, backward: Callable[[], None]) -> None:
        with ExitStack() as stack:
            with no_torch_function():
                # A reentrant checkpoint hides its weights from the autograd graph.
                leaves = dict.fromkeys(
                    [
                        *(w for w in self._weights if w.requires_grad),
                        *leaves_behind(nodes_behind([loss])),
                    ]
                )
                collected = list(filter(self._collects, leaves))
                for leaf in collected:
                    if leaf not in self._earlier:
                        self._earlier[leaf], leaf.grad = leaf.grad, None
                stack.enter_context(gradient_hooks_muted(collected))
            backward()

    def __exit__(self, *error: object) -> None:
        with no_torch_function():
            for leaf, earlier in self._earlier.items():
                if leaf.grad is not None:
                    self.pairs.append((leaf, leaf.grad))
                leaf.grad = earlier


def nodes_behind(roots: Sequence[Any]) -> list[Any]:
    """Return the autograd graph that a backward pass from these tensors or edges would run."""
    edge_of = torch.autograd.graph.get_gradient_edge
    edges = (edge_of(root) if isinstance(root, Tensor) else root for root in roots if _leads(root))
    nodes = list(dict.fromkeys(edge.node for edge in edges))
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def _leads(root: Any) -> bool:
    return getattr(root, "requires_grad", True)


def leaves_behind(nodes: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]


def is_reentrant(node: Any) -> bool:
    """Such a checkpoint hides its weights from the graph, and refuses `autograd.grad`."""
    return bool(node.name() == "CheckpointFunctionBackward")


class _Delivery(torch.autograd.Function):
    """It lets go of the gradients as it hands them on, so that autograd need not copy them."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *leaves: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        gradients = [t if t is None else data_of(t) for t in ctx.gradients]
        ctx.gradients.clear()
        return None, *gradients


def deliver(leaves: list[Tensor], gradients: list[Any], engine: Callable[..., Any]) -> None:
    """Add gradients to `.grad` through autograd, so that every hook on a weight fires."""
    for index, leaf in enumerate(leaves):
        gradients[index] = None if gradients[index] is None else placed_like(leaf, gradients[index])
    if leaves:
        with torch.enable_grad():
            root = _Delivery.apply(gradients, *leaves)
        engine((root,), (torch.ones_like(root),), False, False, (), True, accumulate_grad=True)
