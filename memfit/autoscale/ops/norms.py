"""The normalisations that look at one sample at a time."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Split, by_sample
from memfit.autoscale.ops.spec import Outputs, define, unchanged


def _lower_group_norm(graph: Graph, node: Node) -> Outputs:
    """Make the inputs contiguous, since the kernels assume one dense layout without checking."""
    op = node.op

    def on_contiguous(**args: Any) -> Any:
        return op(**{k: v.contiguous() if isinstance(v, Tensor) else v for k, v in args.items()})

    node.op = on_contiguous
    return unchanged(graph, node)


def _layer_norm(node: Node) -> Iterator[Split]:
    """Cut any axis that is not normalised. RMSNorm differs only in having no mean and no bias."""
    for axis in range(node.args["input"].ndim - len(node.args["normalized_shape"])):
        if "grad_out" in node.args:
            cut = dict.fromkeys(node.args.keys() & {"grad_out", "input", "mean", "rstd"}, axis)
            yield Split(cut, (axis, *[Sum] * (len(node.outputs) - 1)))
        else:
            yield Split({"input": axis}, (axis,) * len(node.outputs))


define("native_layer_norm*", splits=_layer_norm)
if hasattr(aten, "_fused_rms_norm_backward"):  # It came with torch 2.9.
    define("_fused_rms_norm*", splits=_layer_norm, gpu_workspace=workspace.contiguous_copies)
define("native_group_norm*", lower=_lower_group_norm)
define("native_group_norm", splits=by_sample("input", 0, 0, 0, count="N"))
define(
    "native_group_norm_backward",
    splits=by_sample("grad_out input mean rstd", 0, Sum, Sum, count="N"),
)
define(
    "native_layer_norm* native_group_norm",
    cpu_workspace=lambda node: (workspace.reordered(node.args["input"]), 0),
)
define(
    "native_layer_norm* native_group_norm* _weight_norm_interface*",
    gpu_workspace=workspace.contiguous_copies,
)
