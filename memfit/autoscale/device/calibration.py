"""Measures the constants of the cost model on a device, in a fraction of a second."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.device.host import pinnable_bytes
from memfit.autoscale.device.memory import (
    DeviceMemory,
    copies_in_background,
    host_bytes,
    synchronize,
)

FULL_ROOM = 1 << 28
"""With so many bytes free, every probe has its full size. With fewer they shrink to fit."""
_SECONDS_EACH = 0.02
_LEAST_STREAMED_BYTES = 1 << 25
_COPIED_BYTES = 1 << 23
_CHANNELS, _MOST_SIDE = 64, 128
_IN_A_PROGRAM = 2
"""A program's call costs so many bare ones, as it also finds operands and frees results."""
_MOST_WORKSPACE = 2.0
"""cuDNN takes more only where it is there to take, and else picks another algorithm."""
_CLEARLY_FASTER, _ROUNDING = 0.85, 0.02


@torch.no_grad()
def calibrate(
    memory: DeviceMemory, dtype: torch.dtype, nominal: Hardware, room: int = FULL_ROOM
) -> Hardware:
    """Return `nominal` with the device's own rates in `dtype`. It draws no random number."""
    device = memory.device
    tiny = torch.zeros(1, 8, 8, 8, dtype=dtype, device=device)
    tiny_kernel = tiny.new_zeros(8, 8, 3, 3)
    F.linear(tiny, tiny[0, 0], tiny[0, 0, 0])  # cuBLAS takes its lasting workspace at first use.
    flops_per_second, workspace = _convolution(memory, dtype, room // 8)
    call = _seconds(lambda: torch.ops.aten.relu.default(self=tiny), device)
    heavy_call = _seconds(lambda: F.conv2d(tiny, tiny_kernel), device)
    pinned, pageable = _bus_speeds(device, min(_COPIED_BYTES, room // 2 + 1))
    ranks = tuple(rank for rank in (2, 3) if _gains_from_channels_last(device, dtype, rank, room))
    return replace(
        nominal,
        flops_per_second=_rounded(flops_per_second),
        bytes_per_second=_rounded(_bandwidth(memory, room // 2)),
        offload_bytes_per_second=_rounded(pinned),
        pageable_bytes_per_second=_rounded(min(pageable, pinned)),
        pinnable_bytes=pinnable_bytes(),
        call_seconds=_rounded(_IN_A_PROGRAM * call),
        heavy_call_seconds=_rounded(_IN_A_PROGRAM * heavy_call),
        convolution_workspace=workspace,
        channels_last_ranks=ranks,
        resizes_round_once=dtype.itemsize == 2 and _resizes_round_once(device, dtype),
    )


def _rounded(rate: float) -> float:
    """Round to half an octave, so that noise seldom gives the same GPU another plan."""
    return math.pow(2, round(2 * math.log2(rate)) / 2)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """Time one call, among so many in a row that waiting for the last does not count."""
    call()
    synchronize(device)
    count = 1
    while True:
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize(device)
        elapsed = time.perf_counter() - start
        if elapsed >= _SECONDS_EACH:
            return elapsed / count
        count *= 2


def _bandwidth(memory: DeviceMemory, most_bytes: int) -> float:
    cache = getattr(memory.properties(), "L2_cache_size", 0)
    size = min(max(2 * cache, _LEAST_STREAMED_BYTES), most_bytes)
    data = torch.zeros(size // 4 + 1, dtype=torch.float32, device=memory.device)
    return 2 * data.nbytes / _seconds(data.neg_, memory.device)


def _bus_speeds(device: torch.device, size: int) -> tuple[float, float]:
    """Return the bytes a second to pinned memory, and to pageable memory."""
    data = torch.zeros(size, dtype=torch.uint8, device=device)

    def speed(pinned: bool) -> float:
        host = host_bytes(size, pinned)
        return size / _seconds(lambda: host.copy_(data, non_blocking=pinned), device)

    pageable = speed(False)
    try:
        return speed(copies_in_background(device)), pageable
    except RuntimeError:  # Pinning is refused, so offload will be to pageable memory too.
        return pageable, pageable


def _convolution(memory: DeviceMemory, dtype: torch.dtype, most_bytes: int) -> tuple[float, float]:
    """Return its FLOPs a second, and its workspace in units of its input and output."""
    pixels = most_bytes // dtype.itemsize // _CHANNELS
    side = min(max(math.isqrt(pixels // 4), 1), _MOST_SIDE)
    x = torch.ones(4, _CHANNELS, side, side, dtype=dtype, device=memory.device)
    kernel = x.new_ones(_CHANNELS, _CHANNELS, 3, 3)
    seconds = _seconds(lambda: F.conv2d(x, kernel, padding=1), memory.device)
    # Reading the peak would mean resetting it, under the user.
    before = memory.statistic("allocated_bytes.all.allocated")
    y = F.conv2d(x, kernel, padding=1)
    taken = memory.statistic("allocated_bytes.all.allocated") - before - y.nbytes
    workspace = min(max(round(4 * taken / (x.nbytes + y.nbytes)) / 4, 1.0), _MOST_WORKSPACE)
    # cuDNN picks an algorithm for each shape, so one that takes nothing proves nothing there.
    takes_none = taken <= 0 and not x.is_cuda
    return 2 * y.numel() * kernel[0].numel() / seconds, 0.0 if takes_none else workspace


def _waves(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.arange(math.prod(shape), device=device).sin().to(dtype).view(shape) / 8


def _resizes_round_once(device: torch.device, dtype: torch.dtype) -> bool:
    """A few values may still differ, where the two kernels add in another order."""

    def is_alike(rank: int, mode: str) -> bool:
        x = _waves(device, dtype, 1, 2, *[5] * rank)
        narrow, wide = (F.interpolate(each, [11] * rank, mode=mode) for each in (x, x.float()))
        return float((narrow != wide.to(dtype)).float().mean()) < _ROUNDING

    try:
        return is_alike(2, "bilinear") and is_alike(3, "trilinear")
    except NotImplementedError:
        return False


def _gains_from_channels_last(
    device: torch.device, dtype: torch.dtype, rank: int, room: int
) -> bool:
    """Say whether both passes of a convolution are clearly faster so, with the same results."""
    pixels = min(room // 32 // dtype.itemsize // _CHANNELS, 4 * _MOST_SIDE**2)
    side, ones = max(int(pixels ** (1 / rank)), 2), [1] * rank
    waves = partial(_waves, device, dtype)

    def both_passes(x: Tensor) -> list[Tensor]:
        settings = ones, ones, ones, False, [0] * rank, 1
        y = torch.convolution(x, kernel, None, *settings)
        wanted = [True, True, False]
        return [y, *torch.ops.aten.convolution_backward(x, x, kernel, None, *settings, wanted)[:2]]

    kernel, usual = waves(_CHANNELS, _CHANNELS, *[3] * rank), waves(1, _CHANNELS, *[side] * rank)
    other = usual.movedim(1, -1).contiguous().movedim(-1, 1)
    before, after = (_seconds(partial(both_passes, x), device) for x in (usual, other))
    if after >= _CLEARLY_FASTER * before:
        return False
    pairs = zip(both_passes(usual), both_passes(other), strict=True)
    return all((a - b).abs().max() <= _ROUNDING * a.abs().max() for a, b in pairs)
