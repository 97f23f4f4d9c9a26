"""Replaces each region of large values by a few operators that work through it tile by tile.

Attention becomes one for the forward pass and one for the backward pass, which computes the scores
again. What the rest of the graph reads of a region is a *result* of it.
"""

import heapq
from collections import defaultdict
from dataclasses import replace
from functools import partial

from memfit.autoscale.ir.graph import Node, Value, make_node, map_values
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.tiles import Tiling, tiled
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.partition.regions import Region, Regions


def tile_regions(partition: Partition) -> None:
    """Rewrite the partition's own graph, unless two groups would wait for each other."""
    graph, regions = partition.graph, Regions(partition)
    places: dict[Node, int] = {node: place for place, node in enumerate(graph.nodes)}
    groups: dict[Node, int] = {}
    for region in regions.find():
        results = {
            value
            for node in region.splits
            for value in node.results
            if value in graph.outputs
            or any(
                value not in region.inner or reader not in region.splits
                for reader in regions.readers[value]
            )
        }
        for group in _groups(graph.nodes, region, results):
            made = sorted(_needed(region, group), key=places.__getitem__)
            groups[_joined(partition, region, made, group)] = places[made[-1]]
        for node in region.splits:
            del places[node]
    if ordered := _ordered(places | groups):
        graph.nodes = ordered
        for node in groups:
            _adopt(partition, node)


def _groups(nodes: list[Node], region: Region, results: set[Value]) -> list[list[Value]]:
    """Group the results. A new group begins at a graph break, or where one needs an earlier one."""
    groups: list[list[Value]] = [[]]
    waiting: set[Value] = set()
    for node in nodes:
        is_inside = node in region.splits
        own = [value for value in node.results if value in results]
        # Inside the region, a large value is at hand even if it is also a result.
        read = (v for v in node.inputs if not (is_inside and v in region.inner and v in groups[-1]))
        waits = not waiting.isdisjoint(read)
        if node.pauses or (own and waits):
            groups.append([])
            waiting, waits = set(), False
        groups[-1] += own
        waiting.update(node.results if waits else own)
    return list(filter(None, groups))


def _needed(region: Region, results: list[Value]) -> set[Node]:
    nodes, waiting = set(), list(results)
    while waiting:
        if (node := waiting.pop().node) and node not in nodes:
            nodes.add(node)
            waiting += filter(region.inner.__contains__, node.inputs)
    return nodes


def _joined(partition: Partition, region: Region, nodes: list[Node], results: list[Value]) -> Node:
    """The operators get values of their own, since a result may be an input of another group."""
    own: dict[Value, Value] = {}
    splits, by_samples = {}, {}
    for old in nodes:
        node = replace(old, outputs=[value and value.like() for value in old.outputs])
        inside = {v: own[v] for v in old.inputs if v in region.inner}
        node.args = {k: map_values(partial(_if_in, inside), arg) for k, arg in old.args.items()}
        for value, copy in zip(old.results, node.results, strict=True):
            own[value], copy.node = copy, node
        splits[node] = region.splits[old]
        if old in partition.splits:
            by_samples[node] = partition.splits[old]
    samples = partition.batch if by_samples else 1
    tiling = Tiling(splits, by_samples, samples, region.units, [own[value] for value in results])
    inputs = dict.fromkeys(v for node in nodes for v in node.inputs if v not in region.inner)
    joined = make_node(tiled, dict(inputs=list(inputs), tiling=tiling, chunk=region.chunk), [])
    joined.outputs, joined.place = list(results), nodes[0].place
    return joined


def _if_in(replaced: dict[Value, Value], value: Value) -> Value:
    return replaced.get(value, value)


def _adopt(partition: Partition, node: Node) -> None:
    ways = []
    for value in node.results:
        assert value.node is not None
        if split := partition.splits.get(value.node):
            ways.append(split.outputs[value.node.outputs.index(value)])
        value.node, value.dense = node, True
    if ways:
        partition.splits[node] = Split({}, tuple(ways))


def _ordered(places: dict[Node, int]) -> list[Node] | None:
    """Keep the order, but for the operators that must wait for a group. Return None for a cycle."""
    makers = {value: node for node in places for value in node.results}
    missing = {node: {makers[v] for v in node.inputs if v in makers} for node in places}
    readers = defaultdict(list)
    for node, sources in missing.items():
        for source in sources:
            readers[source].append(node)
    ready = sorted((place, id(node), node) for node, place in places.items() if not missing[node])
    ordered = []
    while ready:
        ordered.append(node := heapq.heappop(ready)[2])
        for reader in readers[node]:
            missing[reader].remove(node)
            if not missing[reader]:
                heapq.heappush(ready, (places[reader], id(reader), reader))
    return ordered if len(ordered) == len(places) else None
