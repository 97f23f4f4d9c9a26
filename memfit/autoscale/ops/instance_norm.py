"""InstanceNorm as one operator for each pass, made of BatchNorm's kernels on each sample.

Torch's own form folds the batch into the channels, where it could not be cut. Statistics and
weights stay in float32 or wider, and no map is widened.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops import group_norm, workspace
from memfit.autoscale.ops.affine import affine_on_cpu
from memfit.autoscale.ops.batch_norm import bn_coefficients, bn_input_gradient, bn_normalise
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import by_row, by_sample
from memfit.autoscale.ops.spec import Outputs, define


def _folded(x: Tensor) -> Tensor:
    return x.contiguous().view(1, -1, *x.shape[2:])


def _forward(input: Tensor, weight: Tensor, bias: Tensor, group: int, eps: float) -> Any:
    x, weight, bias = _folded(input), weight.repeat(len(input)), bias.repeat(len(input))
    y, mean, rstd = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
    return y.view(input.shape), mean.view(-1, group), rstd.view(-1, group)


def _backward(grad_out: Tensor, input: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    operands = _folded(grad_out), _folded(input), weight.repeat(len(input)), None, None
    statistics = mean.flatten(), rstd.flatten()
    of_input, *sums = aten.native_batch_norm_backward(*operands, *statistics, True, 0, [True] * 3)
    return of_input.view(input.shape), *(each.view(mean.shape).sum(0) for each in sums)


def _forward_shapes(input: Tensor, weight: Tensor, *others: Any) -> Any:
    return input.new_empty(input.shape), *(weight.new_empty(input.shape[:2]) for _ in range(2))


def _backward_shapes(grad: Tensor, input: Tensor, mean: Tensor, *others: Any) -> Any:
    return input.new_empty(input.shape), *(mean.new_empty(input.shape[1]) for _ in range(2))


_LIBRARY = torch.library.Library("memfit", "FRAGMENT")


def _operator(name: str, parameters: str, kernel: Any, shapes: Any) -> Any:
    _LIBRARY.define(f"{name}({parameters}) -> (Tensor, Tensor, Tensor)")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"memfit::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.memfit, name)


instance_norm = _operator(
    "instance_norm",
    "Tensor input, Tensor weight, Tensor bias, int group, float eps",
    _forward,
    _forward_shapes,
)
instance_norm_backward = _operator(
    "instance_norm_backward",
    "Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor weight",
    _backward,
    _backward_shapes,
)


def in_normalise(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    gain, shift = gain.flatten(), shift.flatten()
    zeros, ones = torch.zeros_like(gain), torch.ones_like(gain)
    return bn_normalise(_folded(x), zeros, ones, gain, shift, 0.0).view(x.shape)


def in_corrections(
    weighted: Tensor, plain: Tensor, invstd: Tensor, weight: Tensor, pixels: int
) -> tuple[Tensor, ...]:
    """Return the gain, the slope, the shift and the ones that `bn_input_gradient` takes."""
    gain, to_slope, to_shift, ones = bn_coefficients([invstd], [weight], [pixels])
    return gain, weighted * to_slope, plain * to_shift, ones


def in_input_gradient(grad: Tensor, x: Tensor, **tables: Tensor) -> Tensor:
    vectors = {name: table.flatten() for name, table in tables.items()}
    return bn_input_gradient(_folded(grad), _folded(x), **vectors).view(x.shape)


def _lower_backward(graph: Graph, node: Node) -> Outputs:
    args = node.args
    x, mean, invstd = args["input"], args["mean"], args["rstd"]
    maps = dict(grad=args["grad_out"], x=x)
    sums = graph.add(group_norm.gn_gradient_sums, [mean] * 2, **maps, mean=mean, invstd=invstd)
    weighted, plain = sums.results
    given = dict(invstd=invstd, weight=args["weight"], pixels=x.numel // mean.numel)
    found = graph.add(in_corrections, [mean] * 4, weighted=weighted, plain=plain, **given).results
    tables = dict(zip(("gain", "slope", "shift", "ones"), found, strict=True))
    of_input = graph.call(in_input_gradient, node.outputs[0] or x, **maps, mean=mean, **tables)
    return group_norm.gradients(graph, node, of_input, sums.results)


_whole = partial(define, launches=5, cpu_slowness=1.5, gpu_workspace=workspace.contiguous_copies)
_whole(instance_norm, splits=by_sample("input", 0, 0, 0))
define(instance_norm, lower_for_bands=partial(group_norm.lower, normalise=in_normalise))
_whole(instance_norm_backward, splits=by_sample("grad_out input mean rstd", 0, Sum, Sum))
define(instance_norm_backward, lower_for_bands=_lower_backward)
_part = partial(define, launches=4, gpu_workspace=workspace.nothing)
_part(in_corrections)
_part(in_normalise, splits=by_sample("x gain shift", 0), bands=by_row("x", None))
_part(in_input_gradient, splits=by_sample("grad x mean gain slope shift ones", 0), cpu_slowness=2)
define(in_input_gradient, bands=by_row("grad x", None), cpu_workspace=affine_on_cpu)
