"""Runs convolutions, and what lies between them, on channels-last feature maps.

In torch's usual layout each convolution first copies its operands into another, and then copies its
result back. Here a map is converted only where it meets an operator with no `layout` in its spec,
which so sees the layout that it was traced with.
"""

import math
from dataclasses import replace

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import Graph, Node, Value, map_values
from memfit.autoscale.ops.allocation import blank, overwritten
from memfit.autoscale.ops.cost import flops
from memfit.autoscale.ops.spec import Layout, spec_of

_MOST_CONVERTED = 0.3
"""Nothing is gained if the conversions exceed this share of the convolutions' bytes."""
_LOOP_BYTES = 128
"""A CPU's elementwise kernels take so many bytes at a time."""


def prefer_channels_last(graph: Graph, hardware: Hardware) -> None:
    """Rewrite the graph if few maps need converting, and its convolutions are thin and small."""
    for rank in hardware.channels_last_ranks:
        rewriter = Rewriter(graph, rank)
        if rewriter.pays(hardware):
            rewriter.run()


def _operands(node: Node) -> list[Value]:
    return [value for value in node.inputs if value is not node.args.get("weight")]


def _is_blank(value: Value) -> bool:
    return value.node is not None and value.node.target is blank


def _pixels(value: Value) -> int:
    return math.prod(value.shape[2:])


class Rewriter:
    """It rewrites the maps that have `rank` spatial axes."""

    def __init__(self, graph: Graph, rank: int) -> None:
        self._graph, self._order = graph, (0, *range(2, rank + 2), 1)
        self._copies: dict[Value, Value] = {}
        self._chosen = self._choose()

    def pays(self, hardware: Hardware) -> bool:
        made = {value for node in self._chosen for value in self._maps(node.results)}
        crossing = {
            value
            for node in self._graph.nodes
            for value in self._maps(_operands(node))
            if (node in self._chosen) != (value in made) and not _is_blank(value)
        }
        convolutions = [node for node in self._chosen if spec_of(node).layout is Layout.GAINS]
        maps = [v for node in convolutions for v in self._maps(_operands(node) + node.results)]
        moved = sum(value.nbytes for value in maps)
        return (
            sum(value.nbytes for value in crossing) < _MOST_CONVERTED * moved
            and sum(map(flops, convolutions)) < hardware.channels_last_below * moved
            and max(map(_pixels, maps)) <= hardware.channels_last_pixels
        )

    def run(self) -> None:
        graph = self._graph
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            if node not in self._chosen:
                graph.nodes.append(node)
                continue
            for key, arg in node.args.items():
                node.args[key] = arg if key == "weight" else map_values(self._channels_last, arg)
            if spec_of(node).layout is Layout.KEEPS_IF_DENSE:
                key, x = next(iter(node.args.items()))
                node.args[key] = x if x.dense else self._converted(x)
            if spec_of(node).layout is Layout.ELEMENTWISE:
                node.args = {k: map_values(self._vectorised, arg) for k, arg in node.args.items()}
            graph.nodes.append(node)
            for value in filter(self._needs_converting, node.results):
                copy = self._copies[value] = replace(value, order=self._order)
                node.outputs[node.outputs.index(value)] = copy
                value.node = graph.add(overwritten, [], self=copy, **value.layout)
                value.node.outputs, value.dense = [value], True
        graph.drop_unused()

    def _choose(self) -> set[Node]:
        chosen: set[Node] = set()
        for node in filter(self._can_run_channels_last, self._graph.nodes):
            maps = self._maps(_operands(node))
            starts = spec_of(node).layout is Layout.GAINS and all(map(self._needs_converting, maps))
            if starts or any(value.node in chosen for value in maps):
                chosen.add(node)
        # What leads out again, like the logits' upsampling, is better converted before than after.
        wanted: set[Value] = set()
        for node in reversed(self._graph.nodes):
            is_an_end = spec_of(node).layout in (Layout.GAINS, Layout.REDUCES)
            if not is_an_end and wanted.isdisjoint(node.results):
                chosen.discard(node)
            if node in chosen:
                wanted.update(node.inputs)
        return chosen

    def _can_run_channels_last(self, node: Node) -> bool:
        spec = spec_of(node)
        if node.random or node.args.get("memory_format") not in (None, torch.preserve_format):
            return False
        if spec.layout is None or not spec.has_channels_last_kernel(node):
            return False
        if spec.layout is Layout.REDUCES:
            return not self._maps(node.results)
        if spec.layout is Layout.ELEMENTWISE:
            return self._maps(node.results) == node.results
        images = [v for v in (*_operands(node), *node.outputs[:1]) if v and v.ndim > 2]
        return self._maps(images) == images

    def _maps(self, values: list[Value]) -> list[Value]:
        """Return the values for which the two layouts differ."""
        of_this_rank = (value for value in values if value.ndim == len(self._order))
        return [value for value in of_this_rank if value.shape[1] > 1 and _pixels(value) > 1]

    def _needs_converting(self, value: Value) -> bool:
        return bool(self._maps([value])) and value.order != self._order

    def _channels_last(self, value: Value) -> Value:
        if self._needs_converting(value) and value not in self._copies:
            self._copies[value] = self._converted(value)
        return self._copies.get(value, value)

    def _vectorised(self, value: Value) -> Value:
        """Copy a slice of a few channels, which a CPU would otherwise take one number at a time."""
        if value.dense or value.device.type != "cpu" or not self._maps([value]):
            return value
        pixel = value.shape[1] * value.dtype.itemsize
        return self._converted(value) if pixel % _LOOP_BYTES > pixel / 4 else value

    def _converted(self, value: Value) -> Value:
        like = replace(value, order=self._order, dense=True)
        if _is_blank(value):
            return self._graph.call(blank, like, **like.layout)
        return self._graph.call(overwritten, like, self=value, **like.layout)
