"""Matrix products."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Split, broadcast
from memfit.autoscale.ops.spec import Outputs, define, unchanged


def _matrix_product(node: Node) -> Iterator[Split]:
    left = "mat1" if node.target is aten.addmm else "self"
    bias = {"self": node.args["self"]} if node.target is aten.addmm else {}
    yield Split({left: 0, **broadcast(bias, node.output.shape, 0)}, (0,))
    yield Split({"mat2": 1, **broadcast(bias, node.output.shape, 1)}, (1,))
    if not bias:
        yield Split({left: 1, "mat2": 0}, (Sum,))


def _batched_product(node: Node) -> Iterator[Split]:
    """Cut the batch of matrices, or each one by its rows, by its columns or along the sum."""
    has_bias = node.target is aten.baddbmm
    left, right = ("batch1", "batch2") if has_bias else ("self", "mat2")
    bias = {"self": node.args["self"]} if has_bias else {}
    for axis, keys in enumerate(([left, right], [left], [right])):
        yield Split(dict.fromkeys(keys, axis) | broadcast(bias, node.output.shape, axis), (axis,))
    if not has_bias:
        yield Split({left: 2, right: 1}, (Sum,))


def _in_float32(op: Callable[..., Tensor], **args: Any) -> Tensor:
    wide = {key: arg.float() if isinstance(arg, Tensor) else arg for key, arg in args.items()}
    return op(**wide).to(args["self"].dtype)


def _lower(graph: Graph, node: Node) -> Outputs:
    """On a CPU, widen 16-bit operands, as oneDNN would keep half a megabyte for each shape."""
    if node.output.device.type == "cpu" and node.output.dtype in (torch.bfloat16, torch.float16):
        node.op = partial(_in_float32, node.op)
    return unchanged(graph, node)


def _widened(node: Node) -> workspace.Bytes:
    """Count the float32 copies. That of a linear layer's weight, or of its gradient, is not cut."""
    if not isinstance(node.op, partial):
        return 0, 0
    (*_, left, right), total = node.inputs, sum(v.numel for v in (*node.inputs, node.output))
    whole = 0 if left.ndim > 2 else (node.output if left.order[0] else right).numel
    return 4 * (total - whole), 4 * whole


def _flops(node: Node) -> int:
    return 2 * node.output.numel * node.inputs[-1].shape[-2]


define("mm addmm", splits=_matrix_product, flops=_flops)
define("bmm baddbmm", splits=_batched_product, flops=_flops)
define("mm addmm bmm baddbmm", lower=_lower, cpu_workspace=_widened)
define("mm addmm bmm baddbmm mv dot vdot", gpu_workspace=workspace.dense_copies)
