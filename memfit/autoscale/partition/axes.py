"""Follows the samples and their rows through a graph, and makes each cut and gather explicit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from memfit.autoscale.ir.graph import Graph, Node, Value, make_node, map_values, values_in
from memfit.autoscale.ops.allocation import cut, gather
from memfit.autoscale.ops.reductions import Gather
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.partition.partition import Banding, Partition, cut_inputs
from memfit.autoscale.partition.rows import row_splits, starts_bands

_Way = tuple[Split, Split | None]
"""A split into samples, and with bands also one into rows."""
_Axes = tuple[int | None, int | None]


def partition_graph(
    graph: Graph,
    batch: int,
    local_batch: int,
    banding: Banding | None = None,
    training: bool = True,
) -> Partition:
    """Add the cuts to `graph` itself. With bands, an operator is cut both ways or not at all."""
    partition = Partition(graph, batch, local_batch, banding or Banding(), training)
    _follow_forwards(partition)
    _follow_backwards(partition)
    _add_cuts_and_gathers(partition)
    return partition


def _ways(partition: Partition, node: Node) -> Iterator[_Way]:
    """Yield the splits that cut evenly, and agree with how the inputs are cut already."""
    for split in () if node.random else spec_of(node).splits(node):
        inputs = cut_inputs(node, split)
        lengths = [
            value.shape[axis]
            for value, axis in (*inputs, *zip(node.outputs, split.outputs, strict=True))
            if value is not None and isinstance(axis, int)
        ]
        even = all(length and length % partition.batch == 0 for length in lengths)
        if even and all(partition.axes.get(value, axis) == axis for value, axis in inputs):
            if partition.banding.bands == 1:
                yield split, None
            else:
                yield from ((split, rows) for rows in row_splits(partition, node, split))


def _inputs(node: Node, split: Split | None, rows: Split | None) -> list[tuple[Value, _Axes]]:
    """Return each input with the axes of its samples and of its rows."""
    by_samples, by_rows = split.inputs if split else {}, rows.inputs if rows else {}
    arguments = ((key, value) for key, arg in node.args.items() for value in values_in(arg))
    return [(value, (by_samples.get(key), by_rows.get(key))) for key, value in arguments]


def _apply(partition: Partition, node: Node, split: Split, rows: Split | None = None) -> None:
    outputs = list(split.outputs)
    for position, (value, axis) in enumerate(zip(node.outputs, split.outputs, strict=True)):
        if value is None or not isinstance(axis, int):
            continue
        along = rows.outputs[position] if rows else None
        if callable(along):  # Reduced for each sample, as a global pool is.
            outputs[position] = partial(Gather, axis)
            continue
        partition.axes[value] = axis
        if along is not None:
            partition.rows[value] = along
    partition.splits[node] = replace(split, outputs=tuple(outputs)) if rows else split
    if rows:
        partition.row_splits[node] = rows


def _follow_forwards(partition: Partition) -> None:
    """Split each operator that reads the batch, by the rule that cuts the most of its inputs."""
    axes, banding = partition.axes, partition.banding
    wholes = set(partition.graph.inputs)

    def starts(node: Node, value: Value, axis: int | None, rows: int | None) -> bool:
        """Say whether these axes look like the samples and rows of a whole value of the batch."""
        if value not in wholes or axis != 0 or value.shape[0] != partition.batch:
            return False
        if banding.bands == 1:
            return True
        return not node.view and rows is not None and starts_bands(banding, node, value, rows)

    for node in partition.graph.nodes:
        if not any(value in axes or value in wholes for value in node.inputs):
            continue
        best, most = None, 0
        for way in _ways(partition, node):
            matches = sum(v in axes or starts(node, v, *along) for v, along in _inputs(node, *way))
            if matches > most:
                best, most = way, matches
        if best:
            _apply(partition, node, *best)
        pairs = zip(node.outputs, best[0].outputs if best else [0] * len(node.outputs), strict=True)
        wholes.update(v for v, axis in pairs if v and v not in axes and isinstance(axis, int))


def _follow_backwards(partition: Partition) -> None:
    """Split what is only ever read in pieces, such as the gradient that a mean spreads."""
    wanted: dict[Value, set[tuple[object, object]]] = defaultdict(set)
    for value in partition.graph.outputs:
        wanted[value].add((None, None))
    for node in reversed(partition.graph.nodes):
        if node not in partition.splits and len(node.results) == len(wanted[node.output]) == 1:
            position = node.outputs.index(node.output)
            for split, rows in _ways(partition, node):
                axes = split.outputs[position], rows and rows.outputs[position]
                if axes in wanted[node.output]:
                    _apply(partition, node, split, rows)
                    break
        way = partition.splits.get(node), partition.row_splits.get(node)
        for value, along in _inputs(node, *way):
            wanted[value].add(along)


def _add_cuts_and_gathers(partition: Partition) -> None:
    """Convert between whole values and pieces. A cut takes samples, and its readers take rows."""
    graph = partition.graph
    converted: dict[tuple[Value, int | None], Value] = {}

    def along(axis: int | None, value: Value) -> Value:
        own, rows = partition.axes.get(value), partition.rows.get(value)
        if own != axis and (value, axis) not in converted:
            node = make_node(cut if own is None else gather, {"self": value}, [value])
            if own is not None:
                by_rows = None if rows is None else Split({"self": rows}, (rows,))
                _apply(partition, node, Split({"self": own}, (partial(Gather, own),)), by_rows)
            elif axis is not None:
                node.view = True
                _apply(partition, node, Split({}, (axis,)))
            graph.nodes.append(node)
            converted[value, axis] = node.output
        return converted.get((value, axis), value)

    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        split = partition.splits.get(node)
        if not (split or node.pauses) and any(value in partition.axes for value in node.inputs):
            partition.unsplit.append(node)
        axes = split.inputs if split else {}
        for key, arg in node.args.items():
            if values_in(arg):
                node.args[key] = map_values(partial(along, axes.get(key)), arg)
        graph.nodes.append(node)
    graph.outputs = [along(None, value) for value in graph.outputs]
