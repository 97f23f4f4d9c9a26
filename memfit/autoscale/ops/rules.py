"""For each operator, the ways in which it can be computed piece by piece.

A rule states algebra only: cut these inputs along these axes, and the outputs are the matching
pieces, or pool to the whole. It holds whether or not the axis is the batch's, so following the
wrong axis can waste memory but cannot change a result. An operator without a rule stays whole.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.lowering import CUDA_ATTENTION, ELEMENTWISE_LOSSES, MEAN, SUM
from memfit.autoscale.ops.reductions import Mean, Moments, PoolFactory, Sum, reduced_by


@dataclass(frozen=True)
class Split:
    inputs: dict[str, int]
    """The axis along which each argument is cut. The other arguments are passed whole."""
    outputs: tuple[int | PoolFactory, ...]
    """For each output, the axis along which it comes out cut, or how it is pooled."""
    extent: tuple[str, int | None] | None = None
    """The argument, and the item of it, that spells out the length of the cut axis."""


Rule = Callable[[Node], Iterable[Split]]
_RULES: dict[str, Rule] = {}


def splits_of(node: Node) -> Iterable[Split]:
    if node.random:
        return ()
    rule = _RULES.get(node.name, _pointwise if node.pointwise else None)
    return rule(node) if rule else ()


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(" ".join(names).split(), rule))
        return rule

    return register


def _tensors(node: Node) -> dict[str, Value]:
    return {key: arg for key, arg in node.args.items() if isinstance(arg, Value)}


def _first(node: Node) -> Value:
    return node.inputs[0]


def _axes(dims: Any, ndim: int) -> set[int]:
    """The axes that a `dim` argument names. None or nothing means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return {dim % max(ndim, 1) for dim in dims} if dims else set(range(ndim))


def _alike(node: Node, axis: int, extent: tuple[str, int | None] | None = None) -> Split:
    """Every tensor argument and every output is cut along the same axis."""
    tensors = [k for k, v in node.args.items() if isinstance(v, Value) or k == "tensors"]
    return Split(dict.fromkeys(tensors, axis), (axis,) * len(node.outputs), extent)


def _broadcast(tensors: dict[str, Value], shape: tuple[int, ...], axis: int) -> dict[str, int]:
    """Of the operands of an elementwise operator, those that run along `axis` of the result."""
    cut = {}
    for key, value in tensors.items():
        own = axis - (len(shape) - value.ndim)
        if own >= 0 and value.shape[own] == shape[axis]:
            cut[key] = own
    return cut


# Elementwise operators. Those that torch tags as pointwise need no entry.


@_rule(
    "_to_copy clone where masked_fill native_dropout_backward floor_divide _prelu_kernel",
    "_prelu_kernel_backward elu elu_backward gelu gelu_backward hardsigmoid hardsigmoid_backward",
    "hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward",
    "mish mish_backward silu silu_backward softplus softplus_backward threshold threshold_backward",
    "log_sigmoid_forward log_sigmoid_backward",
)
def _pointwise(node: Node) -> Iterator[Split]:
    shape, tensors = node.output.shape, _tensors(node)
    if len(tensors) == len(node.inputs) and all(out.shape == shape for out in node.results):
        for axis in range(len(shape)):
            yield Split(_broadcast(tensors, shape, axis), (axis,) * len(node.outputs))


@_rule("blank filled overwritten expand")
def _sized(node: Node) -> Iterator[Split]:
    for axis in range(node.output.ndim):
        yield Split(_broadcast(_tensors(node), node.output.shape, axis), (axis,), ("size", axis))


# Views and rearrangements.


@_rule("reshape")
def _reshape(node: Node) -> Iterator[Split]:
    """An axis survives where the same number of elements lies outside it."""
    before, after = _first(node).shape, node.output.shape
    for i in range(len(before)):
        for j in range(len(after)):
            if math.prod(before[:i]) == math.prod(after[:j]):
                yield Split({"self": i}, (j,), ("shape", j))


@_rule("permute")
def _permute(node: Node) -> Iterator[Split]:
    for j, i in enumerate(node.args["dims"]):
        yield Split({"self": i}, (j,))


def _skipping(dim: int, ndim: int) -> Iterator[tuple[int, int]]:
    """Each axis of a tensor but `dim`, and where it lies once `dim` is gone."""
    dim %= ndim
    return ((axis, axis - (axis > dim)) for axis in range(ndim) if axis != dim)


@_rule("select")
def _select(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], _first(node).ndim):
        yield Split({"self": wide}, (narrow,))


