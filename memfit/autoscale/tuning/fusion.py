"""Normalises and activates in one call, so that the value between the two never exists."""

from collections import Counter

from memfit.autoscale.graph import Graph


def fuse_activations(graph: Graph) -> None:
    readers = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    nodes = []
    for node in graph.nodes:
        source = node.args["self"].node if node.name == "relu" else None
        if source and source.name == "bn_normalise" and readers[source.output] == 1:
            source.args["rectify"], source.outputs = True, node.outputs
            node.output.node = source
        else:
            nodes.append(node)
    graph.nodes = nodes
