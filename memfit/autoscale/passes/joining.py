"""Joins many small calls into one, such as all the BatchNorm layers' updates."""

from collections import defaultdict
from collections.abc import Hashable

from memfit.autoscale.ir.graph import Graph, Node, Value, make_node
from memfit.autoscale.ops.spec import spec_of


def join_calls(graph: Graph) -> None:
    """No call moves past a graph break, since some inputs only come to exist there."""
    nodes, graph.nodes, start = graph.nodes, [], 0
    for stop in [*(at + 1 for at, node in enumerate(nodes) if node.pauses), len(nodes)]:
        graph.nodes += _Joiner(nodes[start:stop]).ordered()
        start = stop


def _kind(node: Node) -> Hashable:
    return node.target, node.output.device, node.output.dtype


class _Joiner:
    """Delays a joinable call until its result is needed, and joins all that are ready by then."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._waiting = {node: at for at, node in enumerate(nodes) if spec_of(node).joins}
        self._ready: dict[Hashable, list[Node]] = defaultdict(list)
        self._unmade = {value for node in nodes for value in node.results}
        self._blocked_by: dict[Value, list[Node]] = defaultdict(list)
        self._ordered: list[Node] = []
        for node in self._waiting:
            self._queue(node)

    def ordered(self) -> list[Node]:
        for node in self._nodes:
            if node.pauses:
                self._finish()
            if not spec_of(node).joins:
                self._provide(node.inputs)
                self._append(node)
        self._finish()
        return self._ordered

    def _queue(self, node: Node) -> None:
        missing = next(filter(self._unmade.__contains__, node.inputs), None)
        (self._blocked_by[missing] if missing else self._ready[_kind(node)]).append(node)

    def _finish(self) -> None:
        self._provide([node.output for node in self._waiting])

    def _provide(self, values: list[Value]) -> None:
        for value in values:
            if value.node is not None and value.node in self._waiting:
                self._provide(value.node.inputs)
                self._join(_kind(value.node))

    def _join(self, kind: Hashable) -> None:
        ready = sorted(self._ready.pop(kind), key=self._waiting.pop)
        args = {key: [item for node in ready for item in node.args[key]] for key in ready[0].args}
        joined = make_node(ready[0].op, args, [])
        joined.outputs = [value for node in ready for value in node.outputs]
        for value in joined.results:
            value.node = joined
        self._append(joined)

    def _append(self, node: Node) -> None:
        self._ordered.append(node)
        for value in node.results:
            self._unmade.remove(value)
            for blocked in self._blocked_by.pop(value, ()):
                self._queue(blocked)
