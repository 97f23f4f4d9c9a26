"""What a plan may do, and the memory it has."""

from dataclasses import dataclass
from typing import Literal

from memfit.autoscale.device.hardware import Hardware


@dataclass(frozen=True)
class Options:
    micro_batch: int | None
    checkpointing: bool | Literal["auto"]
    offload: bool
    exact: bool

    def __post_init__(self) -> None:
        size = self.micro_batch
        if size is not None and (isinstance(size, bool) or not isinstance(size, int) or size < 1):
            raise ValueError(f"micro_batch must be a whole number from 1 up, or None, not {size!r}")
        if self.checkpointing != "auto" and not isinstance(self.checkpointing, bool):
            raise ValueError(
                f"checkpointing must be 'auto', True or False, not {self.checkpointing!r}"
            )

    def asks_for_savings(self, batch: int) -> bool:
        return self.checkpointing is True or (self.micro_batch or batch) < batch


@dataclass(frozen=True)
class Room:
    """Converts between the tensors that a step allocates and the memory that a budget covers."""

    budget: int | None
    """None asks for the smallest plan."""
    resident: int
    """Weights, gradients, optimiser state and whatever else is on the device between steps."""
    hardware: Hardware

    def peak(self, step_bytes: float, convolutions: int) -> int:
        return round(self._fixed(convolutions) + self.hardware.allocator.reserved(step_bytes))

    def limit(self, convolutions: int) -> float | None:
        if self.budget is None:
            return None
        return self.hardware.allocator.live(self.budget - self._fixed(convolutions))

    def fits(self, peak: int) -> bool:
        return self.budget is not None and peak <= self.budget

    def _fixed(self, convolutions: int) -> int:
        hardware = self.hardware
        return self.resident + hardware.context_bytes + convolutions * hardware.convolution_bytes
