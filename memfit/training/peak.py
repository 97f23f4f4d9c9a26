"""Measures the memory that a budget covers, from the system's figures and not from the plan's."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from memfit.autoscale.device.host import read_counter
from memfit.autoscale.device.memory import memory_of
from memfit.autoscale.driver.attempt import free_memory

_STATUS = "/proc/self/status"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class PeakMemory:
    """Reports a GPU allocator's peak over the run, or a CPU's over the `measured` blocks."""

    def __init__(self, device: torch.device) -> None:
        self._memory, self._peak = memory_of(device), 0
        if self._memory:
            self._memory.reset_peak()

    @property
    def bytes(self) -> int:
        return max(self._peak, self._memory.peak_reserved()) if self._memory else self._peak

    @contextmanager
    def measured(self, resident: int) -> Iterator[None]:
        """`resident` is what the budget covers and is in memory already."""
        if self._memory:
            yield
            self._peak = self.bytes
            return
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            watch = _polled
        else:
            watch = _high_water_mark
        with _freed_memory_returned(), watch() as growth:
            yield
        self._peak = max(self._peak, resident + growth[0])


def release_memory() -> None:
    """Give back what a finished job has left in the allocators."""
    free_memory()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def _high_water_mark() -> Iterator[list[int]]:
    def mapped() -> int:  # Library code, and a batch that a loader worker has shared.
        return read_counter(_STATUS, "RssFile") + read_counter(_STATUS, "RssShmem")

    Path("/proc/self/clear_refs").write_text("5")
    growth, before = [0], read_counter(_STATUS, "VmRSS") - mapped()
    yield growth
    growth[0] = read_counter(_STATUS, "VmHWM") - mapped() - before


@contextmanager
def _polled() -> Iterator[list[int]]:
    process, done = psutil.Process(), threading.Event()
    growth, before = [0], process.memory_info().rss

    def poll() -> None:
        while not done.wait(0.002):
            growth[0] = max(growth[0], process.memory_info().rss - before)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield growth
    finally:
        done.set()
        thread.join()


@contextmanager
def _freed_memory_returned() -> Iterator[None]:
    """Stop glibc from keeping freed tensors for reuse, which would hide the process's real size."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 17)
    libc.malloc_trim(0)
    try:
        yield
    finally:  # The values that glibc settles on by itself once it has seen large blocks.
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 26)
