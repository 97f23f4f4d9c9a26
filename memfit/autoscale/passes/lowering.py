"""Decomposes the operators that could not otherwise be cut into bands."""

from memfit.autoscale.ir.graph import Graph, Node, Number, Value, map_values
from memfit.autoscale.ops.spec import spec_of


def sliding_bounds(node: Node) -> dict[str, Number]:
    """Return the bounds of a slice that moves from step to step."""
    return {key: arg for key, arg in node.args.items() if type(arg) is Number and arg.on_fixing}


def lower_for_bands(graph: Graph) -> None:
    nodes, graph.nodes = graph.nodes, []
    replaced: dict[Value, Value] = {}

    def latest(value: Value) -> Value:
        return replaced.get(value, value)

    for node in nodes:
        node.args = {key: map_values(latest, arg) for key, arg in node.args.items()}
        # Which rows a band reads depends on them.
        node.args |= {key: bound.value for key, bound in sliding_bounds(node).items()}
        first = len(graph.nodes)
        lowered = spec_of(node).lower_for_bands(graph, node)
        replaced.update(
            {old: new for old, new in zip(node.outputs, lowered, strict=True) if old and new}
        )
        for part in graph.nodes[first:]:
            part.place = node.place
    graph.outputs = list(map(latest, graph.outputs))
    graph.drop_unused()
