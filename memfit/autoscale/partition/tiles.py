"""Proves that a prediction can be made tile by tile, and builds the graph of one tile.

It can if every operator is local and treats all positions alike. Global pooling, GroupNorm,
attention and resizing with `align_corners=True` do not, and rule tiles out.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.device.torch_private import tree_map_only
from memfit.autoscale.ir.graph import Graph, Node, Value, values_in

_ALONG_CHANNELS = {
    "cat",
    "slice",
    "_softmax",
    "_log_softmax",
    "max",
    "argmax",
    "amax",
    "amin",
    "sum",
    "mean",
}
_ELEMENTWISE = {"bn_normalise", "_to_copy", "clone", "_prelu_kernel", "hardswish", "masked_fill"}
_WINDOWS = {
    "convolution",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool2d_with_indices",
    "max_pool3d_with_indices",
}
# How many input elements to each side a resized element can depend on.
_RESIZES = {
    "upsample_nearest2d": 0,
    "upsample_nearest3d": 0,
    "upsample_bilinear2d": 1,
    "upsample_trilinear3d": 1,
    "upsample_bicubic2d": 2,
}


class NotLocalError(Exception):
    """Tiles might not give the whole image's output."""


@dataclass(frozen=True)
class Tiling:
    """Lengths in pixels of the input, one for each spatial axis."""

    size: tuple[int, ...]
    grid: tuple[int, ...]
    """Tiles must start and end on its multiples."""
    halo: tuple[int, ...]
    """How far in from a tile's edge its output may differ from the whole image's."""
    local: frozenset[Value]

    def tile_sizes(self) -> list[tuple[int, ...]]:
        """From large to small, halving the longest side each time."""
        cores = list(self.size)
        sizes: list[tuple[int, ...]] = []
        while True:
            floors = [max(grid, halo) for grid, halo in zip(self.grid, self.halo, strict=True)]
            axes = [axis for axis, core in enumerate(cores) if core > floors[axis]]
            if not axes:
                return list(dict.fromkeys(sizes))
            axis = max(axes, key=cores.__getitem__)
            cores[axis] = max(floors[axis], _rounded_up(Fraction(cores[axis], 2), self.grid[axis]))
            sides = zip(cores, self.halo, self.size, strict=True)
            sizes.append(tuple(min(core + 2 * halo, size) for core, halo, size in sides))

    def trace_of_tile(self, trace: Trace, tile: tuple[int, ...]) -> Trace:
        """The very same operators, on one tile of one sample."""
        copies: dict[Value, Value] = {}

        def copy(value: Value) -> Value:
            if value.node is None and value not in self.local:
                return value
            if value not in copies:
                shape = value.shape
                if value in self.local:
                    lengths = zip(shape[-len(tile) :], tile, self.size, strict=True)
                    shape = (
                        1,
                        *shape[1 : -len(tile)],
                        *(n * part // whole for n, part, whole in lengths),
                    )
                copies[value] = replace(value, shape=shape, node=None, axis=None)
            return copies[value]

        def copied(arg: Any) -> Any:
            return tree_map_only(Value, copy, arg)

        graph = Graph(
            [], copied(trace.graph.inputs), trace.graph.captured, copied(trace.graph.outputs)
        )
        for node in trace.graph.nodes:
            twin = replace(node, args=copied(node.args), outputs=copied(node.outputs))
            for value in twin.results:
                value.node = twin
            if node.name in _RESIZES and node.output in self.local:
                twin.args["output_size"] = list(twin.output.shape[-len(tile) :])
            graph.nodes.append(twin)
        return replace(
            trace, graph=graph, model_inputs=copied(trace.model_inputs), result=copied(trace.result)
        )


def prove_tiling(trace: Trace) -> Tiling:
    """Raises `NotLocalError`, with the reason, where it cannot."""
    if len(trace.model_inputs) != 1 or trace.model_inputs[0].ndim not in (4, 5) or trace.writes:
        raise NotLocalError("the model does not just map one batch of images to outputs")
    image = trace.model_inputs[0]
    size = image.shape[2:]
    read = {*trace.graph.outputs, *(value for node in trace.graph.nodes for value in node.inputs)}
    reaches = {image: [Fraction(0)] * len(size)}
    for node in trace.graph.nodes:
        sources = [value for value in node.inputs if value in reaches]
        if node.random or (
            sources and node.name.endswith("with_indices") and node.results[1] in read
        ):
            raise NotLocalError(f"of {node.name}")
        if sources:
            reach = [
                max(reaches[value][axis] for value in sources) + _spread(node, sources, axis, size)
                for axis in range(len(size))
            ]
            reaches.update(dict.fromkeys(node.results, reach))
    if not all(value in reaches for value in trace.graph.outputs):
        raise NotLocalError("an output does not depend on the image")

    grid, halo = [], []
    for axis, length in enumerate(size):
        steps = (Fraction(length, value.shape[axis - len(size)]).numerator for value in reaches)
        grid.append(math.lcm(*steps))
        halo.append(
            _rounded_up(max(reaches[value][axis] for value in trace.graph.outputs), grid[-1])
        )
    return Tiling(size, tuple(grid), tuple(halo), frozenset(reaches))


def _rounded_up(length: Fraction, grid: int) -> int:
    return math.ceil(length / grid) * grid


def _spread(node: Node, sources: list[Value], axis: int, size: tuple[int, ...]) -> Fraction:
    """How many pixels of the input further the operator carries the effect of a tile's edge."""
    rank, args, x = len(size), node.args, sources[0]
    if node.output.ndim <= rank or node.output.shape[0] != x.shape[0]:
        raise NotLocalError(f"{node.name} looks at the whole image")
    before, after = (value.shape[axis - rank] for value in (x, node.output))
    pixels = Fraction(size[axis], before)

    def setting(name: str, default: int) -> int:
        values = args.get(name) or [default]
        return int(values[axis] if len(values) > 1 else values[0])

    if node.name in _WINDOWS and sources == node.inputs[:1] and x.ndim == rank + 2:
        kernel = (
            args["weight"].shape[axis - rank] if "weight" in args else setting("kernel_size", 1)
        )
        span, stride = setting("dilation", 1) * (kernel - 1), setting("stride", kernel)
        padding = setting("padding", 0)
        if args.get("transposed") and after == before * stride:
            return pixels * math.ceil(Fraction(span + padding, stride))
        if not args.get("transposed") and before == after * stride:
            return pixels * max(padding, span + 1 - stride - padding)
        raise NotLocalError(f"{node.name} does not keep to a regular grid at this size")

    if node.name in _RESIZES:
        factor = after // before
        scales = [value for key, value in args.items() if key.startswith("scales")]
        regular = (
            after == before * factor
            and factor & (factor - 1) == 0
            and scales[axis] in (None, factor)
        )
        if args.get("align_corners") or not regular:
            raise NotLocalError(
                f"{node.name} aligns corners, or does not enlarge by a power of two"
            )
        return pixels * _RESIZES[node.name]

    if node.name in _ALONG_CHANNELS and "other" not in args:
        dims = args.get("dim")
        on_channels = x.ndim == rank + 2 and dims in (1, [1], -rank - 1, [-rank - 1])
        if on_channels and len(sources) == len(node.inputs):
            return Fraction(0)
    elif node.pointwise or node.name in _ELEMENTWISE:
        operands = node.inputs if node.name != "bn_normalise" else list(values_in(args["x"]))
        if all(_is_uniform(value, node.output, rank, value in sources) for value in operands):
            return Fraction(0)
    raise NotLocalError(f"{node.name} is not known to be local")


def _is_uniform(value: Value, output: Value, rank: int, local: bool) -> bool:
    """Whether an operand follows the image's grid, or else is the same all over the batch."""
    if local:
        return (
            value.ndim == output.ndim
            and value.shape[-rank:] == output.shape[-rank:]
            and value.shape[0] == output.shape[0]
        )
    batch = value.shape[:1] if value.ndim == output.ndim else ()
    return all(length == 1 for length in (*batch, *value.shape[-rank:]))
