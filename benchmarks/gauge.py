"""A device's own account of its memory, never the planner's."""

import gc
from pathlib import Path

import torch

from benchmarks.devices import device_named
from memfit.autoscale.device.host import read_counter
from memfit.autoscale.device.memory import memory_of

# glibc returns each freed tensor to the system, so that the resident size is what is live.
FOR_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}


class GpuGauge:
    def __init__(self, device: str) -> None:
        self._memory = memory_of(device_named(device))

    def start(self, held: int = 0) -> None:
        gc.collect()
        self._memory.empty_cache()
        self.reset_peak()

    def reset_peak(self) -> None:
        self._memory.reset_peak()

    def live(self) -> int:
        return self._memory.allocated()

    def live_peak(self) -> int:
        return self._memory.statistic("allocated_bytes.all.peak")

    def peak(self) -> int:
        return self._memory.peak_reserved()


class HostGauge:
    """Measures the growth of a Linux process that was started with `FOR_MEMORY`."""

    def start(self, held: int = 0) -> None:
        """`held` counts too, though it is in memory already."""
        gc.collect()
        self.reset_peak()
        self._zero = read_counter("/proc/self/status", "VmRSS") - held

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def live(self) -> int:
        return read_counter("/proc/self/status", "VmRSS") - self._zero

    def peak(self) -> int:
        return read_counter("/proc/self/status", "VmHWM") - self._zero

    live_peak = peak


Gauge = GpuGauge | HostGauge


def gauge_for(device: str) -> Gauge:
    return HostGauge() if device == "cpu" else GpuGauge(device)


def bytes_of(model: torch.nn.Module) -> int:
    """Count each tensor once. nnU-Net's `state_dict` lists one under up to four names."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
