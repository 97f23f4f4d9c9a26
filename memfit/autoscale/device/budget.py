"""Budgets as people write them. The command line reads one without loading torch."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from memfit.autoscale.device.host import host_memory

if TYPE_CHECKING:
    from memfit.autoscale.device.accelerator import Accelerator
    from memfit.autoscale.device.hardware import Hardware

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
    def parse(cls, budget: int | float | str) -> Budget:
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

    def __str__(self) -> str:
        return {"bytes": f"{self.amount:.0f}", "%": f"{self.amount}%"}.get(self.unit, self.unit)

    def in_bytes(self, accelerator: Accelerator | None, held: int) -> int | None:
        """Return it for the GPU, or else for the host, where `held` bytes are in use already.

        None for "min".
        """
        if self.unit in ("bytes", "min"):
            return int(self.amount) or None
        if accelerator:
            free = min(accelerator.available * SHARE_OF_FREE, accelerator.largest_budget)
            total = accelerator.total
        else:
            unused, total = host_memory()
            free = (unused + held) * SHARE_OF_FREE
        return int(total * self.amount / 100 if self.unit == "%" else free)


@dataclass(frozen=True)
class MemoryLimit:
    """Converts between the tensors that a step allocates and the memory that a budget covers."""

    budget: int | None
    """None asks for the smallest plan."""
    resident: int
    """Weights, gradients, optimiser state and whatever else is on the device between steps."""
    hardware: Hardware
    update: int = 0
    """The optimiser's step takes so many bytes for the new gradients and its temporaries."""

    def peak(self, step_bytes: float, convolutions: int) -> int:
        reserved = self.hardware.allocator.reserved(max(step_bytes, self.update))
        return round(self.fixed(convolutions) + reserved)

    def for_tensors(self, convolutions: int) -> float | None:
        if self.budget is None:
            return None
        return self.hardware.allocator.live(self.budget - self.fixed(convolutions))

    def fits(self, peak: int) -> bool:
        return self.budget is not None and peak <= self.budget

    def fixed(self, convolutions: int) -> int:
        hardware = self.hardware
        return self.resident + hardware.context_bytes + convolutions * hardware.convolution_bytes
