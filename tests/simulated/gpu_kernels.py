"""Kernels that GPUs have and the CPU lacks, written from their formulas."""

import torch

_library = torch.library.Library("aten", "IMPL")


def kernel(function):
    _library.impl(function.__name__, function, "PrivateUse1")
    return function


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@kernel
def _thnn_fused_lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


@kernel
def _thnn_fused_lstm_cell_backward_impl(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    grad_hy, grad_cy = (torch.zeros_like(cx) if t is None else t for t in (grad_hy, grad_cy))
    total = grad_hy * o * (1 - cy.tanh() ** 2) + grad_cy
    gates = torch.cat(
        [
            total * g * i * (1 - i),
            total * cx * f * (1 - f),
            total * i * (1 - g * g),
            grad_hy * cy.tanh() * o * (1 - o),
        ],
        1,
    )
    return gates, total * f, gates.sum(0) if has_bias else None


@kernel
def _thnn_fused_gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


@kernel
def _thnn_fused_gru_cell_backward(grad_hy, workspace, has_bias):
    r, z, n, hx, hidden_n = workspace.chunk(5, 1)
    of_z, of_n = grad_hy * (hx - n) * z * (1 - z), grad_hy * (1 - z) * (1 - n * n)
    of_r = of_n * hidden_n * r * (1 - r)
    gates = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return *gates, grad_hy * z, *(each.sum(0) if has_bias else None for each in gates)


def _others(x):
    return [0, *range(2, x.ndim)]


def _spread(vector, x):
    return vector.view(-1, *[1] * (x.ndim - 2))


@kernel
def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x, _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_gather_stats_with_counts(x, means, invstds, old_mean, old_var, rate, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (invstds**-2 - eps + (means - mean) ** 2) / total
    if old_mean is not None:
        old_mean.lerp_(mean, rate)
        old_var.lerp_(variance * total / (total - 1), rate)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (x - _spread(mean, x)) * _spread(invstd if weight is None else invstd * weight, x)
    return y if bias is None else y + _spread(bias, x)


@kernel
def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *wanted):
    plain, weighted = grad.sum(_others(x)), (grad * (x - _spread(mean, x))).sum(_others(x))
    return plain, weighted, weighted * invstd, plain.clone()


@kernel
def batch_norm_backward_elemt(grad, x, mean, invstd, weight, plain, weighted, counts):
    """Like the real kernel, it allocates no map but its result."""
    gain = invstd if weight is None else invstd * weight
    slope, shift = (-gain * each / counts.sum() for each in (weighted * invstd**2, plain))
    x = x if all(each.movedim(1, -1).is_contiguous() for each in (grad, x)) else x.contiguous()
    result = torch.native_batch_norm(x, slope, shift, mean, torch.ones_like(mean), False, 0, 0)[0]
    return result.addcmul_(grad, _spread(gain, x))
