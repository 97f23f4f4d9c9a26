"""Records InstanceNorm in a form that can be cut by samples and into bands."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from memfit.autoscale.ops.instance_norm import instance_norm, instance_norm_backward
from memfit.autoscale.ops.reductions import statistics_dtype


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        y, mean, rstd = instance_norm(x, weight, bias, x.shape[1], eps)
        ctx.save_for_backward(x, mean, rstd, weight)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, mean, rstd, weight = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *instance_norm_backward(grad.contiguous(), x, mean, rstd, weight), None
        # The gradient is to be differentiated in its turn, so it is written out.
        pixels, grad = list(range(2, x.ndim)), grad.to(weight.dtype)
        centred = x - x.mean(pixels, True, dtype=weight.dtype)
        invstd = (centred.square().mean(pixels, True) + ctx.eps).rsqrt()
        weighted = grad * (normalised := centred * invstd)
        own = grad - grad.mean(pixels, True) - normalised * weighted.mean(pixels, True)
        of_input = own * invstd * weight.view(-1, *[1] * len(pixels))
        return of_input.to(x.dtype), weighted.sum([0, *pixels]), grad.sum([0, *pixels]), None


def recorded_instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    if running_mean is not None or x.numel() <= x.shape[0] * x.shape[1] or is_dual:
        running = (running_mean, running_var)
        return F.instance_norm(x, *running, weight, bias, use_input_stats, momentum, eps)
    wide = statistics_dtype(x.dtype)
    weight = (
        torch.ones(x.shape[1], dtype=wide, device=x.device) if weight is None else weight.to(wide)
    )
    bias = torch.zeros_like(weight) if bias is None else bias.to(wide)
    if x.is_cpu and x.dtype == wide:  # A CPU's GroupNorm is the faster, and takes channels-last.
        with torch.autocast("cpu", enabled=False):
            return torch.group_norm(x, x.shape[1], weight, bias, eps)
    y: Tensor = _Recorded.apply(x.contiguous(), weight, bias, eps)
    return y
