"""Operators that make a tensor, and the cuts and gathers between whole values and pieces."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, Value
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.rules import Split, broadcast, tensor_arguments
from memfit.autoscale.ops.spec import Outputs, define, unchanged


def blank(
    size: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return an empty stand-in for a tensor of which only the shape and layout are read."""
    return torch.empty_permuted(size, tuple(order), dtype=dtype, device=device)


def filled(
    size: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: torch.device, fill: Any
) -> Tensor:
    return blank(size, order, dtype, device).fill_(fill)


def overwritten(
    self: Tensor,
    size: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Return a copy in that layout. This is the out-of-place variant of `copy_`."""
    return blank(size, order, dtype, device).copy_(self)


def cut(self: Tensor) -> Tensor:
    """Mark where the program takes the current micro-batch of a whole value."""
    raise NotImplementedError


def gather(self: Tensor) -> Tensor:
    """Mark where the pieces of a value are joined, which the `Gather` reduction does."""
    return self


def handed_over(values: list[Tensor], held: list[Tensor], workspace: int) -> Tensor:
    """Mark a graph break, where the program pauses and the user's code gets these values.

    Its result stands for the bytes that the user's code then holds, and is the next one's `held`.
    """
    raise NotImplementedError


def _as_measured(node: Node) -> workspace.Bytes:
    return 0, node.args["workspace"]


def blank_like(graph: Graph, like: Value) -> Value:
    return graph.call(blank, like, **like.layout)


def keeping(graph: Graph, node: Node, count: int) -> Outputs:
    """Keep the first `count` outputs. The rest hold no values to cut or reduce, and get blanks."""
    blanks = [value and blank_like(graph, value) for value in node.outputs[count:]]
    node.outputs = node.outputs[:count]
    return unchanged(graph, node) + blanks


def reads_only_the_shape(graph: Graph, node: Node) -> Outputs:
    node.args["self"] = blank_like(graph, node.args["self"])
    return unchanged(graph, node)


def _constant(graph: Graph, node: Node) -> Outputs:
    fill = node.args.get("fill_value", node.args.get("value", int("ones" in node.name)))
    return [graph.call(filled, node.output, **node.output.layout, fill=fill)]


def _copy(graph: Graph, node: Node) -> Outputs:
    source = node.args["src"]
    return [graph.call(overwritten, node.output, self=source, **node.output.layout)]


def _sized(node: Node) -> Iterator[Split]:
    tensors, shape = tensor_arguments(node), node.output.shape
    for axis in range(len(shape)):
        yield Split(broadcast(tensors, shape, axis), (axis,), ("size", axis))


define(blank, filled, overwritten, "expand", splits=_sized)
define(blank, moves_bytes=False)
define(overwritten, cpu_slowness=3)
define(blank, filled, overwritten, gather, gpu_workspace=workspace.nothing)
define(
    "empty empty_like empty_strided new_empty new_empty_strided",
    lower=lambda graph, node: [blank_like(graph, node.output)],
    makes_blank=True,
    gpu_workspace=workspace.nothing,
)
define(
    "zeros zeros_like new_zeros zero ones ones_like new_ones full full_like new_full fill",
    lower=_constant,
    makes_blank=True,
    takes_any_numbers=True,
    gpu_workspace=workspace.nothing,
)
define("scalar_tensor bernoulli", takes_any_numbers=True)
define(handed_over, cpu_workspace=_as_measured, gpu_workspace=_as_measured, moves_bytes=False)
define("copy", lower=_copy, gpu_workspace=workspace.nothing)
define(
    "empty_permuted scalar_tensor arange linspace _unsafe_view",
    "native_dropout bernoulli rand rand_like randn randn_like uniform normal",
    gpu_workspace=workspace.nothing,
)
