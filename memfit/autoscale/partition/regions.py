"""Finds the regions of a graph whose large values can be cut along an axis other than the samples.

Attention's scores are cut by heads or query rows, and a detector's heads by their proposals.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.cost import flops
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.partition.partition import Partition, cut_inputs
from memfit.autoscale.partition.rows import for_one_sample

_RANGE = 32
"""A value counts as large down to this share of the elements of the graph's largest."""
_FEWEST_ELEMENTS = 1 << 12
_FEWEST_TILES = 4
_LEAST_GAIN = 2
"""A region's own values must have so many times the elements that enter and leave it."""


@dataclass(frozen=True)
class Region:
    splits: dict[Node, Split]
    inner: set[Value]
    """These large values are made a tile at a time, again wherever they are needed."""
    units: int
    """A sample can be cut into so many parts."""
    chunk: int
    """With so many in a tile, if any, none of its values is larger than those around it."""
    widest: int
    """This is the size of the largest value that enters or leaves it."""


class Regions:
    def __init__(self, partition: Partition) -> None:
        self._partition, nodes = partition, partition.graph.nodes
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self.readers[value].append(node)
        self._ways: dict[Node, list[tuple[Split, int]]] = {}
        self._sizes = {v: self._size(v) for node in nodes for v in node.results}
        by_size = sorted(self._sizes, key=self._sizes.__getitem__, reverse=True)
        self._ranks = {value: rank for rank, value in enumerate(by_size)}

    def find(self) -> list[Region]:
        """Try the widest first. Where one cannot be cut, its part with the larger values may."""
        made = (
            n
            for v, n in self._sizes.items()
            if v.node and self._can_join(v.node) and not v.node.view
        )
        largest, regions, taken = max(made, default=0), [], set[Node]()
        least = max(largest // _RANGE, _FEWEST_ELEMENTS)
        coarse = []
        while least <= largest:
            for nodes, inner in self._components(least, taken):
                if (region := self._region(nodes, inner)) and region.chunk:
                    regions.append(region)
                    taken.update(region.splits)
                elif region:
                    coarse.append(replace(region, chunk=1))
            least *= 2
        for region in (each for each in coarse if taken.isdisjoint(each.splits)):
            regions.append(region)
            taken.update(region.splits)
        return regions

    def _size(self, value: Value) -> int:
        return value.numel // (self._partition.batch if value in self._partition.axes else 1)

    def _can_join(self, node: Node) -> bool:
        spec, partition = spec_of(node), self._partition
        if node.random or node.pauses or spec.chunked_rows or partition.loads(node):
            return False
        return bool(self._ways_of(node))

    def _ways_of(self, node: Node) -> list[tuple[Split, int]]:
        """Return the ways to cut one sample, each with the most parts that it can make."""
        if node not in self._ways:
            partition, spec, ways = self._partition, spec_of(node), []
            outer = partition.splits.get(node)
            sample = for_one_sample(node, outer, partition.batch) if outer else node
            for split in (*spec.splits(sample), *spec.tiles(sample)):
                cut = (*cut_inputs(sample, split), *zip(sample.outputs, split.outputs, strict=True))
                lengths = [v.shape[axis] for v, axis in cut if v and isinstance(axis, int)]
                if all(lengths) and (units := math.gcd(*lengths)) > 1:
                    ways.append((split, units))
            self._ways[node] = ways
        return self._ways[node]

    def _components(self, least: int, taken: set[Node]) -> Iterator[tuple[set[Node], set[Value]]]:
        """Yield the operators that values of so many elements or more connect, and those."""
        partition, seen = self._partition, set(taken)

        def is_inner(value: Value) -> bool:
            node = value.node
            if node is None or self._sizes[value] < least or node in taken:
                return False
            return not partition.is_reduced(value) and self._can_join(node) and not is_outside(node)

        def is_outside(node: Node) -> bool:
            """A view of a weight or of the batch is at hand anyway."""
            return node.view and partition.root_of(node.output).node is None

        for first in (v.node for v in self._sizes if v.node not in seen and is_inner(v)):
            assert first is not None
            nodes, inner, waiting = {first}, set(), [first]
            while waiting:
                node = waiting.pop()
                for value in filter(is_inner, (*node.inputs, *node.results)):
                    inner.add(value)
                    for other in {value.node, *self.readers[value]} - nodes - taken:
                        if other and self._can_join(other):
                            nodes.add(other)
                            waiting.append(other)
            seen |= nodes
            yield nodes, inner

    def _region(self, nodes: set[Node], large: set[Value]) -> Region | None:
        """Return the best cut along any axis of the largest value."""
        first = min(large, key=self._ranks.__getitem__)
        cuts = (self._cut(nodes, large, first, axis) for axis in range(first.ndim))
        regions = [region for cut in cuts if cut and (region := self._if_it_gains(*cut))]

        def rank(region: Region) -> tuple[float, ...]:
            ways = (way for split in region.splits.values() for way in split.outputs)
            fineness = math.inf if region.chunk else region.units
            return -region.widest, fineness, -sum(map(callable, ways))

        return max(regions, key=rank, default=None)

    def _cut(
        self, nodes: set[Node], large: set[Value], first: Value, axis: int
    ) -> tuple[dict[Node, Split], set[Value], int] | None:
        """Follow one axis through the large values. It may end at any but a heavy operator."""
        axes, splits, units, waiting = {first: axis}, dict[Node, Split](), 0, [first]
        while waiting:
            value = waiting.pop()
            for node in (value.node, *self.readers[value]):
                if node is None or node in splits or node not in nodes:
                    continue
                for split, count in self._ways_of(node):
                    ways = (
                        *cut_inputs(node, split),
                        *zip(node.outputs, split.outputs, strict=True),
                    )
                    own: list[tuple[Value, Any]] = [(v, way) for v, way in ways if v and v in large]
                    found = dict(own)
                    if all(isinstance(way, int) and axes.get(v, found[v]) == way for v, way in own):
                        waiting += [v for v in found if v not in axes]
                        axes.update(found)
                        splits[node], units = split, math.gcd(units, count)
                        break
                if node not in splits and flops(node):
                    return None
        return (splits, {v for v in axes if v.node in splits}, units) if units > 1 else None

    def _if_it_gains(
        self, splits: dict[Node, Split], inner: set[Value], units: int
    ) -> Region | None:
        partition, outputs = self._partition, set(self._partition.graph.outputs)
        around = {partition.root_of(v) for node in splits for v in node.inputs if v not in inner}
        for value in (value for node in splits for value in node.results):
            is_read_outside = value in outputs or not splits.keys() >= set(self.readers[value])
            if is_read_outside or value not in inner:
                around.add(value)
        # Dropout's mask exists whole in any case.
        crossing = [self._size(v) for v in around if not (v.node and v.node.random)]
        own = [self._sizes[v] for v in inner - around if v.node and not v.node.view]
        if not own or sum(own) < _LEAST_GAIN * sum(crossing):
            return None
        widest = max([1, *crossing])
        tiles = max(_FEWEST_TILES, -(-max(own) // widest))
        return Region(splits, inner, units, units // tiles, widest)
