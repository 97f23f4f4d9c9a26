"""A backward pass without the C++ engine, which would ask a real GPU for its streams."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.saved import Saved
from memfit.autoscale.device import torch_private as private


def python_backward(loss: Tensor, seed: Tensor) -> None:
    """It takes the nodes in the engine's order, and frees what they saved as the engine does.

    So the meter sees the plain step's memory.
    """
    root = torch.autograd.graph.get_gradient_edge(loss)[:2]
    waiting = _readers([root[0]])
    arrived: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    ready: list[tuple[int, int, Any]] = []

    def send(edge: tuple[Any, int], gradient: Tensor | None) -> None:
        node, slot = edge
        if gradient is not None:
            shape, dtype, device = private.expected_gradients(node)[slot]
            gradient = gradient.sum_to_size(shape).to(device, dtype)
            earlier = arrived[node].get(slot)
            arrived[node][slot] = gradient if earlier is None else earlier + gradient
        waiting[node] -= 1
        if not waiting[node]:
            heapq.heappush(ready, (-private.creation_order(node), id(node), node))

    with torch.no_grad(), torch.utils.checkpoint.GraphExecGroup():
        send(root, seed)
        while ready:
            node = heapq.heappop(ready)[2]
            if hasattr(node, "variable"):
                node.variable.grad = arrived.pop(node, {}).get(0)
                continue
            parents = [edge for edge in node.next_functions if edge[0] is not None]
            results = list(_gradients_from(node, arrived.pop(node, {})))
            for saved in private.packed_by(node):
                if isinstance(saved, Saved):
                    saved.clear()
            for edge in parents:
                send(edge, results.pop(0))


def _readers(roots: list[Any]) -> Counter[Any]:
    """Count how many gradients each node is sent."""
    counts, pending = Counter(roots), list(set(roots))
    while pending:
        for parent, _ in pending.pop().next_functions:
            if parent is not None:
                if parent not in counts:
                    pending.append(parent)
                counts[parent] += 1
    return counts


def _gradients_from(node: Any, arrived: dict[int, Tensor]) -> Iterator[Tensor | None]:
    """One for each parent that needs it."""
    expected = private.expected_gradients(node)
    given = [arrived.get(slot) for slot in range(len(expected))]
    if isinstance(node, torch.autograd.function.BackwardCFunction):  # Written in Python.
        given = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(given, expected, strict=True)
        ]
        results, needed = node.apply(*given), list(node.needs_input_grad)
    else:
        results, needed = node(*given), [edge[0] is not None for edge in node.next_functions]
    results = results if isinstance(results, tuple) else (results,)
    return (result for result, is_needed in zip(results, needed, strict=False) if is_needed)
