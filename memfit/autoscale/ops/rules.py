"""The kinds of rule by which an operator is computed in parts, and the rules that many share.

A split states algebra only: cut these inputs along these axes, and the outputs are the matching
pieces, or reduce to the whole. It holds whether or not the axis is the batch's, so following the
wrong axis can waste memory but cannot change a result.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.reductions import ReductionFactory

Rows = tuple[int, int]
"""The first of a range, and the one after its last."""


@dataclass(frozen=True)
class Window:
    """How an operator computes some rows of its result from other rows of its inputs."""

    reads: Mapping[str, Callable[[Rows], Rows]]
    """By argument. Rows beyond the border are zeros. The other cut arguments are aligned."""
    run: Callable[[Callable[..., Any], dict[str, Any], Rows], Any]
    """From the operator, its arguments with those rows, and the rows that are wanted."""
    workspace: int = 0
    """Bytes, for all the rows."""


@dataclass(frozen=True)
class Split:
    inputs: dict[str, int]
    """The axis along which each argument is cut. The other arguments are passed whole."""
    outputs: tuple[int | ReductionFactory, ...]
    """For each output, the axis along which it comes out cut, or how it is reduced."""
    extent: tuple[str, int | None] | None = None
    """The argument, and the item of it, that spells out the length of the cut axis."""
    window: Window | None = None


SplitRule = Callable[[Node], Iterable[Split]]


def tensor_arguments(node: Node) -> dict[str, Value]:
    return {key: arg for key, arg in node.args.items() if isinstance(arg, Value)}


def named_axes(dims: Any, ndim: int) -> set[int]:
    """The axes that a `dim` argument names. None or nothing means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return {dim % max(ndim, 1) for dim in dims} if dims else set(range(ndim))


def alike(node: Node, axis: int, extent: tuple[str, int | None] | None = None) -> Split:
    """Every tensor argument and every output is cut along the same axis."""
    tensors = [k for k, v in node.args.items() if isinstance(v, Value) or k == "tensors"]
    return Split(dict.fromkeys(tensors, axis), (axis,) * len(node.outputs), extent)


def broadcast(tensors: dict[str, Value], shape: tuple[int, ...], axis: int) -> dict[str, int]:
    """Of the operands of an elementwise operator, those that run along `axis` of the result."""
    cut = {}
    for key, value in tensors.items():
        own = axis - (len(shape) - value.ndim)
        if own >= 0 and value.shape[own] == shape[axis]:
            cut[key] = own
    return cut


def whole(node: Node) -> Iterable[Split]:
    return ()


def elementwise(node: Node) -> Iterator[Split]:
    shape, tensors = node.output.shape, tensor_arguments(node)
    if len(tensors) == len(node.inputs) and all(out.shape == shape for out in node.results):
        for axis in range(len(shape)):
            yield Split(broadcast(tensors, shape, axis), (axis,) * len(node.outputs))


def along_other_axes(node: Node) -> Iterator[Split]:
    shape = node.output.shape
    if any(value.ndim != len(shape) for value in node.inputs):
        return
    busy = named_axes(node.args.get("dim", node.args.get("dims")), len(shape))
    for axis in sorted(set(range(len(shape))) - busy):
        if all(value.shape[axis] == shape[axis] for value in node.inputs):
            yield alike(node, axis, ("input_sizes", axis) if "input_sizes" in node.args else None)


def by_sample(cut: str, *outputs: int | ReductionFactory, count: str | None = None) -> SplitRule:
    """For a layer, whose arguments named in `cut` have the batch first."""
    split = Split(dict.fromkeys(cut.split(), 0), outputs, (count, None) if count else None)
    return lambda node: [split]


def by_row(cut: str, *outputs: ReductionFactory | None) -> SplitRule:
    """For a layer that treats all pixels alike. None stands for an output that is a map too."""

    def rule(node: Node) -> Iterator[Split]:
        for axis in range(2, node.inputs[0].ndim):
            yield Split(dict.fromkeys(cut.split(), axis), tuple(out or axis for out in outputs))

    return rule
