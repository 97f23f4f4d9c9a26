"""Matrix products."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.torch_private import has_bf16_instructions
from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Split, broadcast
from memfit.autoscale.ops.spec import Outputs, define, unchanged

_LARGE_FLOPS = 2.5e8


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


def has_its_own_kernel(node: Node) -> bool:
    """oneDNN keeps half a megabyte for each shape of 16-bit product. Only large ones repay it."""
    is_product = node.target in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
    is_bf16 = is_product and node.output.dtype == torch.bfloat16
    is_large = is_bf16 and node.output.device.type == "cpu" and _flops(node) >= _LARGE_FLOPS
    return is_large and has_bf16_instructions()


def _lower(graph: Graph, node: Node) -> Outputs:
    """A CPU computes its other 16-bit products in float32."""
    is_narrow = node.output.dtype in (torch.bfloat16, torch.float16)
    if is_narrow and node.output.device.type == "cpu" and not has_its_own_kernel(node):
        node.op = partial(_in_float32, node.op)
    return unchanged(graph, node)


def _widened(node: Node) -> workspace.Bytes:
    """Count the operands' copies. That of a layer's weight, or of its gradient, is not cut."""
    size = 4 if isinstance(node.op, partial) else 2 * has_its_own_kernel(node)
    (*_, left, right), total = node.inputs, sum(v.numel for v in (*node.inputs, node.output))
    whole = 0 if left.ndim > 2 else (node.output if left.order[0] else right).numel
    return size * (total - whole), size * whole


def _flops(node: Node) -> int:
    return 2 * node.output.numel * node.inputs[-1].shape[-2]


define("mm addmm", splits=_matrix_product, flops=_flops)
define("bmm baddbmm", splits=_batched_product, flops=_flops)
define("mm addmm bmm baddbmm", lower=_lower, cpu_workspace=_widened)
define("mm addmm bmm baddbmm mv dot vdot", gpu_workspace=workspace.dense_copies)
