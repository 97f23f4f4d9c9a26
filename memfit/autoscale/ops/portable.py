"""Operators that only some GPUs pick, written in terms of those that every device has.

The recorder takes these in their place, so that a layer is split in one way on every device.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import aten
from memfit.autoscale.ops.batch_norm import bn_gradient_sums, unfused_input_gradient
from memfit.autoscale.ops.reductions import statistics_dtype
from memfit.autoscale.ops.spec import is_defined

_FORMS: dict[Any, Callable[..., Any]] = {}
_BILINEAR_WITH_ZEROS = 0, 0, True


@cache
def portable_form(op: private.OpOverload) -> Callable[..., Any] | None:
    """Return a function that computes the same from other operators, if `op` needs one."""
    if op.namespace != "aten":
        return None
    if op in _FORMS:
        return _FORMS[op]
    # Torch leaves a composite operator in one piece where a device has a kernel for it, as Apple's
    # GPUs have for `linear` and `max_pool2d`.
    has_rule = is_defined(op.overloadpacket) and not op.is_view
    return partial(private.composite, op) if private.is_composite(op) and not has_rule else None


def _form(function: Callable[..., Any]) -> None:
    """Register the function as the portable form of the operator of the same name."""
    _FORMS[getattr(aten, function.__name__).default] = function


@_form
def linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Any:
    matrix = weight.reshape(-1, x.shape[-1])
    inputs, grads = x.reshape(-1, x.shape[-1]), grad.reshape(-1, len(matrix))
    return (
        grads.mm(matrix).view(x.shape) if wanted[0] else None,
        grads.t().mm(inputs).view(weight.shape) if wanted[1] else None,
        grads.sum(0) if wanted[2] else None,
    )


@_form
def max_pool2d_backward(grad: Tensor, x: Tensor, *geometry: Any) -> Any:
    pool = aten.max_pool2d_with_indices.default
    _, *in_full = private.named_arguments(pool, (x, *geometry), {}).values()
    return aten.max_pool2d_with_indices_backward(grad, x, *in_full, pool(x, *in_full)[1])


@_form
def cudnn_grid_sampler(x: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d(x, grid, *_BILINEAR_WITH_ZEROS)


@_form
def cudnn_grid_sampler_backward(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, x, grid, *_BILINEAR_WITH_ZEROS, [True, True])


# The cells of LSTMs and GRUs. Like their kernels, they compute in float32 or wider.


def _wide(tensor: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = tensor.to(statistics_dtype(tensor.dtype))
    return wide if bias is None else wide + bias


def _narrowed(like: Tensor, *tensors: Tensor | None) -> Any:
    return tuple(None if tensor is None else tensor.to(like.dtype) for tensor in tensors)


@_form
def _thnn_fused_lstm_cell(
    inputs: Tensor, hidden: Tensor, cx: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    i, f, g, o = (_wide(inputs, input_bias) + _wide(hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return _narrowed(inputs, o * cy.tanh(), cy, torch.cat([i, f, g, o], 1))


@_form
def _thnn_fused_lstm_cell_backward_impl(
    grad_h: Any, grad_c: Any, cx: Tensor, cy: Tensor, gates: Tensor, has_bias: bool
) -> Any:
    (i, f, g, o), squashed = _wide(gates).chunk(4, 1), _wide(cy).tanh()
    grad_h = torch.zeros_like(squashed) if grad_h is None else grad_h
    of_cell = _wide(aten.tanh_backward(grad_h * o, squashed), grad_c)
    parts = [
        aten.sigmoid_backward(of_cell * g, i),
        aten.sigmoid_backward(of_cell * cx, f),
        aten.tanh_backward(of_cell * i, g),
        aten.sigmoid_backward(grad_h * squashed, o),
    ]
    of_gates = torch.cat(parts, 1)
    return _narrowed(gates, of_gates, of_cell * f, of_gates.sum(0) if has_bias else None)


@_form
def _thnn_fused_gru_cell(
    inputs: Tensor, hidden: Tensor, hx: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    input_r, input_z, input_n = _wide(inputs, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _wide(hidden, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return _narrowed(inputs, n + z * (hx - n), torch.cat([r, z, n, _wide(hx), hidden_n], 1))


@_form
def _thnn_fused_gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> Any:
    r, z, n, hx, hidden_n = _wide(saved).chunk(5, 1)
    of_z, of_n = aten.sigmoid_backward(grad * (hx - n), z), aten.tanh_backward(grad * (1 - z), n)
    of_r = aten.sigmoid_backward(of_n * hidden_n, r)
    gates = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return _narrowed(saved, *gates, grad * z, *(g.sum(0) if has_bias else None for g in gates))


# The parts of SyncBatchNorm, between which its processes exchange vectors.


@_form
def batch_norm_stats(x: Tensor, eps: float) -> Any:
    ones = x.new_ones(x.shape[1], dtype=statistics_dtype(x.dtype))  # It sets the results' dtype.
    return torch.native_batch_norm(x, ones, None, None, None, True, 0.0, eps)[1:]


@_form
def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> Any:
    counts = counts.to(means.dtype)
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * new)
    return mean, (variance + eps).rsqrt()


def _gain(invstd: Tensor, weight: Tensor | None) -> Tensor:
    return invstd if weight is None else invstd * weight


@_form
def batch_norm_elemt(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, eps: float
) -> Any:
    affine = _gain(invstd, weight), None if bias is None else bias.to(mean.dtype)
    return torch.native_batch_norm(x, *affine, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


@_form
def batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *wanted: bool
) -> Any:
    weighted, plain = bn_gradient_sums(grad, x, mean, invstd)
    affine = _narrowed(mean if weight is None else weight, weighted, plain.clone())
    return plain, weighted / invstd, *affine


@_form
def batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Any:
    gain = _gain(invstd, weight)
    share = -gain / counts.sum()
    slope, shift = share * centred * invstd * invstd, share * plain
    return unfused_input_gradient(grad, x, mean, gain, slope, shift, torch.ones_like(mean))
