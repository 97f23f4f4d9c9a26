"""Losses. A mean whose divisor depends on the whole batch is lowered to a sum and a division."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import filled, reads_only_the_shape
from memfit.autoscale.ops.reductions import Mean, ReductionFactory, Sum, SumOfVectors
from memfit.autoscale.ops.rules import Split, broadcast, tensor_arguments
from memfit.autoscale.ops.spec import Outputs, define, unchanged

MEAN, SUM = 1, 2  # ATen's codes for a loss's reduction.
_REDUCTIONS: dict[int, ReductionFactory] = {MEAN: Mean, SUM: Sum}


def target_weight(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """Return what `nll_loss` divides by, which depends on the labels alone."""
    counted = target != ignore_index
    if weight is None:
        return counted.sum().to(dtype)
    return (weight[(target * counted).long()] * counted).sum().to(dtype)


def _lower_nll_loss(graph: Graph, node: Node) -> Outputs:
    """Divide by a weight that needs no logits, so the backward pass need not wait for them all."""
    if node.args["reduction"] != MEAN:
        loss, weight = unchanged(graph, node)
        return [loss, weight and graph.call(filled, weight, **weight.layout, fill=1)]
    node.args["reduction"] = SUM
    unchanged(graph, node)
    total = node.output
    labels = {key: node.args[key] for key in ("target", "weight", "ignore_index")}
    weight = graph.call(target_weight, total, **labels, dtype=total.dtype)
    return [graph.call(aten.div.Tensor, total, self=total, other=weight), weight]


def _lower_elementwise_backward(graph: Graph, node: Node) -> Outputs:
    if node.args["reduction"] == MEAN:
        grad, count = node.args["grad_output"], node.output.numel
        node.args["grad_output"] = graph.call(aten.div.Scalar, grad, self=grad, other=count)
        node.args["reduction"] = SUM
    return unchanged(graph, node)


def _nll_loss(node: Node) -> Iterator[Split]:
    if node.inputs[0].ndim > 1:
        loss = SumOfVectors if node.args["reduction"] == SUM else 0
        yield Split({"self": 0, "target": 0}, (loss, SumOfVectors))


def _nll_loss_backward(node: Node) -> Iterator[Split]:
    if node.output.ndim > 1:
        unreduced = node.args["reduction"] not in (MEAN, SUM)
        yield Split({"self": 0, "target": 0, **({"grad_output": 0} if unreduced else {})}, (0,))


def _nll_loss_bands(node: Node) -> Iterator[Split]:
    unreduced = node.args["reduction"] not in (MEAN, SUM)
    for axis in (1, 2):
        cut = {"self": axis + 1, "target": axis}
        if "grad_output" in node.args:
            yield Split(cut | ({"grad_output": axis} if unreduced else {}), (axis + 1,))
        else:
            yield Split(cut, (axis if unreduced else Sum, Sum))


def _target_weight(node: Node) -> Iterator[Split]:
    for axis in range(node.args["target"].ndim):
        yield Split({"target": axis}, (Sum,))


def _elementwise_loss(node: Node) -> Iterator[Split]:
    tensors = tensor_arguments(node)
    shape = tuple(torch.broadcast_shapes(*(value.shape for value in tensors.values())))
    reduction = None if "grad_output" in tensors else _REDUCTIONS.get(node.args["reduction"])
    for axis in range(len(shape)):
        yield Split(broadcast(tensors, shape, axis), (reduction or axis,))


def _counting(node: Node) -> workspace.Bytes:
    return node.args["target"].numel * (17 if node.args["weight"] else 9), 0


define(target_weight, splits=_target_weight, cpu_workspace=_counting, gpu_workspace=_counting)
_nll = partial(define, gpu_workspace=workspace.contiguous_copies)
_nll("nll_loss_forward nll_loss2d_forward", lower=_lower_nll_loss, splits=_nll_loss)
_nll("nll_loss_backward nll_loss2d_backward", lower=reads_only_the_shape, splits=_nll_loss_backward)
define("nll_loss2d_forward nll_loss2d_backward", bands=_nll_loss_bands)
_LOSSES = "mse_loss* smooth_l1_loss* huber_loss* soft_margin_loss* binary_cross_entropy*"
_BACKWARD = _LOSSES.replace("*", "_backward")
define(_LOSSES, splits=_elementwise_loss, gpu_workspace=workspace.first_input)
define(_BACKWARD, lower=_lower_elementwise_backward, gpu_workspace=workspace.nothing)
define(
    "binary_cross_entropy_with_logits",
    splits=_elementwise_loss,
    gpu_workspace=lambda node: (3 * node.inputs[0].nbytes, 0),
)
