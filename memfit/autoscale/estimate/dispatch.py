"""The kernels that torch would choose on a GPU, where it cannot ask one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ops.attention import MASK_ALIGNMENT
from memfit.autoscale.state.step import widened

aten = torch.ops.aten

_HALVES = torch.float16, torch.bfloat16
# CUDA's autocast runs these in float32, where the CPU's leaves them in 16 bits.
_IN_FLOAT32 = {
    *(F.interpolate, F.group_norm, F.layer_norm, F.softmax, F.log_softmax, Tensor.__pow__),
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("softmax", "log_softmax", "sum", "exp", "pow")
    ),
}


class CudaCasts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
            args = private.tree_map_only(Tensor, widened, args)
        return func(*args, **(kwargs or {}))


@contextmanager
def cuda_kernels(device_type: str) -> Iterator[None]:
    """Have shadows of that device type pick CUDA's kernels. Real tensors go on as before."""
    key = f"Autograd{device_type.upper()}"
    with private.kernels_overridden(key, scaled_dot_product_attention=_attention, dropout=_dropout):
        yield


def _is_recorded(tensor: Tensor) -> bool:
    return isinstance(tensor, private.FakeTensor) or bool(getattr(tensor, "ref", None))


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    if _is_recorded(x) and train and 0 < p < 1 and x.numel():
        return torch.native_dropout(x, p, train)[0]
    return private.composite(aten.dropout.default, x, p, train)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Pick as a GPU of compute capability 8 does, within what `sdpa_kernel` allows."""
    operands, options = (query, key, value), (dropout_p, is_causal)
    if not _is_recorded(query):
        usual = aten.scaled_dot_product_attention.default
        return private.composite(
            usual, *operands, attn_mask, *options, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -math.inf))
    fused = all(t.ndim == 4 and t.stride(-1) == 1 and len(t) == len(query) for t in operands)
    same_heads = fused and all(t.shape[1] == query.shape[1] for t in operands)
    half = query.dtype in _HALVES and (same_heads or (fused and enable_gqa))
    aligned = not any(t.shape[-1] * t.dtype.itemsize % 16 for t in operands)
    widths = {t.shape[-1] for t in operands}
    training = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
    allowed = torch.backends.cuda

    flash = half and attn_mask is None and len(widths) == 1 and max(widths) <= 256
    if flash and allowed.flash_sdp_enabled():
        (width,) = widths
        padded = [F.pad(t, (0, -width % 8)) if width % 8 else t for t in operands]
        kernel = aten._scaled_dot_product_flash_attention
        return kernel(*padded, *options, scale=scale or width**-0.5)[0][..., :width]
    efficient = same_heads and aligned and query.dtype != torch.float64
    if efficient and allowed.mem_efficient_sdp_enabled():
        bias = None if attn_mask is None else _padded(attn_mask).expand(*query.shape[:3], -1)
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(*operands, bias, training, *options, scale=scale)[0]
    if half and aligned and max(widths) <= 128 and allowed.cudnn_sdp_enabled():
        kernel = aten._scaled_dot_product_cudnn_attention
        return kernel(*operands, attn_mask, training, *options, scale=scale)[0]
    kernel = aten._scaled_dot_product_attention_math
    return kernel(*operands, attn_mask, *options, scale=scale, enable_gqa=enable_gqa)[0]


def _padded(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and not any(n % MASK_ALIGNMENT for n in mask.stride()[:-1]):
        return mask
    columns = mask.shape[-1]
    return F.pad(mask, (0, MASK_ALIGNMENT - columns % MASK_ALIGNMENT))[..., :columns]
