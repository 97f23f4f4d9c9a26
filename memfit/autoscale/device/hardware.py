"""The constants of the cost model."""

import math
from dataclasses import dataclass, replace

import torch

MB = 10**6
# With AVX2 the weight gradient is slower in channels-last, so the copies that this saves outweigh
# it only in thin convolutions: at FC-HarDNet's 73 FLOPs a byte, and not at DeepLabV3+'s 128.
_CHANNELS_LAST_BELOW = {"AVX2": 90.0}
# It takes over three times as long there once a sample's maps outgrow the cache.
_CHANNELS_LAST_PIXELS = {"AVX2": 512 * 512}
_INSTRUCTIONS = torch.backends.cpu.get_cpu_capability()


@dataclass(frozen=True, kw_only=True)
class Allocator:
    """Says how far an allocator's reserve exceeds the live tensors."""

    factor: float
    gaps: float = 0.0
    """Between the tensors, as a share of them, up to `most_gap_bytes`."""
    most_gap_bytes: int = 0
    page_bytes: int = 0
    """It grows by whole pages of this size, and only after it has checked its cap."""

    def reserved(self, live: float) -> float:
        return live * self.factor + min(live * self.gaps, self.most_gap_bytes)

    def live(self, reserved: float) -> float:
        past_the_gaps = (reserved - self.most_gap_bytes) / self.factor
        return max(reserved / (self.factor + self.gaps), past_the_gaps)


EXACT = Allocator(factor=1.01)
# The two ways of torch's caching allocators. test_caching_allocator.py simulates them.
EXPANDABLE_SEGMENTS = Allocator(factor=1.03, gaps=0.7, most_gap_bytes=400 * MB, page_bytes=20 << 20)
FIXED_SEGMENTS = Allocator(factor=1.05, gaps=0.85, most_gap_bytes=1000 * MB)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Only ratios of times matter to the planner, so one set of rates serves all processors."""

    kind: str
    flops_per_second: float
    bytes_per_second: float
    offload_bytes_per_second: float
    call_seconds: float
    heavy_call_seconds: float
    """A convolution or a matrix product takes this long, however small its micro-batch is."""
    context_bytes: int
    """The driver's context and the libraries' state take so many bytes."""
    convolution_bytes: int
    """Each distinct convolution's generated kernels take so many bytes."""
    allocator: Allocator
    banded_convolution_bytes: int = 0
    """Each run of a convolution in bands, whose heights differ, takes so many more."""
    channels_last_ranks: tuple[int, ...] = ()
    """Convolutions in 2-D, in 3-D or both are measured to be faster in channels-last, and right."""
    channels_last_below: float = math.inf
    """They gain below so many FLOPs for each byte of their maps."""
    channels_last_pixels: float = math.inf
    """They still gain with so many pixels in one sample's largest map."""
    resizes_round_once: bool = False
    """A map of 16 bits is resized to the same values as by way of float32."""
    recording_seconds: float = 25e-6
    """Recording takes so long for each call."""
    overlaps_offload: bool = False
    """This says whether a piece is copied to the store while the work goes on."""
    pinnable_bytes: float = math.inf
    """So much can be offloaded at the full rate. The rest goes to pageable memory."""
    pageable_bytes_per_second: float = math.inf
    convolution_workspace: float = 1.0
    """This is a GPU's workspace, in units of a convolution's input and output."""
    call_weight: float = 1.0
    """The search counts a call at so many times its time.

    Of plans that take nearly the same time, it so prefers the one that asks least of the host.
    """

    def storing(self, size: int) -> "Hardware":
        """Return it with the mean rate at which so many bytes would be offloaded."""
        if size <= self.pinnable_bytes:
            return self
        pinned = self.pinnable_bytes / self.offload_bytes_per_second
        pageable = (size - self.pinnable_bytes) / self.pageable_bytes_per_second
        return replace(self, offload_bytes_per_second=size / (pinned + pageable))

    def weighted(self) -> "Hardware":
        return replace(
            self,
            call_seconds=self.call_seconds * self.call_weight,
            heavy_call_seconds=self.heavy_call_seconds * self.call_weight,
        )


CPU = Hardware(
    kind="cpu",
    flops_per_second=2.4e11,
    bytes_per_second=3e10,
    offload_bytes_per_second=1.5e9,
    call_seconds=15e-6,
    heavy_call_seconds=120e-6,
    context_bytes=2 * MB,
    convolution_bytes=300_000,
    banded_convolution_bytes=150_000,
    allocator=EXACT,
    channels_last_ranks=(2,) if _INSTRUCTIONS in ("AVX2", "AVX512") else (),
    channels_last_below=_CHANNELS_LAST_BELOW.get(_INSTRUCTIONS, math.inf),
    channels_last_pixels=_CHANNELS_LAST_PIXELS.get(_INSTRUCTIONS, math.inf),
)
GPU = Hardware(
    kind="gpu",
    flops_per_second=8e12,
    bytes_per_second=2.5e11,
    offload_bytes_per_second=6e9,
    call_seconds=15e-6,
    heavy_call_seconds=60e-6,
    context_bytes=500 * MB,
    convolution_bytes=0,
    allocator=EXPANDABLE_SEGMENTS,
    resizes_round_once=True,
    overlaps_offload=True,
    call_weight=3,
)
"""Estimates use this entry-level GPU, from data sheets and reports. A real one is measured."""