@_rule("select_backward")
def _select_backward(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], node.output.ndim):
        yield Split({"grad_output": narrow}, (wide,), ("input_sizes", wide))


@_rule("select_scatter")
def _select_scatter(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], node.output.ndim):
        yield Split({"self": wide, "src": narrow}, (wide,))


@_rule("stack")
def _stack(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], node.output.ndim):
        yield Split({"tensors": narrow}, (wide,))


@_rule(
    "slice slice_backward slice_scatter cat flip roll gather scatter scatter_add cumsum sort topk",
    "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data",
    "glu glu_backward",
)
def _along_other_axes(node: Node) -> Iterator[Split]:
    shape = node.output.shape
    if any(value.ndim != len(shape) for value in node.inputs):
        return
    busy = _axes(node.args.get("dim", node.args.get("dims")), len(shape))
    for axis in sorted(set(range(len(shape))) - busy):
        if all(value.shape[axis] == shape[axis] for value in node.inputs):
            yield _alike(node, axis, ("input_sizes", axis) if "input_sizes" in node.args else None)


@_rule("index_select index_add")
def _index_select(node: Node) -> Iterator[Split]:
    for axis in sorted(set(range(node.output.ndim)) - _axes(node.args["dim"], node.output.ndim)):
        yield Split({"self": axis, "source": axis}, (axis,))


@_rule("index")
def _look_up(node: Node) -> Iterator[Split]:
    """`table[labels]`, as class weights are often applied."""
    indices = node.args["indices"]
    if len(indices) == 1 and indices[0].dtype in (torch.int64, torch.int32):
        for axis in range(indices[0].ndim):
            yield Split({"indices": axis}, (axis,))


@_rule("constant_pad_nd")
def _constant_pad(node: Node) -> Iterator[Split]:
    ndim, pad = node.output.ndim, node.args["pad"]
    for axis in range(ndim):
        at = 2 * (ndim - 1 - axis)
        if not any(pad[at : at + 2]):
            yield _alike(node, axis)


@_rule("repeat")
def _repeat(node: Node) -> Iterator[Split]:
    added = node.output.ndim - _first(node).ndim
    for axis, times in enumerate(node.args["repeats"]):
        if times == 1 and axis >= added:
            yield Split({"self": axis - added}, (axis,))


# Reductions.

_POOLS: dict[str, PoolFactory] = {
    "sum": Sum,
    "mean": Mean,
    "count_nonzero": Sum,
    "logsumexp": reduced_by(torch.logsumexp),
    **dict.fromkeys(("amax", "max", "any"), reduced_by(torch.amax)),
    **dict.fromkeys(("amin", "min", "all"), reduced_by(torch.amin)),
}


@_rule(*_POOLS, "linalg_vector_norm argmax argmin prod var std var_mean std_mean")
def _reduction(node: Node) -> Iterator[Split]:
    if "other" in node.args:
        yield from _pointwise(node)
        return
    if node.args.get("dim") == [] and node.name in ("any", "all"):  # Here it means "no axis".
        return
    ndim = _first(node).ndim
    reduced = _axes(node.args.get("dim"), ndim)
    pool = _POOLS.get(node.name) if len(node.outputs) == 1 else None
    if node.name == "linalg_vector_norm" and node.args["ord"] > 0:
        pool = reduced_by(partial(torch.linalg.vector_norm, ord=node.args["ord"]))
    for axis in range(ndim):
        if axis not in reduced:
            kept = axis if node.output.ndim == ndim else axis - sum(d < axis for d in reduced)
            yield Split({"self": axis}, (kept,) * len(node.outputs))
        elif pool:
            yield Split({"self": axis}, (pool,))


# Matrix products.


@_rule("mm addmm")
def _matrix_product(node: Node) -> Iterator[Split]:
    left = "mat1" if node.name == "addmm" else "self"
    bias = {"self": node.args["self"]} if node.name == "addmm" else {}
    yield Split({left: 0, **_broadcast(bias, node.output.shape, 0)}, (0,))
    yield Split({"mat2": 1, **_broadcast(bias, node.output.shape, 1)}, (1,))
    if not bias:
        yield Split({left: 1, "mat2": 0}, (Sum,))


@_rule("bmm")
def _batched_product(node: Node) -> Iterator[Split]:
    yield _alike(node, 0)


@_rule("baddbmm")
def _batched_product_and_sum(node: Node) -> Iterator[Split]:
    bias = _broadcast({"self": node.args["self"]}, node.output.shape, 0)
    yield Split({"batch1": 0, "batch2": 0, **bias}, (0,))


