"""Rewrites of operators that hide a batch-wide reduction or a needless dependency."""

from collections.abc import Callable
from typing import Any

import torch

from memfit.autoscale.ir.graph import Graph, Node, Value
from memfit.autoscale.ops import kernels

aten = torch.ops.aten

Outputs = list[Value | None]
Lowering = Callable[[Graph, Node], Outputs]

MEAN, SUM = 1, 2  # ATen's codes for a loss's reduction.
ELEMENTWISE_LOSSES = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
# Operators that write to arguments without saying so in their schema. Their lowering returns the
# new contents after the usual outputs.
HIDDEN_WRITES = dict.fromkeys(
    ("native_batch_norm", "cudnn_batch_norm"), ("running_mean", "running_var")
)
CUDA_ATTENTION = tuple(
    f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")
)

_LOWERINGS: dict[str, Lowering] = {}


def lower(graph: Graph, node: Node) -> Outputs:
    """Append `node`, or its equivalent, to the graph and return the values of its outputs."""
    return _LOWERINGS.get(node.name, _unchanged)(graph, node)


def is_lowered(name: str) -> bool:
    return name in _LOWERINGS


def _lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        _LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def _unchanged(graph: Graph, node: Node) -> Outputs:
    graph.nodes.append(node)
    return node.outputs


def _blank(graph: Graph, like: Value) -> Value:
    return graph.call(kernels.blank, like, **like.layout)


def _cast(graph: Graph, value: Any, dtype: torch.dtype) -> Any:
    if value is None or value.dtype == dtype:
        return value
    return graph.call(aten._to_copy.default, value.like(dtype=dtype), self=value, dtype=dtype)


@_lowers("empty_like", "new_empty", "new_empty_strided", "empty", "empty_strided")
def _uninitialised(graph: Graph, node: Node) -> Outputs:
    return [_blank(graph, node.output)]


@_lowers("zeros", "zeros_like", "new_zeros", "zero", "ones", "ones_like", "new_ones")
@_lowers("full", "full_like", "new_full", "fill")
def _constant(graph: Graph, node: Node) -> Outputs:
    fill = node.args.get("fill_value", node.args.get("value", int("ones" in node.name)))
    return [graph.call(kernels.filled, node.output, **node.output.layout, fill=fill)]


@_lowers("copy")
def _copy(graph: Graph, node: Node) -> Outputs:
    source = node.args["src"]
    return [graph.call(kernels.overwritten, node.output, self=source, **node.output.layout)]


