"""A device's own account of its memory, never the planner's."""

import gc
from pathlib import Path

import torch

from memfit.autoscale.device.host import read_counter

# glibc returns each freed tensor to the system, so that the resident size is what is live.
FOR_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}


class CardGauge:
    def __init__(self, device: str) -> None:
        self._device = device

    def start(self, held: int = 0) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        self.reset_peak()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def live(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def live_peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)


class HostGauge:
    """The growth of a Linux process that was started with `FOR_MEMORY`."""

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


Gauge = CardGauge | HostGauge


def gauge_for(device: str) -> Gauge:
    return HostGauge() if device == "cpu" else CardGauge(device)


def bytes_of(model: torch.nn.Module) -> int:
    """Each tensor once. nnU-Net's `state_dict` lists one under up to four names."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
