"""The kinds of rule by which an operator is computed in parts, and the rules that many share.

A split states algebra only: cut these inputs along these axes, and the outputs are the matching
pieces, or reduce to the whole. It holds whether or not the axis is the batch's, so following the
wrong axis can waste memory but cannot change a result.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.reductions import ReductionFactory


@dataclass(frozen=True)
class Split:
    inputs: dict[str, int]
    """The axis along which each argument is cut. The other arguments are passed whole."""
    outputs: tuple[int | ReductionFactory, ...]
    """For each output, the axis along which it comes out cut, or how it is reduced."""
    extent: tuple[str, int | None] | None = None
    """The argument, and the item of it, that spells out the length of the cut axis."""


class NotLocalError(Exception):
    """A part of the image might not give the same part of the output."""


SplitRule = Callable[[Node], Iterable[Split]]
ReachRule = Callable[[Node, list[Value], int, int], int]
"""Given the inputs that depend on the image, a spatial axis and their number. In input elements."""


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


def not_local(node: Node, sources: list[Value], axis: int, rank: int) -> int:
    raise NotLocalError(f"{node.name} is not known to be local")


def per_pixel(node: Node, sources: list[Value], axis: int, rank: int) -> int:
    """Each operand must follow the image's grid, or else be the same all over the batch."""
    output = node.output
    for value in node.inputs:
        batch = value.shape[:1] if value.ndim == output.ndim else ()
        if value in sources:
            uniform = (batch, value.shape[-rank:]) == (output.shape[:1], output.shape[-rank:])
        else:
            uniform = all(length == 1 for length in (*batch, *value.shape[-rank:]))
        if not uniform:
            not_local(node, sources, axis, rank)
    return 0


def along_channels(node: Node, sources: list[Value], axis: int, rank: int) -> int:
    on_channels = node.args.get("dim") in (1, [1], -rank - 1, [-rank - 1])
    if not (on_channels and sources[0].ndim == rank + 2 and len(sources) == len(node.inputs)):
        not_local(node, sources, axis, rank)
    return 0


def window(node: Node, sources: list[Value], axis: int, rank: int) -> int:
    """Of a convolution or a pooling."""
    args, x = node.args, sources[0]
    if sources != node.inputs[:1] or x.ndim != rank + 2:
        not_local(node, sources, axis, rank)

    def setting(name: str, default: int) -> int:
        values = args.get(name) or [default]
        return int(values[axis] if len(values) > 1 else values[0])

    before, after = x.shape[axis - rank], node.output.shape[axis - rank]
    kernel = args["weight"].shape[axis - rank] if "weight" in args else setting("kernel_size", 1)
    span, stride = setting("dilation", 1) * (kernel - 1), setting("stride", kernel)
    padding = setting("padding", 0)
    if args.get("transposed") and after == before * stride:
        return -(-(span + padding) // stride)
    if not args.get("transposed") and before == after * stride:
        return max(padding, span + 1 - stride - padding)
    raise NotLocalError(f"{node.name} does not keep to a regular grid at this size")
