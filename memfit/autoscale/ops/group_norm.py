"""GroupNorm, and so InstanceNorm, taken apart into its reductions over bands and the rest."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, Value, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.affine import affine, affine_on_cpu, affine_on_gpu
from memfit.autoscale.ops.batch_norm import bn_gradient_sums, cast, gn_moments
from memfit.autoscale.ops.reductions import Sum, merged_moments, statistics_dtype
from memfit.autoscale.ops.rules import by_row, by_sample
from memfit.autoscale.ops.spec import Layout, Outputs, define


def _per_pixel(coefficients: Tensor, x: Tensor) -> Tensor:
    return coefficients.view(*coefficients.shape, *[1] * (x.ndim - 2))


def gn_statistics(moments: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    by_member = moments.unflatten(2, (groups, -1)).movedim(3, 0)
    mean, variance = merged_moments(*by_member.unbind(2)).unbind(1)
    return mean.clone(), (variance + eps).rsqrt()


def gn_coefficients(
    mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None, channels: int
) -> tuple[Tensor, ...]:
    """Return the mean, inverse deviation, gain and shift of each sample and channel."""
    mean, invstd = (t.repeat_interleave(channels // t.shape[1], 1) for t in (mean, invstd))
    gain = invstd.clone() if weight is None else invstd * weight
    return mean, invstd, gain, -mean * gain if bias is None else bias - mean * gain


def gn_normalise(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return affine(x, _per_pixel(gain, x), _per_pixel(shift, x))


def gn_gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> list[Tensor]:
    sums = map(bn_gradient_sums, grad.split(1), x.split(1), mean, invstd)
    return [torch.stack(each) for each in zip(*sums, strict=True)]


def gn_corrections(
    weighted: Tensor,
    plain: Tensor,
    mean: Tensor,
    invstd: Tensor,
    gain: Tensor,
    groups: int,
    pixels: int,
) -> tuple[Tensor, Tensor]:
    """Return the slope and shift that a group's statistics add to the input's gradient."""

    def spread(sums: Tensor) -> Tensor:
        members = (sums * gain / -pixels).unflatten(1, (groups, -1))
        return torch.mean(members, 2).repeat_interleave(members.shape[2], 1)

    slope = spread(weighted) * invstd
    return slope, spread(plain) - slope * mean


def gn_input_gradient(
    grad: Tensor, x: Tensor, gain: Tensor, slope: Tensor, shift: Tensor
) -> Tensor:
    return affine(x, _per_pixel(slope, x), _per_pixel(shift, x), grad, _per_pixel(gain, x))


def _coefficients(graph: Graph, node: Node, mean: Value, invstd: Value) -> list[Value]:
    x = node.args["input"]
    table = x.like(x.shape[:2], statistics_dtype(x.dtype))
    operands = dict(
        mean=mean, invstd=invstd, weight=node.args["weight"], bias=node.args.get("bias")
    )
    wide = {key: cast(graph, value, table.dtype) for key, value in operands.items()}
    return graph.add(gn_coefficients, [table] * 4, **wide, channels=x.shape[1]).results


def lower(graph: Graph, node: Node, normalise: Callable[..., Tensor] = gn_normalise) -> Outputs:
    x, groups = node.args["input"], node.args["group"]
    (count, channels), dtype = x.shape[:2], statistics_dtype(x.dtype)
    moments = graph.call(gn_moments, x.like([count, 2, channels], dtype), x=x)
    by_group, args = x.like([count, groups], dtype), dict(groups=groups, eps=node.args["eps"])
    mean, invstd = graph.add(gn_statistics, [by_group] * 2, moments=moments, **args).results
    gain, shift = _coefficients(graph, node, mean, invstd)[2:]
    return [graph.call(normalise, node.output, x=x, gain=gain, shift=shift), mean, invstd]


def _lower_backward(graph: Graph, node: Node) -> Outputs:
    args = node.args
    maps = dict(grad=args["grad_out"], x=args["input"])
    mean, invstd, gain, _ = _coefficients(graph, node, args["mean"], args["rstd"])
    statistics = dict(mean=mean, invstd=invstd)
    weighted, plain = graph.add(gn_gradient_sums, [mean] * 2, **maps, **statistics).results
    given = dict(
        weighted=weighted, plain=plain, gain=gain, groups=args["group"], pixels=args["HxW"]
    )
    slope, shift = graph.add(gn_corrections, [mean] * 2, **given, **statistics).results
    like = node.outputs[0] or args["input"]
    of_input = graph.call(gn_input_gradient, like, **maps, gain=gain, slope=slope, shift=shift)
    return gradients(graph, node, of_input, [weighted, plain])


def gradients(graph: Graph, node: Node, of_input: Value, sums: list[Value]) -> Outputs:
    """Return those that the node wants. The weight's and the bias's are sums over the samples."""
    axes = dict(dim=[0], keepdim=False, dtype=None)
    learnt = (graph.call(aten.sum.dim_IntList, s.like(s.shape[1:]), self=s, **axes) for s in sums)
    pairs = zip([of_input, *learnt], node.outputs, strict=True)
    return [wanted and cast(graph, value, wanted.dtype) for value, wanted in pairs]


define("native_group_norm", lower_for_bands=lower)
define("native_group_norm_backward", lower_for_bands=_lower_backward)
_part = partial(define, launches=4, gpu_workspace=workspace.nothing)
_part(gn_statistics, gn_coefficients, gn_corrections)
_part(gn_gradient_sums, splits=by_sample("grad x mean invstd", 0, 0))
define(gn_gradient_sums, bands=by_row("grad x", Sum, Sum), layout=Layout.REDUCES)
_map = partial(_part, layout=Layout.KEEPS, cpu_slowness=2)
_map(gn_normalise, splits=by_sample("x gain shift", 0), bands=by_row("x", None))
_map(gn_input_gradient, splits=by_sample("grad x gain slope shift", 0))
define(gn_input_gradient, bands=by_row("grad x", None))
define(gn_normalise, gn_input_gradient, cpu_workspace=affine_on_cpu, gpu_workspace=affine_on_gpu)
