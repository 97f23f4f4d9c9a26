"""Proves that a prediction can be made tile by tile, and builds the graph of one tile.

It can if every operator is local and treats all positions alike. Global pooling, GroupNorm,
attention and resizing with `align_corners=True` do not, and rule tiles out.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

from memfit.autoscale.ir.graph import Graph, Value
from memfit.autoscale.ops.rules import NotLocalError
from memfit.autoscale.ops.spec import spec_of


@dataclass(frozen=True)
class Tiling:
    """Lengths in pixels of the input, one for each spatial axis."""

    image: Value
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

    def graph_of_tile(self, graph: Graph, tile: tuple[int, ...]) -> Graph:
        """The very same operators, on one tile of one sample."""
        rank, shapes = len(tile), {}
        for value in self.local:
            lengths = zip(value.shape[-rank:], tile, self.size, strict=True)
            sides = (length * part // whole for length, part, whole in lengths)
            shapes[value] = (1, *value.shape[1:-rank], *sides)
        copy = graph.copy(shapes)
        for node, twin in zip(graph.nodes, copy.nodes, strict=True):
            if node.output in self.local and "output_size" in node.args:
                twin.args["output_size"] = list(twin.output.shape[-rank:])
        return copy


def prove_tiling(graph: Graph) -> Tiling | str:
    """Or else the reason why tiles might not give the whole image's output."""
    read = {value for node in graph.nodes for value in node.inputs}
    images = [value for value in graph.model_inputs if value in read]
    if len(images) != 1 or images[0].ndim not in (4, 5) or any(n.pauses for n in graph.nodes):
        return "the model does not just map one batch of images to outputs"
    size = images[0].shape[2:]
    try:
        reaches = _reaches(graph, images[0])
    except NotLocalError as error:
        return str(error)
    if not all(value in reaches for value in graph.outputs):
        return "an output does not depend on the image"

    grid, halo = [], []
    for axis, length in enumerate(size):
        steps = (Fraction(length, value.shape[axis - len(size)]).numerator for value in reaches)
        grid.append(math.lcm(*steps))
        furthest = max(reaches[value][axis] for value in graph.outputs)
        halo.append(_rounded_up(furthest, grid[-1]))
    return Tiling(images[0], size, tuple(grid), tuple(halo), frozenset(reaches))


def _rounded_up(length: Fraction, grid: int) -> int:
    return math.ceil(length / grid) * grid


def _reaches(graph: Graph, image: Value) -> dict[Value, list[Fraction]]:
    """For each value of the image, how many of its pixels far the effect of a tile's edge goes."""
    rank = image.ndim - 2
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    reaches = {image: [Fraction(0)] * rank}
    for node in graph.nodes:
        spec, sources = spec_of(node), [value for value in node.inputs if value in reaches]
        if node.random or (sources and spec.positions and node.results[spec.positions] in read):
            raise NotLocalError(f"of {node.name}")
        if not sources:
            continue
        if node.output.ndim <= rank or node.output.shape[0] != sources[0].shape[0]:
            raise NotLocalError(f"{node.name} looks at the whole image")
        reach = []
        for axis in range(rank):
            pixels = Fraction(image.shape[axis - rank], sources[0].shape[axis - rank])
            further = pixels * spec.reach(node, sources, axis, rank)
            reach.append(max(reaches[value][axis] for value in sources) + further)
        reaches.update(dict.fromkeys(node.results, reach))
    return reaches
