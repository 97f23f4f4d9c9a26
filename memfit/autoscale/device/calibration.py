"""Measures the constants of the cost model on a device, in a fraction of a second."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional as F

from memfit.autoscale.device.hardware import Hardware

_SECONDS_EACH = 0.02
_LEAST_STREAMED_BYTES = 1 << 25
_COPIED_BYTES = 1 << 23
_MAPS = 4, 64, 128, 128
_IN_A_PROGRAM = 2
"""Against a bare call: a program also finds its operands, and keeps or frees its results."""
_MOST_WORKSPACE = 2.0
"""cuDNN takes more only where it is there to take, and else picks another algorithm."""


@torch.no_grad()
def calibrate(device: torch.device, dtype: torch.dtype, nominal: Hardware) -> Hardware:
    """`nominal` with the device's own rates, for work in `dtype`. It draws no random number."""
    tiny = torch.zeros(1, 8, 8, 8, dtype=dtype, device=device)
    tiny_kernel = tiny.new_zeros(8, 8, 3, 3)
    F.linear(tiny, tiny[0, 0], tiny[0, 0, 0])  # cuBLAS takes its lasting workspace at first use.
    flops_per_second, workspace = _convolution(device, dtype)
    call = _seconds(lambda: torch.ops.aten.relu.default(self=tiny), device)
    heavy_call = _seconds(lambda: F.conv2d(tiny, tiny_kernel), device)
    return replace(
        nominal,
        flops_per_second=_rounded(flops_per_second),
        bytes_per_second=_rounded(_bandwidth(device)),
        offload_bytes_per_second=_rounded(_bus_speed(device)),
        call_seconds=_rounded(_IN_A_PROGRAM * call),
        heavy_call_seconds=_rounded(_IN_A_PROGRAM * heavy_call),
        convolution_workspace=min(max(round(4 * workspace) / 4, 1.0), _MOST_WORKSPACE),
    )


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _rounded(rate: float) -> float:
    """To half an octave, so that noise seldom gives the same card another plan."""
    return math.pow(2, round(2 * math.log2(rate)) / 2)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """For one call, among so many in a row that waiting for the last one does not count."""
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


def _bandwidth(device: torch.device) -> float:
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    data = torch.zeros(max(2 * cache, _LEAST_STREAMED_BYTES) // 4, device=device)
    return 2 * data.nbytes / _seconds(data.neg_, device)


def _bus_speed(device: torch.device) -> float:
    data = torch.zeros(_COPIED_BYTES, dtype=torch.uint8, device=device)
    try:
        host = torch.empty(_COPIED_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    except RuntimeError:  # Then offload will be to pageable memory too.
        host = torch.empty(_COPIED_BYTES, dtype=torch.uint8)
    return data.nbytes / _seconds(lambda: host.copy_(data, non_blocking=True), device)


def _convolution(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Its FLOPs a second, and its workspace in units of its input and output."""

    def ever_allocated() -> int:  # Reading the peak would mean resetting it, under the user.
        stats = torch.cuda.memory_stats(device) if device.type == "cuda" else {}
        return int(stats.get("allocated_bytes.all.allocated", 0))

    x = torch.ones(_MAPS, dtype=dtype, device=device)
    kernel = x.new_ones(x.shape[1], x.shape[1], 3, 3)
    seconds = _seconds(lambda: F.conv2d(x, kernel, padding=1), device)
    before = ever_allocated()
    y = F.conv2d(x, kernel, padding=1)
    workspace = ever_allocated() - before - y.nbytes
    return 2 * y.numel() * kernel[0].numel() / seconds, workspace / (x.nbytes + y.nbytes)
