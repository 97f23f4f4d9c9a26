"""Elementwise operators. Those that torch tags as pointwise need no entry."""

from memfit.autoscale.ir.graph import Graph, Node
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import keeping
from memfit.autoscale.ops.rules import elementwise
from memfit.autoscale.ops.spec import Layout, Outputs, define


def _log_sigmoid(graph: Graph, node: Node) -> Outputs:
    """Drop the second output on a GPU, whose kernel leaves it empty."""
    return keeping(graph, node, 2 if node.results[1].numel else 1)


define(
    "_to_copy clone where masked_fill native_dropout_backward floor_divide _prelu_kernel*",
    "elu* gelu* hardsigmoid* hardswish* hardtanh* leaky_relu* mish* silu* softplus* threshold*",
    "log_sigmoid_forward log_sigmoid_backward",
    splits=elementwise,
    takes_any_numbers=True,
    gpu_workspace=workspace.nothing,
)
define("threshold_backward leaky_relu* hardtanh*", layout=Layout.ELEMENTWISE)
define("_to_copy", gpu_workspace=workspace.dense_copies)
define("log_sigmoid_forward", lower=_log_sigmoid)
