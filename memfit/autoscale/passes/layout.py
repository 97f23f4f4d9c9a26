"""Runs convolutions, and what lies between them, on channels-last feature maps.

In torch's usual layout each convolution first copies its operands into another, and then copies its
result back. Here a map is converted only where it meets an operator that is not listed below, which
so sees the layout that it was traced with.
"""

from dataclasses import replace
from typing import Any

import torch

from memfit.autoscale.device.hardware import is_dilated_in_groups
from memfit.autoscale.ir.graph import CHANNELS_LAST, Graph, Node, Value
from memfit.autoscale.ops import kernels

_CONVOLUTIONS = {"convolution", "convolution_backward"}
_RESAMPLING = "avg_pool2d", "max_pool2d_with_indices", "upsample_nearest2d", "upsample_bilinear2d"
_KEEP_THE_LAYOUT = {
    *("bn_normalise", "bn_input_gradient", "bn_frozen_input_gradient", "cat", "slice"),
    *_RESAMPLING,
    *(f"{name}_backward" for name in _RESAMPLING),
}
_ELEMENTWISE = {"threshold_backward", "leaky_relu_backward", "hardtanh_backward"}
_REDUCTIONS = {"bn_moments", "bn_gradient_sums", "sum", "mean"}
_MOST_CONVERTED = 0.3
"""As a share of the bytes that the convolutions read and write. Beyond it nothing is gained."""


def prefer_channels_last(graph: Graph) -> None:
    """Rewrites `graph` in place, where that pays."""
    chosen = _chosen(graph)
    made = {value for node in chosen for value in _maps(node.results)}
    crossing = {
        value
        for node in graph.nodes
        for value in _maps(_operands(node))
        if (node in chosen) != (value in made) and not _is_blank(value)
    }
    convolutions = [node for node in chosen if node.name in _CONVOLUTIONS]
    moved = sum(v.nbytes for node in convolutions for v in _maps(_operands(node) + node.results))
    if sum(value.nbytes for value in crossing) < _MOST_CONVERTED * moved:
        _Rewriter(graph).run(chosen)


def _maps(values: list[Value]) -> list[Value]:
    """Those for which the two layouts differ."""
    return [v for v in values if v.ndim == 4 and v.shape[1] > 1 and v.shape[2] * v.shape[3] > 1]


def _needs_converting(value: Value) -> bool:
    return bool(_maps([value])) and value.order != CHANNELS_LAST


def _operands(node: Node) -> list[Value]:
    return [value for value in node.inputs if value is not node.args.get("weight")]


def _is_blank(value: Value) -> bool:
    return value.node is not None and value.node.name == "blank"


def _has_a_good_kernel(node: Node) -> bool:
    """Fast, and found to agree with the usual layout's over thousands of shapes."""
    args = node.args
    if args["input"].dtype.itemsize < 4 or is_dilated_in_groups(node):
        return False
    # With other channel counts, oneDNN's strided 1 x 1 kernel gives wrong gradients or crashes.
    regular = args["input"].shape[1] % 16 == 0 and args["groups"] == 1 and not args["transposed"]
    return bool(regular or max(args["stride"]) == 1 or max(args["weight"].shape[2:]) > 1)


def _can_run_channels_last(node: Node) -> bool:
    if node.random or node.args.get("memory_format") not in (None, torch.preserve_format):
        return False
    if node.name in _CONVOLUTIONS and not _has_a_good_kernel(node):
        return False
    if node.name in _REDUCTIONS:
        return not _maps(node.results)
    if node.pointwise or node.name in _ELEMENTWISE:
        return _maps(node.results) == node.results
    images = [value for value in (*_operands(node), *node.outputs[:1]) if value and value.ndim > 1]
    return node.name in _CONVOLUTIONS | _KEEP_THE_LAYOUT and _maps(images) == images


def _chosen(graph: Graph) -> set[Node]:
    chosen: set[Node] = set()
    for node in filter(_can_run_channels_last, graph.nodes):
        maps = _maps(_operands(node))
        starts = node.name in _CONVOLUTIONS and all(map(_needs_converting, maps))
        if starts or any(value.node in chosen for value in maps):
            chosen.add(node)
    # What leads out again, like the logits' upsampling, is better converted before than after.
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.name not in _CONVOLUTIONS | _REDUCTIONS and wanted.isdisjoint(node.results):
            chosen.discard(node)
        if node in chosen:
            wanted.update(node.inputs)
    return chosen


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._twins: dict[Value, Value] = {}

    def run(self, chosen: set[Node]) -> None:
        graph = self._graph
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            if node not in chosen:
                graph.nodes.append(node)
                continue
            node.args = {
                key: arg if key == "weight" else self._twin(arg) for key, arg in node.args.items()
            }
            if node.name.startswith("upsample"):  # A slice would send it down a slow path.
                key, x = next(iter(node.args.items()))
                node.args[key] = x if x.dense else self._converted(x)
            graph.nodes.append(node)
            for value in filter(_needs_converting, node.results):
                twin = self._twins[value] = replace(value, order=CHANNELS_LAST)
                node.outputs[node.outputs.index(value)] = twin
                value.node = graph.add(kernels.overwritten, [], self=twin, **value.layout)
                value.node.outputs, value.dense = [value], True
        graph.drop_unused()

    def _twin(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return type(arg)(map(self._twin, arg))
        if not isinstance(arg, Value) or not _needs_converting(arg):
            return arg
        if arg not in self._twins:
            self._twins[arg] = self._converted(arg)
        return self._twins[arg]

    def _converted(self, value: Value) -> Value:
        like = replace(value, order=CHANNELS_LAST, dense=True)
        if _is_blank(value):
            return self._graph.call(kernels.blank, like, **like.layout)
        return self._graph.call(kernels.overwritten, like, self=value, **like.layout)
