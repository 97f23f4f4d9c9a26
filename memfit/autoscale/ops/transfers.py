"""The copies between the host and the GPU: of a piece of the batch, a weight or a gradient."""

import math
from itertools import product

import torch
from torch import Tensor

from memfit.autoscale.device.host_tensor import loaded, offloaded
from memfit.autoscale.device.memory import copies_in_background
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.rules import elementwise
from memfit.autoscale.ops.spec import define

_MOST_COPIES = 1024


def fetched(self: Tensor, order: tuple[int, ...], device: torch.device) -> Tensor:
    """Copy without blocking, which is safe since a step ends by waiting for the GPU.

    A band of a pinned image has a gap after each channel. Torch would close those in pageable
    memory, from which a copy blocks, so each unbroken run is copied by itself.
    """
    result = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
    source, target = self.permute(order), result.permute(order)
    outer = 0
    while not source[(0,) * outer].is_contiguous() and self.is_pinned():
        outer += 1
    runs = source.shape[:outer] if math.prod(source.shape[:outer]) <= _MOST_COPIES else ()
    for run in product(*map(range, runs)):
        target[run].copy_(source[run], non_blocking=copies_in_background(device))
    return result


def fetched_shapes(self: Tensor, order: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty_like(self, device=device)


define(fetched, splits=elementwise, takes_any_strides=True, gpu_workspace=workspace.nothing)
define(
    loaded, offloaded, takes_any_strides=True, moves_bytes=False, gpu_workspace=workspace.nothing
)
