"""Follows the batch axis through a graph, and makes every cut and every gather explicit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, Value, make_node, values_in
from memfit.autoscale.ops.reductions import Gather
from memfit.autoscale.ops.rules import Split, splits_of


@dataclass
class SplitGraph:
    """In its graph, a node without a `split` reads and writes whole values only."""

    graph: Graph
    batch: int
    local_batch: int
    """The most samples that one process runs."""
    whole_outputs: dict[Value, Value]
    """For each output of the original graph, the whole value that stands for it."""
    unsplit: list[str]
    """The operators that force a value of the batch to exist whole."""


def cut(self: Tensor) -> Tensor:
    """The current micro-batch of a whole value. The executor knows which one that is."""
    raise NotImplementedError


def gather(self: Tensor) -> Tensor:
    return self


def split_graph(graph: Graph, batch: int, local_batch: int | None = None) -> SplitGraph:
    """Rewrites `graph` in place."""
    _follow_forwards(graph, batch)
    _follow_backwards(graph, batch)
    return _Rewriter(graph, batch).run(local_batch or batch)


def _cut_inputs(node: Node, split: Split | None) -> Iterator[tuple[Value, int | None]]:
    for key, arg in node.args.items():
        for value in values_in(arg):
            yield value, split.inputs.get(key) if split else None


def _even_splits(node: Node, batch: int) -> Iterator[Split]:
    for split in splits_of(node):
        outputs = zip(node.outputs, split.outputs, strict=True)
        lengths = [
            value.shape[axis]
            for value, axis in (*_cut_inputs(node, split), *outputs)
            if value is not None and isinstance(axis, int)
        ]
        if all(length and length % batch == 0 for length in lengths):
            yield split


def _apply(node: Node, split: Split) -> None:
    node.split = split
    for value, axis in zip(node.outputs, split.outputs, strict=True):
        if value is not None and isinstance(axis, int):
            value.axis = axis


def _follow_forwards(graph: Graph, batch: int) -> None:
    """Split each operator that reads the batch, if a rule agrees with how its inputs are cut."""
    batch_first = {value for value in graph.inputs if value.shape[:1] == (batch,)}
    for node in graph.nodes:
        if not any(value.axis is not None or value in batch_first for value in node.inputs):
            continue
        best, most = None, 0
        for split in _even_splits(node, batch):
            inputs = list(_cut_inputs(node, split))
            if all(value.axis in (None, axis) for value, axis in inputs):
                matches = sum(
                    v.axis is not None or (v in batch_first and a == 0) for v, a in inputs
                )
                if matches > most:
                    best, most = split, matches
        if best:
            _apply(node, best)
        else:
            batch_first.update(value for value in node.results if value.shape[:1] == (batch,))


def _follow_backwards(graph: Graph, batch: int) -> None:
    """Split what is only ever read in micro-batches, such as the gradient that a mean spreads."""
    wanted: dict[Value, set[int | None]] = defaultdict(set)
    for value in graph.outputs:
        wanted[value].add(None)
    for node in reversed(graph.nodes):
        if node.split is None and len(node.outputs) == 1 and len(wanted[node.output]) == 1:
            for split in _even_splits(node, batch):
                agrees = all(value.axis in (None, axis) for value, axis in _cut_inputs(node, split))
                if agrees and split.outputs[0] in wanted[node.output]:
                    _apply(node, split)
                    break
        for value, axis in _cut_inputs(node, node.split):
            wanted[value].add(axis)


class _Rewriter:
    def __init__(self, graph: Graph, batch: int) -> None:
        self._graph = graph
        self._batch = batch
        self._nodes: list[Node] = []
        self._converted: dict[tuple[Value, int | None], Value] = {}

    def run(self, local_batch: int) -> SplitGraph:
        unsplit = []
        for node in self._graph.nodes:
            if node.split is None and any(value.axis is not None for value in node.inputs):
                unsplit.append(node.name)
            axes = node.split.inputs if node.split else {}
            node.args = {key: self._convert(arg, axes.get(key)) for key, arg in node.args.items()}
            self._nodes.append(node)
        outputs = {value: self._convert(value, None) for value in self._graph.outputs}
        self._graph.nodes, self._graph.outputs = self._nodes, list(outputs.values())
        return SplitGraph(
            self._graph, self._batch, local_batch, outputs, list(dict.fromkeys(unsplit))
        )

    def _convert(self, arg: Any, axis: int | None) -> Any:
        if isinstance(arg, list | tuple) and any(values_in(arg)):
            return [self._convert(item, axis) for item in arg]
        if not isinstance(arg, Value) or arg.axis == axis:
            return arg
        if (arg, axis) not in self._converted:
            if axis is None:
                assert arg.axis is not None
                node = make_node(gather, {"self": arg}, [arg])
                _apply(node, Split({"self": arg.axis}, (partial(Gather, arg.axis),)))
            else:
                assert arg.axis is None
                node = make_node(cut, {"self": arg}, [arg])
                node.view = True
                _apply(node, Split({}, (axis,)))
            self._nodes.append(node)
            self._converted[arg, axis] = node.output
        return self._converted[arg, axis]
