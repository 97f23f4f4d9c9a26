"""Makes the copies of offloaded weights and of their gradients a part of the graph."""

from collections import defaultdict

from memfit.autoscale.device.host_tensor import loaded, offloaded
from memfit.autoscale.ir.graph import Graph, Value, map_values


def stream_weights(graph: Graph) -> None:
    """A gradient leaves as soon as it is whole. Each stage loads the weights that it reads."""
    if not (graph.on_host or graph.to_host):
        return
    nodes, graph.nodes = graph.nodes, []
    given = (value for value in (*graph.inputs, *graph.captured) if value in graph.on_host)
    loads = {value: graph.call(loaded, value, self=value) for value in given}
    leaving: dict[Value, list[int]] = defaultdict(list)
    for place in sorted(graph.to_host):
        leaving[graph.outputs[place]].append(place)
    for node in nodes:
        node.args = {key: map_values(lambda v: loads.get(v, v), a) for key, a in node.args.items()}
        graph.nodes.append(node)
        for value in filter(leaving.__contains__, node.results):
            for place in leaving[value]:
                graph.outputs[place] = graph.call(offloaded, value, self=value)
