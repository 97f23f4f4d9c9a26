"""The operators that BatchNorm and a few others are taken apart into.

They are made of stock torch operators that every device has. Statistics and coefficients are
float32 or wider, whatever the activations are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

MASK_ALIGNMENT = 8
"""In elements, for the rows of the memory-efficient attention kernel's mask."""


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def unambiguous(x: Tensor) -> Tensor:
    """The same view, where a leading axis of one has the stride it would have in a larger batch.

    Views leave that stride arbitrary. Some kernels then mistake the layout, and the CPU's
    BatchNorm backward silently returns wrong sums.
    """
    if x.ndim < 2 or len(x) != 1:
        return x
    inner = x.stride()[1:]
    extent = max(size * stride for size, stride in zip(x.shape[1:], inner, strict=True))
    return x if x.stride(0) >= extent else x.as_strided(x.shape, (extent, *inner))


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


def bn_moments(x: Tensor) -> Tensor:
    """Each channel's mean and biased variance, as two rows."""
    if x.is_cuda:
        return torch.stack(torch.batch_norm_update_stats(x, None, None, 0.0))
    if x.ndim == 4 and x.stride(1) == 1 and x.dtype.itemsize >= 4:
        # Column by column, so that no single sum grows long enough to lose digits.
        rows = x.permute(0, 2, 3, 1).reshape(-1, x.shape[3] * x.shape[1])
        columns = torch.batch_norm_update_stats(rows, None, None, 0.0)
        return merged_moments(*(moment.view(-1, x.shape[1]) for moment in columns))
    # Vectorised passes beat the CPU's scalar statistics kernel about fourfold.
    axes = [0, *range(2, x.ndim)]
    mean = x.mean(axes, dtype=statistics_dtype(x.dtype))
    centred = x - _per_channel(mean, x)
    if x.ndim > 2 and x.stride(-1) == 1:  # Row by row, for the same reason.
        centred = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
    return torch.stack([mean, centred.square_().sum(axes) / (x.numel() // x.shape[1])])


def merged_moments(means: Tensor, variances: Tensor) -> Tensor:
    """Of groups of equal size, by the law of total variance, which cancels no digits."""
    between, mean = torch.var_mean(means, dim=0, correction=0)
    return torch.stack([mean, variances.mean(dim=0) + between])


def bn_running(running: Tensor, observed: Tensor, momentum: float, correction: float) -> Tensor:
    return (running * (1 - momentum) + observed * (momentum * correction)).to(running.dtype)


def bn_invstd(var: Tensor, eps: float) -> Tensor:
    return (var + eps).rsqrt()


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
    """Each channel's sums of `grad * normalised x` and of `grad`: the affine gradients."""
    # The weight does not enter these sums. It only sets their dtype.
    grad, x, wanted = unambiguous(grad), unambiguous(x), [False, True, True]
    sums = aten.native_batch_norm_backward(
        grad, x, invstd, None, None, mean, invstd, True, 0, wanted
    )
    return tuple(sums[1:])


def bn_gain(invstd: Tensor, weight: Tensor | None) -> Tensor:
    return invstd.clone() if weight is None else invstd * weight


def bn_corrections(
    gain: Tensor, invstd: Tensor, grad_weight: Tensor, grad_bias: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The slope and shift by which the batch's statistics act back on each input."""
    share = gain / -count
    return share * invstd * grad_weight, share * grad_bias, torch.ones_like(gain)


def bn_input_gradient(
    grad: Tensor, x: Tensor, mean: Tensor, gain: Tensor, slope: Tensor, shift: Tensor, ones: Tensor
) -> Tensor:
    """`gain * grad + slope * (x - mean) + shift`, in two passes."""
    correction = torch.native_batch_norm(x, slope, shift, mean, ones, False, 0.0, 0.0)[0]
    return correction.addcmul_(grad, _per_channel(gain, x))


def bn_frozen_input_gradient(grad: Tensor, gain: Tensor) -> Tensor:
    return (grad * _per_channel(gain, grad)).to(grad.dtype)


def target_weight(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """What `nll_loss` divides by, from the labels alone."""
    counted = target != ignore_index
    if weight is None:
        return counted.sum().to(dtype)
    return (weight[(target * counted).long()] * counted).sum().to(dtype)


def blank(
    size: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Stands in for a tensor of which only the shape and layout are read."""
    return torch.empty_permuted(size, tuple(order), dtype=dtype, device=device)


def filled(
    size: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: torch.device, fill: Any
) -> Tensor:
    return blank(size, order, dtype, device).fill_(fill)


def overwritten(
    self: Tensor,
    size: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """The result of `copy_`, which depends on the source alone."""
    return blank(size, order, dtype, device).copy_(self)


def on_copy(op: Callable[..., Any], written: str) -> Callable[..., Any]:
    """An operator that leaves alone the argument it would write to."""

    def call(**args: Any) -> Any:
        return op(**args | {written: args[written].clone()})

    return call


def on_blank(op: Callable[..., Any], like: Tensor, output: int | None = None) -> Callable[..., Any]:
    """A random operator applied to fresh memory, laid out like `like` so that it draws the same."""
    size, stride, dtype, device = like.shape, like.stride(), like.dtype, like.device

    def call(**args: Any) -> Any:
        drawn = op(torch.empty_strided(size, stride, dtype=dtype, device=device), **args)
        return drawn if output is None else drawn[output]

    return call


def on_contiguous(op: Callable[..., Any]) -> Callable[..., Any]:
    """For kernels that assume, without checking, that their inputs share one dense layout."""

    def call(**args: Any) -> Any:
        return op(**{k: v.contiguous() if isinstance(v, Tensor) else v for k, v in args.items()})

    return call


def on_attention_layouts(op: Callable[..., Any], efficient: bool) -> Callable[..., Any]:
    """CUDA's attention counts on strides that are lost when pieces are joined or offloaded."""

    def call(**args: Any) -> Any:
        if "logsumexp" in args:
            args["logsumexp"] = args["logsumexp"].contiguous()
        if efficient and "out" in args:
            args["out"] = args["out"].transpose(1, 2).contiguous().transpose(1, 2)
        if efficient and args["attn_bias"] is not None:
            args["attn_bias"] = _with_aligned_rows(args["attn_bias"])
        return op(**args)

    return call


def _with_aligned_rows(mask: Tensor) -> Tensor:
    *outer, inner = mask.stride()
    if inner == 1 and not any(n % MASK_ALIGNMENT for n in (*outer, mask.storage_offset())):
        return mask
    # What is only repeated, over heads for instance, is not copied.
    distinct = mask[tuple(slice(None if stride else 1) for stride in outer)]
    columns = mask.shape[-1]
    padded = mask.new_zeros(*distinct.shape[:-1], columns + -columns % MASK_ALIGNMENT)
    return padded[..., :columns].copy_(distinct).expand(mask.shape)
