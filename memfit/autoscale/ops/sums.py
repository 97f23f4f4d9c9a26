"""Operators that reduce along axes: sums, extremes, norms and softmax."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

import torch

from memfit.autoscale.ir.graph import Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.reductions import Mean, ReductionFactory, Sum, reduced_by
from memfit.autoscale.ops.rules import Split, along_other_axes, elementwise, named_axes
from memfit.autoscale.ops.spec import Layout, define


def _reducing(reduction: ReductionFactory | None, node: Node) -> Iterator[Split]:
    """Cut any axis that is kept, and a reduced one too if `reduction` can combine the pieces."""
    if "other" in node.args:
        yield from elementwise(node)
        return
    if node.args.get("dim") == [] and node.target in (aten.any, aten.all):  # It means "no axis".
        return
    ndim = node.inputs[0].ndim
    reduced = named_axes(node.args.get("dim"), ndim)
    for axis in range(ndim):
        if axis not in reduced:
            kept = axis if node.output.ndim == ndim else axis - sum(d < axis for d in reduced)
            yield Split({"self": axis}, (kept,) * len(node.outputs))
        elif reduction and len(node.outputs) == 1:
            yield Split({"self": axis}, (reduction,))


def _norm(node: Node) -> Iterator[Split]:
    order = node.args["ord"]
    reduction = reduced_by(partial(torch.linalg.vector_norm, ord=order))
    return _reducing(reduction if order > 0 else None, node)


def _cast_on_gpu(node: Node) -> workspace.Bytes:
    """Count the input's copy in the result's dtype. Only 16-bit floats are widened without one."""
    x, y = node.inputs[0], node.output
    widens = x.dtype.is_floating_point and y.dtype == torch.float32
    return 0 if x.dtype == y.dtype or widens else x.numel * y.dtype.itemsize, 0


def _cast_on_cpu(node: Node) -> workspace.Bytes:
    """Count the float32 copy of a 16-bit input. Only a sum over adjacent axes does without."""
    x = node.inputs[0]
    if not (x.dtype.is_floating_point and x.dtype.itemsize < 4):
        return 0, 0
    reduced = named_axes(node.args.get("dim"), x.ndim)
    runs = sum(key for key, _ in groupby(axis in reduced for axis in x.order if x.shape[axis] > 1))
    is_direct = node.target is aten.sum and node.output.dtype == x.dtype and x.dense and runs < 2
    return 0 if is_direct else 4 * x.numel, 0


def _define(names: str, reduction: ReductionFactory | None, on_gpu: workspace.Rule) -> None:
    define(names, splits=partial(_reducing, reduction), gpu_workspace=on_gpu)


_define("sum", Sum, _cast_on_gpu)
_define("mean", Mean, _cast_on_gpu)
_define("prod", None, _cast_on_gpu)
_define("count_nonzero", Sum, lambda node: (9 * node.inputs[0].numel, 0))
_define("logsumexp", reduced_by(torch.logsumexp), workspace.first_input)
_define("amax max any", reduced_by(torch.amax), workspace.nothing)
_define("amin min all", reduced_by(torch.amin), workspace.nothing)
_define("argmax argmin var std var_mean std_mean", None, workspace.nothing)
define("linalg_vector_norm", splits=_norm, gpu_workspace=workspace.nothing)
define("sum mean", layout=Layout.REDUCES, cpu_workspace=_cast_on_cpu)
define(
    "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data",
    splits=along_other_axes,
    cpu_workspace=workspace.contiguous_copies,
    gpu_workspace=workspace.contiguous_copies,
)
define("_softmax _log_softmax", cpu_slowness=2)
define("_safe_softmax", gpu_workspace=workspace.first_input)
define("cumsum", splits=along_other_axes, gpu_workspace=workspace.contiguous_copies)