# Layers, whose first axis is the batch.


def _both_ways(*names: str) -> list[str]:
    return [f"{name} {name}_backward" for name in " ".join(names).split()]


@_rule(
    *_both_ways(
        "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d",
        "adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices",
        "reflection_pad1d reflection_pad2d reflection_pad3d",
        "replication_pad1d replication_pad2d replication_pad3d grid_sampler_2d grid_sampler_3d",
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d",
        "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa",
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    ),
    "max_unpool2d max_unpool3d",
)
def _spatial(node: Node) -> Iterator[Split]:
    yield _alike(node, 0, ("input_size", 0) if "input_size" in node.args else None)


@_rule(*_both_ways("_scaled_dot_product_flash_attention_for_cpu", *CUDA_ATTENTION))
def _attention(node: Node) -> Iterator[Split]:
    """Dropout's mask would depend on the cut. Without it, the seeds are not read."""
    tensors, query = _tensors(node), node.args["query"]
    masks = {key: value for key, value in tensors.items() if key.startswith("attn_")}
    samples = {k: v for k, v in tensors.items() if not k.startswith(("attn_", "philox_"))}
    batched = [*samples.values(), *node.results]
    if not node.args["dropout_p"] and all(v.shape[:1] == query.shape[:1] for v in batched):
        cut = dict.fromkeys(samples, 0) | _broadcast(masks, query.shape, 0)
        yield Split(cut, (0,) * len(node.outputs))


@_rule("pixel_shuffle pixel_unshuffle im2col col2im")
def _optionally_batched(node: Node) -> Iterator[Split]:
    if max(_first(node).ndim, node.output.ndim) >= 4:
        yield _alike(node, 0)


def _layer(cut: str, *outputs: int | PoolFactory, count: str | None = None) -> Rule:
    split = Split(dict.fromkeys(cut.split(), 0), outputs, (count, None) if count else None)
    return lambda node: [split]


_RULES.update(
    convolution=_layer("input", 0),
    convolution_backward=_layer("grad_output input", 0, Sum, Sum),
    native_group_norm=_layer("input", 0, 0, 0, count="N"),
    native_group_norm_backward=_layer("grad_out input mean rstd", 0, Sum, Sum, count="N"),
    bn_moments=_layer("x", Moments),
    bn_normalise=_layer("x", 0),
    bn_gradient_sums=_layer("grad x", Sum, Sum),
    bn_input_gradient=_layer("grad x", 0),
    bn_frozen_input_gradient=_layer("grad", 0),
    target_weight=_layer("target", Sum),
)


@_rule("lstm_rows lstm_rows_backward")
def _lstm(node: Node) -> Iterator[Split]:
    rows = int(not node.args["options"][5])
    cut = dict.fromkeys(("h", "c", "grad_h", "grad_c"), 1) | dict.fromkeys(("x", "grad"), rows)
    yield Split(cut, (rows, 1, 1, *[Sum] * (len(node.outputs) - 3)))


@_rule("native_layer_norm native_layer_norm_backward")
def _layer_norm(node: Node) -> Iterator[Split]:
    for axis in range(node.args["input"].ndim - len(node.args["normalized_shape"])):
        if node.name == "native_layer_norm":
            yield Split({"input": axis}, (axis, axis, axis))
        else:
            yield Split(
                dict.fromkeys(("grad_out", "input", "mean", "rstd"), axis), (axis, Sum, Sum)
            )


# Losses. Lowering has turned the means that cannot be pooled as they are into sums.


@_rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(node: Node) -> Iterator[Split]:
    if _first(node).ndim > 1:
        yield Split({"self": 0, "target": 0}, (Sum if node.args["reduction"] == SUM else 0, Sum))


@_rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(node: Node) -> Iterator[Split]:
    if node.output.ndim > 1:
        unreduced = node.args["reduction"] not in (MEAN, SUM)
        yield Split({"self": 0, "target": 0, **({"grad_output": 0} if unreduced else {})}, (0,))


@_rule(*_both_ways(*ELEMENTWISE_LOSSES))
def _elementwise_loss(node: Node) -> Iterator[Split]:
    tensors = _tensors(node)
    shape = tuple(torch.broadcast_shapes(*(value.shape for value in tensors.values())))
    pools: dict[int, PoolFactory] = {} if "grad_output" in tensors else {MEAN: Mean, SUM: Sum}
    for axis in range(len(shape)):
        yield Split(_broadcast(tensors, shape, axis), (pools.get(node.args["reduction"], axis),))
