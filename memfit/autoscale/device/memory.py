"""What torch says of a GPU's memory, under one set of names for every kind and release."""

from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.host import host_memory
from memfit.autoscale.device.torch_private import has_bf16_instructions


class DeviceMemory:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Before torch 2.10, only each kind's own module has these functions.
        self._is_unified = hasattr(torch.accelerator, "get_memory_info")
        self._api: Any = torch.accelerator if self._is_unified else torch.get_device_module(device)

    def free_and_total(self) -> tuple[int, int]:
        ask = self._api.get_memory_info if self._is_unified else self._api.mem_get_info
        try:
            free, total = ask(self.device)
        except RuntimeError:  # Some of Intel's GPUs cannot say what is free.
            total = self.properties().total_memory
            free = total - self.reserved()
        return free, total

    def properties(self) -> Any:
        """Return the object with the device's name and sizes, or None if its kind has none."""
        ask = getattr(torch.get_device_module(self.device), "get_device_properties", None)
        return ask and ask(self.device)

    def statistic(self, name: str) -> int:
        """Return one of the figures of `torch.accelerator.memory_stats`."""
        return int(self._api.memory_stats(self.device).get(name, 0))

    def allocated(self) -> int:
        return self.statistic("allocated_bytes.all.current")

    def reserved(self) -> int:
        return self.statistic("reserved_bytes.all.current")

    def peak_reserved(self) -> int:
        return self.statistic("reserved_bytes.all.peak")

    def reset_peak(self) -> None:
        self._api.reset_peak_memory_stats(self.device)

    def empty_cache(self) -> None:
        self._api.empty_cache()


class _AppleMemory(DeviceMemory):
    """Apple's GPU shares the host's memory, and `torch.mps` has names of its own for it."""

    def free_and_total(self) -> tuple[int, int]:
        total = torch.mps.recommended_max_memory()
        total = min(total, self.reserved() + host_memory()[0])
        return max(0, total - self.reserved()), total

    def statistic(self, name: str) -> int:
        return 0

    def allocated(self) -> int:
        return torch.mps.current_allocated_memory()

    def reserved(self) -> int:
        return torch.mps.driver_allocated_memory()

    def peak_reserved(self) -> int:
        """It keeps no peak, but its allocator holds on to most of what it has taken."""
        return self.reserved()

    def reset_peak(self) -> None:
        pass

    def empty_cache(self) -> None:
        torch.mps.empty_cache()


def current_accelerator() -> torch.device | None:
    """Return the kind of GPU that torch can use here, if there is one."""
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def memory_of(device: torch.device) -> DeviceMemory | None:
    kind = None if device.type == "cpu" else current_accelerator()
    if kind is None or kind.type != device.type:
        return None
    memory = (_AppleMemory if device.type == "mps" else DeviceMemory)(device)
    try:
        memory.free_and_total()
    except (AttributeError, RuntimeError):  # A backend from outside torch need not report it.
        return None
    return memory


def copies_in_background(device: torch.device) -> bool:
    """Say whether memory may be pinned for the device, and copies to it need not block.

    On Apple's GPUs torch pins nothing, and may free a copy's source before it has been read.
    """
    return device.type not in ("cpu", "mps")


def host_bytes(size: int, pinned: bool = False) -> Tensor:
    """The device is named, since the user's default device may be the GPU."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs lack it, and so do some of Intel's."""
    return device.type != "mps" and _has(device, "has_fp64")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return has_bf16_instructions()
    is_supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return bool(is_supported and is_supported()) and _has(device, "has_bfloat16_conversions")


def _has(device: torch.device, feature: str) -> bool:
    """A device has whatever its properties do not deny."""
    memory = memory_of(device)
    return getattr(memory and memory.properties(), feature, True)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
