"""Matrix products."""

from collections.abc import Iterator

from torch.utils.flop_counter import flop_registry

from memfit.autoscale.ir.graph import Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Split, alike, broadcast
from memfit.autoscale.ops.spec import define


def _matrix_product(node: Node) -> Iterator[Split]:
    left = "mat1" if node.target is aten.addmm else "self"
    bias = {"self": node.args["self"]} if node.target is aten.addmm else {}
    yield Split({left: 0, **broadcast(bias, node.output.shape, 0)}, (0,))
    yield Split({"mat2": 1, **broadcast(bias, node.output.shape, 1)}, (1,))
    if not bias:
        yield Split({left: 1, "mat2": 0}, (Sum,))


def _batched_product_and_sum(node: Node) -> Iterator[Split]:
    bias = broadcast({"self": node.args["self"]}, node.output.shape, 0)
    yield Split({"batch1": 0, "batch2": 0, **bias}, (0,))


def _flops(node: Node) -> int:
    return int(flop_registry[node.target](*(value.shape for value in node.inputs)))


define("mm addmm", splits=_matrix_product, flops=_flops)
define("bmm", splits=lambda node: [alike(node, 0)], flops=_flops)
define("baddbmm", splits=_batched_product_and_sum, flops=_flops)
define("mm addmm bmm baddbmm mv dot vdot", gpu_workspace=workspace.dense_copies)
