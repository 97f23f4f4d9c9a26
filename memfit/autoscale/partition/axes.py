"""Follows the batch axis through a graph, and makes every cut and every gather explicit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from memfit.autoscale.ir.graph import Graph, Node, Value, make_node, map_values, values_in
from memfit.autoscale.ops.allocation import cut, gather
from memfit.autoscale.ops.reductions import Gather
from memfit.autoscale.ops.rules import Split, tensor_arguments
from memfit.autoscale.ops.spec import spec_of


@dataclass
class Partition:
    graph: Graph
    batch: int
    local_batch: int
    """The most samples that one process runs."""
    axes: dict[Value, int] = field(default_factory=dict)
    """The values that only ever exist in pieces, each cut along this axis."""
    splits: dict[Node, Split] = field(default_factory=dict)
    """The other nodes read and write whole values only."""
    unsplit: list[Node] = field(default_factory=list)
    """Those that force a value of the batch to exist whole."""

    def is_derived(self, node: Node) -> bool:
        """A view costs nothing, so it is taken anew wherever it is read, and never stored."""
        if not node.view:
            return False
        source = node.args["self"]
        return source not in self.axes or node.output.numel >= source.numel

    def root_of(self, value: Value) -> Value:
        while value.node is not None and self.is_derived(value.node):
            value = value.node.args["self"]
        return value

    def compacted_for(self, node: Node) -> list[str]:
        """The arguments whose pieces may have gaps or another layout, unlike the whole value.

        Kernels do not check what they take to be their own results, such as LayerNorm's mean.
        """
        return [
            key
            for key, value in tensor_arguments(node).items()
            if not (node.view or node.pointwise)
            and value in self.axes
            and value.dense
            and not value.is_outermost(self.axes[value])
        ]

    def is_reduced(self, value: Value) -> bool:
        """Whether it is put together from the results of all the pieces."""
        return value.node in self.splits and value not in self.axes


def partition_graph(graph: Graph, batch: int, local_batch: int) -> Partition:
    partition = Partition(graph.copy(), batch, local_batch)
    _follow_forwards(partition)
    _follow_backwards(partition)
    _add_cuts_and_gathers(partition)
    return partition


def _cut_inputs(node: Node, split: Split | None) -> Iterator[tuple[Value, int | None]]:
    for key, arg in node.args.items():
        for value in values_in(arg):
            yield value, split.inputs.get(key) if split else None


def _possible_splits(partition: Partition, node: Node) -> Iterator[Split]:
    """Those that cut evenly, and agree with how the inputs are cut already."""
    for split in () if node.random else spec_of(node).splits(node):
        inputs = list(_cut_inputs(node, split))
        lengths = [
            value.shape[axis]
            for value, axis in (*inputs, *zip(node.outputs, split.outputs, strict=True))
            if value is not None and isinstance(axis, int)
        ]
        even = all(length and length % partition.batch == 0 for length in lengths)
        if even and all(partition.axes.get(value, axis) == axis for value, axis in inputs):
            yield split


def _apply(partition: Partition, node: Node, split: Split) -> None:
    partition.splits[node] = split
    for value, axis in zip(node.outputs, split.outputs, strict=True):
        if value is not None and isinstance(axis, int):
            partition.axes[value] = axis


def _follow_forwards(partition: Partition) -> None:
    """Split each operator that reads the batch, by the rule that cuts the most of its inputs."""
    axes, batch = partition.axes, (partition.batch,)
    batch_first = {value for value in partition.graph.inputs if value.shape[:1] == batch}
    for node in partition.graph.nodes:
        if not any(value in axes or value in batch_first for value in node.inputs):
            continue
        best, most = None, 0
        for split in _possible_splits(partition, node):
            inputs = _cut_inputs(node, split)
            matches = sum(v in axes or (v in batch_first and axis == 0) for v, axis in inputs)
            if matches > most:
                best, most = split, matches
        if best:
            _apply(partition, node, best)
        else:
            batch_first.update(value for value in node.results if value.shape[:1] == batch)


def _follow_backwards(partition: Partition) -> None:
    """Split what is only ever read in micro-batches, such as the gradient that a mean spreads."""
    wanted: dict[Value, set[int | None]] = defaultdict(set)
    for value in partition.graph.outputs:
        wanted[value].add(None)
    for node in reversed(partition.graph.nodes):
        if node not in partition.splits and len(node.outputs) == len(wanted[node.output]) == 1:
            for split in _possible_splits(partition, node):
                if split.outputs[0] in wanted[node.output]:
                    _apply(partition, node, split)
                    break
        for value, axis in _cut_inputs(node, partition.splits.get(node)):
            wanted[value].add(axis)


def _add_cuts_and_gathers(partition: Partition) -> None:
    graph = partition.graph
    converted: dict[tuple[Value, int | None], Value] = {}

    def along(axis: int | None, value: Value) -> Value:
        own = partition.axes.get(value)
        if own != axis and (value, axis) not in converted:
            node = make_node(cut if own is None else gather, {"self": value}, [value])
            if own is not None:
                _apply(partition, node, Split({"self": own}, (partial(Gather, own),)))
            elif axis is not None:
                node.view = True
                _apply(partition, node, Split({}, (axis,)))
            graph.nodes.append(node)
            converted[value, axis] = node.output
        return converted.get((value, axis), value)

    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        split = partition.splits.get(node)
        if (
            split is None
            and not node.pauses
            and any(value in partition.axes for value in node.inputs)
        ):
            partition.unsplit.append(node)
        for key, arg in node.args.items():
            node.args[key] = map_values(
                partial(along, split.inputs.get(key) if split else None), arg
            )
        graph.nodes.append(node)
    graph.outputs = [along(None, value) for value in graph.outputs]
