"""InstanceNorm as one operator for each pass, made of BatchNorm's kernels on each sample.

Torch's own form folds the batch into the channels, where it could not be cut. Statistics and
weights stay in float32 or wider, and no map is widened.
"""

from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, aten, unambiguous
from memfit.autoscale.ops import group_norm, workspace
from memfit.autoscale.ops.affine import affine_on_cpu
from memfit.autoscale.ops.batch_norm import bn_coefficients, bn_input_gradient, bn_normalise
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import by_row, by_sample
from memfit.autoscale.ops.spec import Layout, Outputs, define

_CORRECTIONS = "gain", "slope", "shift", "ones"


def _by_sample(kernel: Callable[..., Any], maps: list[Tensor], tables: list[Tensor]) -> Any:
    """Give a BatchNorm kernel the maps, and each table's row for a sample.

    It returns a map, and vectors that become tables.
    """
    x = maps[-1]
    if x.is_contiguous() or x.stride(1) != 1:
        folded = (each.contiguous().view(1, -1, *x.shape[2:]) for each in maps)
        y, *vectors = kernel(*folded, *(table.flatten() for table in tables))
        return y.view(x.shape), *(vector.view(x.shape[:2]) for vector in vectors)
    # In channels-last, the samples cannot be folded into the channels.
    samples = zip(*(map(unambiguous, each.split(1)) for each in maps), *tables, strict=True)
    ys, *columns = zip(*starmap(kernel, samples), strict=True)
    return torch.cat(ys) if ys[1:] else ys[0], *map(torch.stack, columns)


def _forward(input: Tensor, weight: Tensor, bias: Tensor, group: int, eps: float) -> Any:
    def kernel(*operands: Tensor) -> Any:
        return aten.native_batch_norm(*operands, None, None, True, 0.0, eps)

    return _by_sample(kernel, [input], [each.repeat(len(input), 1) for each in (weight, bias)])


def _backward(grad_out: Tensor, input: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    def kernel(grad: Tensor, x: Tensor, gain: Tensor, *statistics: Tensor) -> Any:
        operands = grad, x, gain, None, None, *statistics
        return aten.native_batch_norm_backward(*operands, True, 0, [True] * 3)

    tables = [weight.repeat(len(input), 1), mean, rstd]
    of_input, *sums = _by_sample(kernel, [grad_out, input], tables)
    return of_input, *(each.sum(0) for each in sums)


def _forward_shapes(input: Tensor, weight: Tensor, *others: Any) -> Any:
    return input.new_empty(input.shape), *(weight.new_empty(input.shape[:2]) for _ in range(2))


def _backward_shapes(grad: Tensor, input: Tensor, mean: Tensor, *others: Any) -> Any:
    return input.new_empty(input.shape), *(mean.new_empty(input.shape[1]) for _ in range(2))


_LIBRARY = torch.library.Library("memfit", "FRAGMENT")


def _operator(name: str, parameters: str, kernel: Any, shapes: Any) -> Any:
    _LIBRARY.define(f"{name}({parameters}) -> (Tensor, Tensor, Tensor)")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # Its caller has the formula.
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


def in_normalise(x: Tensor, gain: Tensor, shift: Tensor) -> Any:
    def kernel(x: Tensor, gain: Tensor, shift: Tensor) -> Any:
        return [bn_normalise(x, torch.zeros_like(gain), torch.ones_like(gain), gain, shift, 0.0)]

    return _by_sample(kernel, [x], [gain, shift])[0]


def in_corrections(
    weighted: Tensor, plain: Tensor, invstd: Tensor, weight: Tensor, pixels: int
) -> tuple[Tensor, ...]:
    """Return the gain, the slope, the shift and the ones that `bn_input_gradient` takes."""
    gain, to_slope, to_shift, ones = bn_coefficients([invstd], [weight], [pixels])
    return gain, weighted * to_slope, plain * to_shift, ones


def in_input_gradient(grad: Tensor, x: Tensor, **tables: Tensor) -> Any:
    in_order = [tables[name] for name in ("mean", *_CORRECTIONS)]
    return _by_sample(lambda *operands: [bn_input_gradient(*operands)], [grad, x], in_order)[0]


def _lower_backward(graph: Graph, node: Node) -> Outputs:
    args = node.args
    x, mean, invstd = args["input"], args["mean"], args["rstd"]
    maps = dict(grad=args["grad_out"], x=x)
    sums = graph.add(group_norm.gn_gradient_sums, [mean] * 2, **maps, mean=mean, invstd=invstd)
    weighted, plain = sums.results
    given = dict(invstd=invstd, weight=args["weight"], pixels=x.numel // mean.numel)
    found = graph.add(in_corrections, [mean] * 4, weighted=weighted, plain=plain, **given).results
    tables = dict(zip(_CORRECTIONS, found, strict=True))
    of_input = graph.call(in_input_gradient, node.outputs[0] or x, **maps, mean=mean, **tables)
    return group_norm.gradients(graph, node, of_input, sums.results)


def _copies(node: Node) -> workspace.Bytes:
    """In channels-last, the samples' results are joined by a copy."""
    y = node.results[0]
    if y.is_channels_last:
        return y.nbytes * (y.shape[0] > 1) + workspace.dense_copies(node)[0], 0
    return workspace.contiguous_copies(node)


_whole = partial(define, launches=5, cpu_slowness=1.5, gpu_workspace=_copies, layout=Layout.KEEPS)
_whole(instance_norm, splits=by_sample("input", 0, 0, 0))
define(instance_norm, lower_for_bands=partial(group_norm.lower, normalise=in_normalise))
_whole(instance_norm_backward, splits=by_sample("grad_out input mean rstd", 0, Sum, Sum))
define(instance_norm_backward, lower_for_bands=_lower_backward)
_part = partial(define, launches=4, gpu_workspace=workspace.nothing)
_part(in_corrections)
_part(in_normalise, splits=by_sample("x gain shift", 0), bands=by_row("x", None))
_part(in_input_gradient, splits=by_sample("grad x mean gain slope shift ones", 0), cpu_slowness=2)
define(in_input_gradient, bands=by_row("grad x", None), cpu_workspace=affine_on_cpu)
define(in_normalise, in_input_gradient, gpu_workspace=_copies, layout=Layout.KEEPS)
