"""Makes one call of many small ones, such as all the BatchNorm layers' updates."""

from collections.abc import Hashable

from memfit.autoscale.ir.graph import Graph, Node, Value, make_node
from memfit.autoscale.ops.spec import spec_of


def join_calls(graph: Graph) -> Graph:
    """None is moved past a pause, as inputs may only come to exist there."""
    graph = graph.copy()
    nodes, graph.nodes, start = graph.nodes, [], 0
    for stop in [*(at + 1 for at, node in enumerate(nodes) if node.pauses), len(nodes)]:
        graph.nodes += _Joiner(nodes[start:stop]).ordered()
        start = stop
    return graph


def _kind(node: Node) -> Hashable:
    return node.target, node.output.device, node.output.dtype


class _Joiner:
    """A call waits until its result is needed, and then takes along all that can run by then."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._waiting = {node: None for node in nodes if spec_of(node).joins}
        self._unmade = {value for node in nodes for value in node.results}
        self._ordered: list[Node] = []

    def ordered(self) -> list[Node]:
        for node in self._nodes:
            if node.pauses:
                self._finish()
            if not spec_of(node).joins:
                self._provide(node.inputs)
                self._append(node)
        self._finish()
        return self._ordered

    def _finish(self) -> None:
        self._provide([node.output for node in self._waiting])

    def _provide(self, values: list[Value]) -> None:
        for value in values:
            if value.node is not None and value.node in self._waiting:
                self._provide(value.node.inputs)
                self._join(_kind(value.node))

    def _join(self, kind: Hashable) -> None:
        alike = [node for node in self._waiting if _kind(node) == kind]
        ready = [node for node in alike if self._unmade.isdisjoint(node.inputs)]
        args = {key: [item for node in ready for item in node.args[key]] for key in ready[0].args}
        joined = make_node(ready[0].op, args, [])
        for node in ready:
            del self._waiting[node]
            joined.outputs += node.outputs
        for value in joined.results:
            value.node = joined
        self._append(joined)

    def _append(self, node: Node) -> None:
        self._ordered.append(node)
        self._unmade.difference_update(node.results)
