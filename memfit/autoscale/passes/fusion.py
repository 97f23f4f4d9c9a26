"""Fuses a ReLU with its neighbours, so that a large value need not exist or need not be kept."""

from collections import Counter

from memfit.autoscale.ir.graph import Graph, Node, Value, aten
from memfit.autoscale.ops.batch_norm import bn_normalise

_UNPOOLING = {
    aten.max_pool2d_with_indices_backward: aten.max_pool2d_with_indices,
    aten.max_pool3d_with_indices_backward: aten.max_pool3d_with_indices,
}


def fuse_activations(graph: Graph) -> None:
    readers = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    _rectify_while_normalising(graph, readers)
    _mask_before_unpooling(graph, readers)


def _rectify_while_normalising(graph: Graph, readers: Counter[Value]) -> None:
    nodes = []
    for node in graph.nodes:
        source = node.args["self"].node if node.target is aten.relu else None
        if source and source.target is bn_normalise and readers[source.output] == 1:
            source.args["rectify"], source.outputs = True, node.outputs
            node.output.node = source
        else:
            nodes.append(node)
    graph.nodes = nodes


def _mask_before_unpooling(graph: Graph, readers: Counter[Value]) -> None:
    """Behind a max pool only the maxima get a gradient, so they can stand in for a ReLU's output.

    That output is several times their size, and only a convolution could bring it back.
    """
    masks = {
        unpool: node
        for node in graph.nodes
        if (unpool := _unpooling_into(node)) and readers[unpool.output] == 1
    }
    replaced, nodes, graph.nodes = set(masks.values()), graph.nodes, []
    for node in nodes:
        if mask := masks.get(node):
            maxima = node.args["indices"].node.output
            args = mask.args | {"grad_output": node.args["grad_output"], "self": maxima}
            node.args["grad_output"] = graph.call(mask.op, maxima, **args)
            node.outputs, mask.output.node = mask.outputs, node
        if node not in replaced:
            graph.nodes.append(node)


def _unpooling_into(mask: Node) -> Node | None:
    """If `mask` is a ReLU's backward pass, return that of the max pool which followed the ReLU."""
    if mask.target is not aten.threshold_backward:
        return None
    unpool: Node | None = mask.args["grad_output"].node
    if not unpool or unpool.target not in _UNPOOLING:
        return None
    pool, rectified = unpool.args["indices"].node, mask.args["self"]
    follows = (
        pool and pool.args.get("self") is rectified and pool.target is _UNPOOLING[unpool.target]
    )
    plain = rectified.node and rectified.node.target is aten.relu
    return unpool if follows and plain and unpool.output.order == mask.output.order else None
