"""The elementwise arithmetic of normalisation layers, on maps narrower than their coefficients."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Node
from memfit.autoscale.ops.workspace import Bytes

_SLICE = 1 << 17


def affine(x: Tensor, gain: Tensor, *rest: Tensor) -> Tensor:
    """Return `x * gain`, plus a shift and then the product of two more tensors if `rest` has them.

    It computes in the dtype of `gain` and rounds once. A CPU copies each operand to that dtype
    first, so 16-bit maps are taken a slice at a time.
    """
    if not x.is_cpu or x.dtype == gain.dtype:
        return _widened(x, gain, *rest).to(x.dtype)
    y = torch.empty_like(x)
    for part, *operands in _slices(torch.broadcast_tensors(y, x, gain, *rest)):
        part.copy_(_widened(*operands))
    return y


def _widened(x: Tensor, gain: Tensor, *rest: Tensor) -> Tensor:
    y = torch.mul(x, gain, out=torch.empty_like(x, dtype=gain.dtype))
    if rest:
        y.add_(rest[0])
    return y.addcmul_(*rest[1:]) if rest[1:] else y


def _slices(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    y = tensors[0]
    if y.numel() <= _SLICE:
        yield tensors
        return
    outermost = max(range(y.ndim), key=lambda axis: y.stride(axis) * (y.shape[axis] > 1))
    length = max(1, _SLICE * y.shape[outermost] // y.numel())
    for parts in zip(*(tensor.split(length, outermost) for tensor in tensors), strict=True):
        yield from _slices(parts)


def affine_on_cpu(node: Node) -> Bytes:
    y = node.output
    return 0, 8 * min(y.numel, _SLICE) if y.dtype.itemsize < 4 else 0


def affine_on_gpu(node: Node) -> Bytes:
    return 4 * node.output.numel if node.output.dtype.itemsize < 4 else 0, 0