@_lowers("avg_pool2d_backward", "avg_pool3d_backward")
@_lowers("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
@_lowers("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@_lowers("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
@_lowers("nll_loss_backward", "nll_loss2d_backward")
def _reads_only_the_shape(graph: Graph, node: Node) -> Outputs:
    node.args["self"] = _blank(graph, node.args["self"])
    return _unchanged(graph, node)


@_lowers("convolution_backward")
def _convolution_backward(graph: Graph, node: Node) -> Outputs:
    wanted = node.args["output_mask"]
    node.outputs = [
        value if want else None for value, want in zip(node.outputs, wanted, strict=True)
    ]
    if not wanted[1]:
        node.args["input"] = _blank(graph, node.args["input"])
    return _unchanged(graph, node)


@_lowers("native_group_norm", "native_group_norm_backward")
def _group_norm(graph: Graph, node: Node) -> Outputs:
    node.op = kernels.on_contiguous(node.op)
    return _unchanged(graph, node)


def _keeping(graph: Graph, node: Node, count: int) -> Outputs:
    """For outputs past `count` that hold nothing, and so could be neither cut nor pooled."""
    blanks = [value and _blank(graph, value) for value in node.outputs[count:]]
    node.outputs = node.outputs[:count]
    return _unchanged(graph, node) + blanks


@_lowers("log_sigmoid_forward")
def _log_sigmoid(graph: Graph, node: Node) -> Outputs:
    """Only the CPU's kernel fills its buffer."""
    return _keeping(graph, node, 2 if node.results[1].numel else 1)


@_lowers(*CUDA_ATTENTION, *(f"{name}_backward" for name in CUDA_ATTENTION))
def _cuda_attention(graph: Graph, node: Node) -> Outputs:
    """Without dropout, the kernels neither write nor read their seeds."""
    node.op = kernels.on_attention_layouts(node.op, "efficient" in node.name)
    if node.random or node.name.endswith("backward") or node.args.get("return_debug_mask"):
        return _unchanged(graph, node)
    return _keeping(graph, node, 2 if node.args.get("compute_log_sumexp", True) else 1)


@_lowers("slice_backward")
def _slice_backward(graph: Graph, node: Node) -> Outputs:
    """Older releases of torch slice the batch axis for the colon in `x[:, 1]`."""
    grad = node.args["grad_output"]
    if grad.shape != node.output.shape:
        return _unchanged(graph, node)
    return [graph.call(kernels.overwritten, node.output, self=grad, **node.output.layout)]


@_lowers("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(graph: Graph, node: Node) -> Outputs:
    """A mean is a sum over a weight that needs no logits, so the backward pass need not wait."""
    if node.args["reduction"] != MEAN:
        loss, weight = _unchanged(graph, node)
        return [loss, weight and graph.call(kernels.filled, weight, **weight.layout, fill=1)]
    node.args["reduction"] = SUM
    _unchanged(graph, node)
    total = node.output
    labels = {key: node.args[key] for key in ("target", "weight", "ignore_index")}
    weight = graph.call(kernels.target_weight, total, **labels, dtype=total.dtype)
    return [graph.call(aten.div.Tensor, total, self=total, other=weight), weight]


@_lowers(*(f"{loss}_backward" for loss in ELEMENTWISE_LOSSES))
def _elementwise_loss_backward(graph: Graph, node: Node) -> Outputs:
    if node.args["reduction"] == MEAN:
        grad, count = node.args["grad_output"], node.output.numel
        node.args["grad_output"] = graph.call(aten.div.Scalar, grad, self=grad, other=count)
        node.args["reduction"] = SUM
    return _unchanged(graph, node)


def _channel_vector(x: Value) -> Value:
    return x.like([x.shape[1]], kernels.statistics_dtype(x.dtype))


@_lowers("native_batch_norm")
def _batch_norm(graph: Graph, node: Node) -> Outputs:
    args = node.args
    x, eps = args["input"], args["eps"]
    vector = _channel_vector(x)
    running = [args["running_mean"], args["running_var"]]
    if args["training"]:
        moments = graph.call(kernels.bn_moments, vector.like([2, *vector.shape]), x=x)
        mean, var = (
            graph.call(aten.select.int, vector, self=moments, dim=0, index=i) for i in (0, 1)
        )
        count = x.numel // x.shape[1]
        running = [
            old
            and graph.call(
                kernels.bn_running,
                old,
                running=old,
                observed=new,
                momentum=args["momentum"],
                correction=correction,
            )
            for old, new, correction in zip(
                running, (mean, var), (1, count / (count - 1)), strict=True
            )
        ]
    else:
        mean, var = (_cast(graph, value, vector.dtype) for value in running)
        running = []
    affine = {key: _cast(graph, args[key], vector.dtype) for key in ("weight", "bias")}
    y = graph.call(kernels.bn_normalise, node.output, x=x, mean=mean, var=var, **affine, eps=eps)
    return [y, mean, graph.call(kernels.bn_invstd, vector, var=var, eps=eps), *running]


@_lowers("native_batch_norm_backward")
def _batch_norm_backward(graph: Graph, node: Node) -> Outputs:
    args = node.args
    grad, x, mean, invstd = (args[key] for key in ("grad_out", "input", "save_mean", "save_invstd"))
    vector = _channel_vector(x)
    sums = graph.add(
        kernels.bn_gradient_sums, [vector] * 2, grad=grad, x=x, mean=mean, invstd=invstd
    )
    grad_weight, grad_bias = sums.results
    gain = graph.call(kernels.bn_gain, vector, invstd=invstd, weight=args["weight"])
    template = node.outputs[0] or x
    if args["train"]:
        slope, shift, ones = graph.add(
            kernels.bn_corrections,
            [vector] * 3,
            gain=gain,
            invstd=invstd,
            grad_weight=grad_weight,
            grad_bias=grad_bias,
            count=x.numel // x.shape[1],
        ).results
        grad_input = graph.call(
            kernels.bn_input_gradient,
            template,
            grad=grad,
            x=x,
            mean=mean,
            gain=gain,
            slope=slope,
            shift=shift,
            ones=ones,
        )
    else:
        grad_input = graph.call(kernels.bn_frozen_input_gradient, template, grad=grad, gain=gain)
    gradients = zip((grad_input, grad_weight, grad_bias), node.outputs, strict=True)
    return [wanted and _cast(graph, value, wanted.dtype) for value, wanted in gradients]


@_lowers("cudnn_batch_norm")
def _cudnn_batch_norm(graph: Graph, node: Node) -> Outputs:
    """It differs in two names, and in a reserve that only its own backward pass reads."""
    node.args |= {"momentum": node.args["exponential_average_factor"], "eps": node.args["epsilon"]}
    y, mean, invstd, *running = _batch_norm(graph, node)
    return [y, mean, invstd, _blank(graph, node.results[3]), *running]


@_lowers("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(graph: Graph, node: Node) -> Outputs:
    args = node.args
    args |= {"grad_out": args["grad_output"], "save_invstd": args["save_var"], "train": True}
    return _batch_norm_backward(graph, node)
