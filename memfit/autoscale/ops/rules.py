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
"""A range of rows is given by its first row and the one after its last."""


@dataclass(frozen=True)
class Window:
    """How an operator computes some rows of its result from other rows of its inputs."""

    reads: Mapping[str, Callable[[Rows], Rows]]
    """For an argument, this maps the result's rows to those it reads. Outside rows are zeros."""
    run: Callable[[Callable[..., Any], dict[str, Any], Rows], Any]
    """`run(op, args, rows)` computes those rows of the result from the rows that were read."""
    workspace: int = 0
    """`run` needs so many further bytes for a whole sample, and a band needs its share."""


@dataclass(frozen=True)
class Split:
    """One way to compute an operator in pieces."""

    inputs: dict[str, int]
    """Each of these arguments is cut along its axis. The others are passed whole."""
    outputs: tuple[int | ReductionFactory, ...]
    """Each output comes out cut along an axis, or is reduced over the pieces."""
    extent: tuple[str, int | None] | None = None
    """This argument, or this item of it, states the cut axis's length and is set per piece."""
    window: Window | None = None


SplitRule = Callable[[Node], Iterable[Split]]


def tensor_arguments(node: Node) -> dict[str, Value]:
    return {key: arg for key, arg in node.args.items() if isinstance(arg, Value)}


def named_axes(dims: Any, ndim: int) -> set[int]:
    """Return the axes that a `dim` argument names. None or an empty list names them all."""
    dims = [dims] if isinstance(dims, int) else dims
    return {dim % max(ndim, 1) for dim in dims} if dims else set(range(ndim))


def alike(node: Node, axis: int, extent: tuple[str, int | None] | None = None) -> Split:
    """Return the split that cuts every tensor argument and every output along `axis`."""
    tensors = [k for k, v in node.args.items() if isinstance(v, Value) or k == "tensors"]
    return Split(dict.fromkeys(tensors, axis), (axis,) * len(node.outputs), extent)


def broadcast(tensors: dict[str, Value], shape: tuple[int, ...], axis: int) -> dict[str, int]:
    """Return the operands that are not broadcast along the result's `axis`, each with its own."""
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
    """Return the rule for a layer whose arguments named in `cut` have the batch axis first."""
    split = Split(dict.fromkeys(cut.split(), 0), outputs, (count, None) if count else None)
    return lambda node: [split]


def by_row(cut: str, *outputs: ReductionFactory | None) -> SplitRule:
    """Return the bands of a layer that treats all pixels alike. None marks an output map."""

    def rule(node: Node) -> Iterator[Split]:
        for axis in range(2, node.inputs[0].ndim):
            yield Split(dict.fromkeys(cut.split(), axis), tuple(out or axis for out in outputs))

    return rule
