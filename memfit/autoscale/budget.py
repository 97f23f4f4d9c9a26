"""Budgets as people write them, and what a device has."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from memfit.autoscale.hardware import hardware_of
from memfit.autoscale.host import host_memory

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_AMOUNT = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*([a-z]*|%)")
SHARE_OF_FREE = 0.9


@dataclass(frozen=True)
class Budget:
    amount: float
    unit: str
    """One of "bytes", "%", "auto" and "min"."""

    @classmethod
    def parse(cls, budget: int | float | str) -> "Budget":
        text = str(budget).strip().lower()
        if text in ("auto", "min"):
            return cls(0, text)
        match = _AMOUNT.fullmatch(text)
        if match and math.isfinite(amount := float(match[1])):
            if match[2] == "%" and 0 < amount <= 100:
                return cls(amount, "%")
            if match[2] in _UNITS and amount * _UNITS[match[2]] >= 1:
                return cls(round(amount * _UNITS[match[2]]), "bytes")
        raise ValueError(
            f"{budget!r} is not a memory budget. Give a number of bytes, a size such as '6GB' or "
            "'7.5GiB', a share of the device such as '80%', 'auto' or 'min'."
        )

    def in_bytes(self, device: torch.device, held: int) -> int | None:
        """None for "min". `held` is what the budget covers and is on a CPU already."""
        if self.unit in ("bytes", "min"):
            return int(self.amount) or None
        free, total = _device_memory(device, held)
        return int(total * self.amount / 100 if self.unit == "%" else free * SHARE_OF_FREE)


def _device_memory(device: torch.device, held: int) -> tuple[int, int]:
    """What this process could have in all, and what the device has."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        ours = torch.cuda.memory_reserved(device) + hardware_of(device).context_bytes
        return min(free + ours, total), total
    free, total = host_memory()
    return free + held, total


@contextmanager
def allocator_capped(device: torch.device, budget: int | None) -> Iterator[None]:
    """Make CUDA fail past the budget. On Windows it would spill to host memory and crawl."""
    if device.type != "cuda" or budget is None:
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    allowed = max(budget - hardware_of(device).context_bytes, 0)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(before, allowed / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
