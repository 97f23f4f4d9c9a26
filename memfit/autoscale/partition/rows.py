"""Finds the ways in which a step, and each operator in it, can be cut inside a sample."""

import math
from collections.abc import Iterator
from dataclasses import replace

from memfit.autoscale.ir.graph import Graph, Node, Value, map_values
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.ops.windows import FEW_ROWS, with_item
from memfit.autoscale.partition.partition import Banding, Partition, aligned_inputs, cut_inputs

_FEWEST_ROWS, _FEWEST_PIXELS = 2, 1024
_FEWEST_BYTES, _BANDS_OF_ANY_SIZE = 1 << 19, 8
"""Beyond so many bands, each must hold these bytes of the widest value to be worth having."""
_COARSEST = 256
"""A map with so many times fewer pixels than the image may as well exist whole."""


def banding_for(graph: Graph, batch: int, bands: int | None, samples: int) -> Banding | None:
    """Return the thinnest bands worth planning with, unless their number is given."""
    images = [node.args["input"] for node in graph.nodes if spec_of(node).is_convolution]
    images = [value for value in images or graph.model_inputs if value.ndim > 2]
    if not images:
        return None
    size = max(images, key=lambda value: math.prod(value.shape[2:])).shape[2:]
    if bands is None:
        widest = max((v.nbytes for node in graph.nodes for v in node.results), default=0) // batch
        most = min(
            size[0] // _FEWEST_ROWS,
            math.prod(size) // _FEWEST_PIXELS,
            max(_BANDS_OF_ANY_SIZE, widest // _FEWEST_BYTES),
        )
        bands = 1 << max(0, most.bit_length() - 1)
    return Banding(bands, samples, size) if bands > 1 else None


def starts_bands(banding: Banding, node: Node, value: Value, rows: int) -> bool:
    """Say whether a whole value looks like a map with rows on that axis, not a list of points."""
    if not 0 < rows == value.ndim - len(banding.size):
        return False
    sizes = (each.shape[rows:] for each in (value, *node.results) if each.ndim == value.ndim)
    smallest = math.prod(banding.size) / _COARSEST
    return spec_of(node).is_convolution or any(
        size[0] > FEW_ROWS and math.prod(size) >= smallest for size in sizes
    )


def row_splits(partition: Partition, node: Node, split: Split) -> Iterator[Split]:
    """Yield the splits into rows that can follow `split`, and agree with how the inputs are cut."""
    sample, spec = for_one_sample(node, split, partition.batch), spec_of(node)
    for rules in (spec.bands, spec.splits):
        for rows in rules(sample):
            made = [
                (value, axis, by_samples)
                for value, axis, by_samples in zip(
                    sample.outputs, rows.outputs, split.outputs, strict=True
                )
                if value and isinstance(axis, int)
            ]
            heights = {value.shape[axis] for value, axis in aligned_inputs(sample, rows)}
            heights.update(value.shape[axis] for value, axis, _ in made)
            if len(heights) != 1 or min(heights) < 2:
                continue
            if not all(isinstance(by_samples, int) for _, _, by_samples in made):
                continue
            # A band of several samples that lie along the same axis would not be one range.
            shared = any(axis == by_samples for _, axis, by_samples in made) or any(
                split.inputs.get(key) == axis for key, axis in rows.inputs.items()
            )
            agrees = (partition.rows.get(v, axis) == axis for v, axis in cut_inputs(node, rows))
            if all(agrees) and not (shared and partition.banding.samples > 1):
                yield rows


def for_one_sample(node: Node, split: Split, batch: int) -> Node:
    def shortened(value: Value, axis: object) -> Value:
        if not isinstance(axis, int):
            return value
        return replace(value, shape=tuple(with_item(value.shape, axis, value.shape[axis] // batch)))

    args = {
        key: map_values(lambda value, key=key: shortened(value, split.inputs.get(key)), arg)  # type: ignore[misc]
        for key, arg in node.args.items()
    }
    outputs = [
        v and shortened(v, axis) for v, axis in zip(node.outputs, split.outputs, strict=True)
    ]
    return replace(node, args=args, outputs=outputs)


def reach(partition: Partition, node: Node, key: str) -> float:
    """Return the halo that a band of that argument needs, as a share of the image's height."""
    split = partition.row_splits.get(node)
    if not (split and split.window and key in split.window.reads):
        return 0.0
    height, read = partition.height_of(node), partition.height(node.args[key], split.inputs[key])
    above = below = 0.0
    for row in {0, 1, height // 3, height // 2, height // 2 + 1, height - 2, height - 1} - {height}:
        start, stop = split.window.reads[key]((row, row + 1))
        start, stop = min(max(start, 0), read - 1), max(min(stop, read), 1)
        above = max(above, row / height - start / read)
        below = max(below, stop / read - (row + 1) / height)
    return above + below
