"""`torch.autograd.grad` without the C++ engine, which would ask a real card for its streams."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memfit.autoscale.device import torch_private as private


class PythonBackward(TorchFunctionMode):
    """It takes the nodes in the engine's order, and frees what they saved as the engine does.

    So a meter sees the plain step's memory.
    """

    def __enter__(self) -> Self:
        self._unpacked: list[list[Tensor]] = []
        self._hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], self._unpack)
        self._hooks.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._hooks.__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad and isinstance(args[0][0], private.FakeTensor):
            with torch.no_grad(), torch.utils.checkpoint.GraphExecGroup():
                return self._grad(args[0], args[1], kwargs["grad_outputs"])
        return func(*args, **(kwargs or {}))

    def _unpack(self, box: list[Tensor]) -> Tensor:
        self._unpacked.append(box)
        return box[0]

    def _grad(
        self, roots: Sequence[Tensor], leaves: Sequence[Tensor], seeds: Sequence[Tensor]
    ) -> list[Tensor | None]:
        edges = [torch.autograd.graph.get_gradient_edge(root)[:2] for root in roots]
        waiting = _readers([node for node, _ in edges])
        arrived: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        ready: list[tuple[int, int, Any]] = []
        found = {}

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

        for edge, seed in zip(edges, seeds, strict=True):
            send(edge, seed)
        while ready:
            node = heapq.heappop(ready)[2]
            if hasattr(node, "variable"):
                found[node.variable] = arrived.pop(node, {}).get(0)
                continue
            parents = [edge for edge in node.next_functions if edge[0] is not None]
            results = list(_gradients_from(node, arrived.pop(node, {})))
            while self._unpacked:
                self._unpacked.pop().clear()
            for edge in parents:
                send(edge, results.pop(0))
        return [found.get(leaf) for leaf in leaves]


def _readers(roots: list[Any]) -> Counter[Any]:
    """How many gradients each node is sent."""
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
