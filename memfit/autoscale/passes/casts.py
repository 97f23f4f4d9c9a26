"""Spares maps their detours through a wider type, and changes no value.

A GPU's autocast resizes in float32. So a decoder widens a map, resizes it, joins it to others, and
narrows the result again for the next convolution. The gradient goes back the same way.
"""

from collections import defaultdict

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import Graph, Node, Value, aten, map_values
from memfit.autoscale.ops import cost

_RESIZES = aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_nearest2d
_RESIZES_BACK = aten.upsample_bilinear2d_backward, aten.upsample_trilinear3d_backward


def skip_wide_detours(graph: Graph, hardware: Hardware) -> float:
    """Return the seconds that this saves."""
    if not any(_is_cast(node) and _widens(node) for node in graph.nodes):
        return 0.0
    before = sum(cost.seconds(node, hardware) for node in graph.nodes)
    _slice_before_widening(graph)
    _Narrowing(graph, hardware).run()
    graph.drop_unused()
    return before - sum(cost.seconds(node, hardware) for node in graph.nodes)


def _is_cast(node: Node) -> bool:
    if node.target is not aten._to_copy:
        return False
    x, y = node.args["self"], node.output
    are_floats = x.dtype.is_floating_point and y.dtype.is_floating_point
    return bool(are_floats and (x.device, x.order) == (y.device, y.order))


def _widens(cast: Node) -> bool:
    return bool(cast.args["self"].dtype.itemsize < cast.output.dtype.itemsize)


def _readers(graph: Graph) -> dict[Value, list[Node | None]]:
    """None stands for the caller, who reads the outputs."""
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for node in (*graph.nodes, None):
        for value in node.inputs if node else graph.outputs:
            readers[value].append(node)
    return readers


def _slice_before_widening(graph: Graph) -> None:
    readers, nodes, graph.nodes = _readers(graph), graph.nodes, []
    casts: dict[Node, Node] = {}
    for node in nodes:
        if _is_cast(node) and _widens(node) and node.args["self"].dense:
            slices = [each for each in readers[node.output] if each and each.target is aten.slice]
            are_parts = sum(each.output.numel for each in slices) <= node.output.numel
            if are_parts and slices == readers[node.output]:
                casts |= dict.fromkeys(slices, node)
        if cast := casts.get(node):
            source, wide = cast.args["self"], node.output
            narrow = graph.call(node.op, wide, **node.args | {"self": source})
            narrow.dtype, wide.dense = source.dtype, True
            wide.node = graph.add(cast.op, [], **cast.args | {"self": narrow})
            wide.node.outputs = [wide]
        else:
            graph.nodes.append(node)


class _Narrowing:
    """Makes what each narrowing cast yields from narrow values, where there are some."""

    def __init__(self, graph: Graph, hardware: Hardware) -> None:
        self._graph, self._hardware, self._readers = graph, hardware, _readers(graph)

    def run(self) -> None:
        graph, replaced = self._graph, dict[Value, Value]()
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            if not replaced.keys().isdisjoint(node.inputs):
                args = node.args.items()
                node.args = {k: map_values(lambda v: replaced.get(v, v), arg) for k, arg in args}
            if _is_cast(node) and (narrow := self._narrow(node.args["self"], node)):
                node.args["self"] = narrow
                if narrow.dense and None not in self._readers[node.output]:
                    replaced[node.output] = narrow
            graph.nodes.append(node)

    def _narrow(self, wide: Value, cast: Node) -> Value | None:
        node, dtype = wide.node, cast.output.dtype
        if node is None or wide.dtype.itemsize <= dtype.itemsize:
            return None
        if source := _widened(wide, cast):
            return source
        if len(self._readers[wide]) != 1:
            return None
        like = wide.like(dtype=dtype)
        if node.target is aten.cat:
            parts = node.args["tensors"]
            if not all(part.dense and part.dtype.is_floating_point for part in parts):
                return None
            found = [part if part.dtype == dtype else self._narrow(part, cast) for part in parts]
            if not any(found):
                return None
            narrow = [
                each if each and each.dense else self._cast(each or part, cast)
                for each, part in zip(found, parts, strict=True)
            ]
            return self._graph.call(node.op, like, **node.args | {"tensors": narrow})
        if node.target not in _RESIZES + _RESIZES_BACK:
            return None
        source = _widened(node.inputs[0], cast)
        is_scaled = any(value for key, value in node.args.items() if key.startswith("scales"))
        if source and (source.shape, source.order) == (wide.shape, wide.order) and not is_scaled:
            return source
        # The kernels of the backward pass add up in their output's type, and so stay wide.
        rounds_once = self._hardware.resizes_round_once and dtype.itemsize == 2
        rounds_once &= wide.dtype.itemsize == 4 and wide.device.type != "cpu"
        if source and source.dense and rounds_once and node.target in _RESIZES:
            return self._graph.call(node.op, like, **node.args | {"self": source})
        return None

    def _cast(self, value: Value, cast: Node) -> Value:
        dtype = cast.output.dtype
        return self._graph.call(cast.op, value.like(dtype=dtype), self=value, dtype=dtype)


def _widened(wide: Value, cast: Node) -> Value | None:
    """Return the value of the cast's type of which this one is a copy, if there is one."""
    source = wide.node.args["self"] if wide.node and _is_cast(wide.node) else None
    return source if source and source.dtype == cast.output.dtype else None
