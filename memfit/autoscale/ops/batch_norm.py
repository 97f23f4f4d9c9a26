"""BatchNorm, taken apart into its reductions over the batch and its work on each sample.

The parts are made of stock operators that every device has. Statistics and coefficients are float32
or wider, whatever the activations are.
"""

import math
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.torch_private import for_each, has_kernel
from memfit.autoscale.ir.graph import CHANNELS_LAST, Graph, Node, Value, aten, unambiguous
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.affine import affine, affine_on_cpu, affine_on_gpu
from memfit.autoscale.ops.allocation import blank_like
from memfit.autoscale.ops.reductions import Moments, SumOfVectors, merged_moments, statistics_dtype
from memfit.autoscale.ops.rules import by_row, by_sample
from memfit.autoscale.ops.spec import Layout, Outputs, define

_RUNNING = "running_mean", "running_var"
_LANES = 32
"""A CPU's kernels take up to so many numbers at a time, and a remainder one by one."""


def _pixels_abreast(grad: Tensor, x: Tensor) -> int:
    """Return how many pixels of a CPU's channels-last maps fill its registers between them."""
    if not x.is_cpu or x.ndim < 4 or not all(t.movedim(1, -1).is_contiguous() for t in (grad, x)):
        return 1
    return math.gcd(_LANES // math.gcd(_LANES, x.shape[1]), x.numel() // x.shape[1])


def _abreast(x: Tensor, pixels: int) -> Tensor:
    """View a channels-last map as a matrix, as if so many pixels were one with all the channels."""
    return x.movedim(1, -1).view(-1, pixels * x.shape[1])


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


def bn_moments(x: Tensor) -> Tensor:
    """Return each channel's mean and biased variance, stacked."""
    axes = [0, *range(2, x.ndim)]
    if not has_kernel("batch_norm_update_stats", x.device):
        variance, mean = torch.var_mean(x.to(statistics_dtype(x.dtype)), axes, correction=0)
        return torch.stack([mean, variance])
    if not x.is_cpu:
        return torch.stack(torch.batch_norm_update_stats(x, None, None, 0.0))
    if x.ndim == 4 and x.stride(1) == 1:
        # Column by column, so that no single sum grows long enough to lose digits.
        rows = x.permute(0, 2, 3, 1).reshape(-1, x.shape[3] * x.shape[1])
        return merged_moments(*(moment.view(-1, x.shape[1]) for moment in _statistics(rows)))
    if x.dtype.itemsize < 4:  # The passes below would make two copies in float32.
        return torch.stack(_statistics(x.contiguous()))
    # Vectorised passes beat the CPU's scalar statistics kernel about fourfold.
    mean = x.mean(axes)
    centred = x - _per_channel(mean, x)
    if x.ndim > 2 and x.stride(-1) == 1:  # Row by row, for the same reason.
        centred = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
    return torch.stack([mean, centred.square_().sum(axes) / (x.numel() // x.shape[1])])


def gn_moments(x: Tensor) -> Tensor:
    """Return the same for each sample, which is where GroupNorm starts."""
    return torch.stack([bn_moments(unambiguous(sample)) for sample in x.split(1)])


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Call the CPU's kernel, which takes its results' dtype from the running mean."""
    running = x.new_zeros(x.shape[1], dtype=torch.float32) if x.dtype.itemsize < 4 else None
    return torch.batch_norm_update_stats(x, running, running, 0.0)


def bn_running(
    running: list[Tensor], observed: list[Tensor], momentum: list[float], correction: list[float]
) -> list[Tensor]:
    kept = for_each("mul", running, [1 - share for share in momentum])
    added = for_each("mul", observed, list(map(operator.mul, momentum, correction)))
    updated = zip(for_each("add", kept, added), running, strict=True)
    return [new.to(old.dtype) for new, old in updated]


def bn_invstd(var: list[Tensor], eps: list[float]) -> list[Tensor]:
    return for_each("rsqrt", for_each("add", var, eps))


def bn_normalise(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rectify: bool = False,
) -> Tensor:
    y = torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]
    return y.relu_() if rectify else y


def bn_gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, ...]:
    """Return each channel's sums of `grad * normalised x` and of `grad`: the affine gradients."""
    if (pixels := _pixels_abreast(grad, x)) > 1:
        maps, vectors = (_abreast(t, pixels) for t in (grad, x)), (mean, invstd)
        parts = bn_gradient_sums(*maps, *(torch.cat([vector] * pixels) for vector in vectors))
        return tuple(part.view(pixels, -1).sum(0) for part in parts)
    # The weight does not enter these sums. It only sets their dtype.
    grad, x, wanted = unambiguous(grad), unambiguous(x), [False, True, True]
    sums = aten.native_batch_norm_backward(
        grad, x, invstd, None, None, mean, invstd, True, 0, wanted
    )
    return tuple(sums[1:])


def has_fused_gradient(device: torch.device) -> bool:
    """SyncBatchNorm's kernel makes the input's gradient in one pass, and applies the gain last."""
    return has_kernel("batch_norm_backward_elemt", device)


def bn_coefficients(
    invstd: list[Tensor], weight: list[Tensor | None], count: list[int]
) -> list[Tensor]:
    """Return each layer's gain, the two factors for `bn_corrections`, and a vector of ones."""
    ones = for_each("pow", invstd, 0)
    weights = [one if own is None else own for own, one in zip(weight, ones, strict=True)]
    gain = for_each("mul", invstd, weights)
    if has_fused_gradient(invstd[0].device):
        to_shift = for_each("div", ones, count)
    else:
        to_shift = for_each("div", gain, [-each for each in count])
    to_slope = for_each("mul", to_shift, invstd)
    return [each for layer in zip(gain, to_slope, to_shift, ones, strict=True) for each in layer]


def bn_corrections(sums: list[Tensor], factors: list[Tensor]) -> list[Tensor]:
    """Return the slope and shift that the batch's statistics add to the input's gradient."""
    return for_each("mul", sums, factors)


def bn_input_gradient(
    grad: Tensor, x: Tensor, mean: Tensor, gain: Tensor, slope: Tensor, shift: Tensor, ones: Tensor
) -> Tensor:
    """Return `gain * grad + slope * (x - mean) + shift`.

    With the fused kernel it is `gain * (grad - slope * (x - mean) - shift)`.
    """
    if has_fused_gradient(x.device):
        if not x.is_contiguous() and x.movedim(1, -1).is_contiguous():
            grad = grad.movedim(1, -1).contiguous().movedim(-1, 1)  # Else the layout would change.
        once = torch.ones(1, dtype=torch.int32, device=x.device)
        return torch.batch_norm_backward_elemt(grad, x, mean, ones, gain, shift, slope, once)
    return unfused_input_gradient(grad, x, mean, gain, slope, shift, ones)


def unfused_input_gradient(
    grad: Tensor, x: Tensor, mean: Tensor, gain: Tensor, slope: Tensor, shift: Tensor, ones: Tensor
) -> Tensor:
    if x.is_cpu and x.dtype != gain.dtype:
        vectors = slope, shift - slope * mean, gain
        if (pixels := _pixels_abreast(grad, x)) > 1:
            slope, shift, gain = (torch.cat([vector] * pixels) for vector in vectors)
            rows = affine(_abreast(x, pixels), slope, shift, _abreast(grad, pixels), gain)
            return rows.view(x.movedim(1, -1).shape).movedim(-1, 1)
        slope, shift, gain = (_per_channel(vector, x) for vector in vectors)
        return affine(x, slope, shift, grad, gain)
    correction = torch.native_batch_norm(x, slope, shift, mean, ones, False, 0.0, 0.0)[0]
    return correction.addcmul_(grad, _per_channel(gain, x))


def bn_frozen_input_gradient(grad: Tensor, gain: Tensor) -> Tensor:
    return affine(grad, _per_channel(gain, grad))


def cast(graph: Graph, value: Any, dtype: torch.dtype) -> Any:
    if value is None or value.dtype == dtype:
        return value
    return graph.call(aten._to_copy.default, value.like(dtype=dtype), self=value, dtype=dtype)


def _channel_vector(x: Value) -> Value:
    return x.like([x.shape[1]], statistics_dtype(x.dtype))


def _lower(graph: Graph, node: Node) -> Outputs:
    args = node.args
    x, eps, vector = args["input"], args["eps"], _channel_vector(args["input"])
    old_mean, old_var = args["running_mean"], args["running_var"]

    def updated(old: Value | None, new: Value, correction: float) -> Value | None:
        rates = dict(momentum=[args["momentum"]], correction=[correction])
        return old and graph.call(bn_running, old, running=[old], observed=[new], **rates)

    if args["training"]:
        moments = graph.call(bn_moments, vector.like([2, *vector.shape]), x=x)
        mean = graph.call(aten.select.int, vector, self=moments, dim=0, index=0)
        var = graph.call(aten.select.int, vector, self=moments, dim=0, index=1)
        count = x.numel // x.shape[1]
        running = [updated(old_mean, mean, 1), updated(old_var, var, count / (count - 1))]
    else:
        mean, var = cast(graph, old_mean, vector.dtype), cast(graph, old_var, vector.dtype)
        running = []
    learnt = {key: cast(graph, args[key], vector.dtype) for key in ("weight", "bias")}
    y = graph.call(bn_normalise, node.output, x=x, mean=mean, var=var, **learnt, eps=eps)
    return [y, mean, graph.call(bn_invstd, vector, var=[var], eps=[eps]), *running]


def _lower_backward(graph: Graph, node: Node) -> Outputs:
    args = node.args
    grad, x, mean, invstd = (args[key] for key in ("grad_out", "input", "save_mean", "save_invstd"))
    vector, template = _channel_vector(x), node.outputs[0] or x
    if not args["train"]:  # Torch saves no statistics then.
        mean, var = (cast(graph, args[key], vector.dtype) for key in _RUNNING)
        invstd = graph.call(bn_invstd, vector, var=[var], eps=[args["eps"]])
    operands = dict(grad=grad, x=x, mean=mean)
    sums = graph.add(bn_gradient_sums, [vector] * 2, **operands, invstd=invstd).results
    layer = dict(invstd=[invstd], weight=[cast(graph, args["weight"], vector.dtype)])
    gain, *factors, ones = graph.add(
        bn_coefficients, [vector] * 4, **layer, count=[x.numel // x.shape[1]]
    ).results
    if args["train"]:
        slope, shift = graph.add(bn_corrections, [vector] * 2, sums=sums, factors=factors).results
        corrections = dict(slope=slope, shift=shift, ones=ones)
        of_input = graph.call(bn_input_gradient, template, **operands, gain=gain, **corrections)
    else:
        of_input = graph.call(bn_frozen_input_gradient, template, grad=grad, gain=gain)
    gradients = zip((of_input, *sums), node.outputs, strict=True)
    return [wanted and cast(graph, value, wanted.dtype) for value, wanted in gradients]


def _lower_cudnn(graph: Graph, node: Node) -> Outputs:
    """Lower cuDNN's or MIOpen's operator, which has other argument names and a reserve buffer."""
    node.args |= {"momentum": node.args["exponential_average_factor"], "eps": node.args["epsilon"]}
    y, mean, invstd, *running = _lower(graph, node)
    return [y, mean, invstd, *(blank_like(graph, each) for each in node.results[3:]), *running]


def _lower_cudnn_backward(graph: Graph, node: Node) -> Outputs:
    args = node.args
    args |= {"grad_out": args["grad_output"], "save_invstd": args["save_var"], "train": True}
    return _lower_backward(graph, node)


def _moments_on_cpu(node: Node) -> workspace.Bytes:
    x = node.args["x"]
    if x.order == CHANNELS_LAST and x.dense:
        return 0, 8 * max(4, x.dtype.itemsize) * x.shape[1] * x.shape[3]
    return workspace.reordered(x) if x.dtype.itemsize < 4 else x.nbytes, 0


def _moments_on_gpu(node: Node) -> workspace.Bytes:
    x = node.args["x"]
    is_widened = x.dtype.itemsize < 4 and not has_kernel("batch_norm_update_stats", x.device)
    return 4 * x.numel if is_widened else 0, 0


def _in_one_layout(node: Node) -> workspace.Bytes:
    maps, order = (node.args["grad"], node.args["x"]), node.output.order
    is_usual = order == tuple(range(len(order)))
    return sum(v.nbytes for v in maps if v.order != order or not (v.dense or is_usual)), 0


_whole = partial(define, gpu_workspace=workspace.dense_copies)
_forward = partial(_whole, hidden_writes=_RUNNING)
_forward("native_batch_norm", lower=_lower, takes_any_numbers=True, gpu_workspace=workspace.nothing)
_forward("cudnn_batch_norm miopen_batch_norm", lower=_lower_cudnn)
_whole("native_batch_norm_backward", lower=_lower_backward)
_whole("cudnn_batch_norm_backward miopen_batch_norm_backward", lower=_lower_cudnn_backward)

define("batch_norm_backward_elemt", gpu_workspace=workspace.dense_copies)

_SUMS = SumOfVectors, SumOfVectors
_part = partial(define, launches=4, gpu_workspace=workspace.nothing)
_part(bn_running, bn_invstd, bn_coefficients, joins=True)
_part(bn_corrections, launches=1)
_part(bn_moments, gn_moments, bands=by_row("x", Moments), layout=Layout.REDUCES, cpu_slowness=3)
define(bn_moments, gn_moments, cpu_workspace=_moments_on_cpu, gpu_workspace=_moments_on_gpu)
define(bn_moments, splits=by_sample("x", Moments))
define(gn_moments, splits=by_sample("x", 0))
_part(bn_gradient_sums, splits=by_sample("grad x", *_SUMS), bands=by_row("grad x", *_SUMS))
define(bn_gradient_sums, layout=Layout.REDUCES, gpu_workspace=workspace.dense_copies)
_map = partial(_part, layout=Layout.KEEPS)
_map(bn_normalise, splits=by_sample("x", 0), bands=by_row("x", None))
_map(bn_input_gradient, splits=by_sample("grad x", 0), bands=by_row("grad x", None))
define(bn_input_gradient, cpu_slowness=2, cpu_workspace=affine_on_cpu, gpu_workspace=_in_one_layout)
_map(bn_frozen_input_gradient, splits=by_sample("grad", 0), bands=by_row("grad", None))
define(bn_frozen_input_gradient, cpu_workspace=affine_on_cpu, gpu_workspace=affine_on_gpu)
