"""Which autocast a step runs under, and fp16's loss scale."""

from dataclasses import dataclass

import torch

from memfit.autoscale.device import cuda
from memfit.autoscale.device.memory import has_fast_bf16

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = (None, "auto", *_DTYPES)


def autocast_dtype(precision: str | None, device: torch.device) -> torch.dtype | None:
    if precision is None:
        enabled = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if enabled else None
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return cuda.fastest_16_bits(device)
    return torch.bfloat16 if has_fast_bf16(device) else None


@dataclass
class LossScale:
    """Keeps the scale as large as fp16 gradients allow, so that few of them underflow."""

    value: float = 2.0**16
    clean_steps: int = 0

    GROWTH_INTERVAL = 2000
    SMALLEST = 2.0**-8

    def lowered(self, attempt: int) -> float | None:
        """Return the scale for a repeat after an overflow. It falls ever faster, then gives up."""
        factor = 2.0 ** (attempt * (attempt + 1) // 2)
        previous = 2.0 ** (attempt * (attempt - 1) // 2)
        if self.value / previous <= self.SMALLEST:
            return None
        return max(self.value / factor, self.SMALLEST)

    def succeeded(self, value: float) -> None:
        self.clean_steps = self.clean_steps + 1 if value == self.value else 0
        self.value = value
        if self.clean_steps >= self.GROWTH_INTERVAL:
            self.value, self.clean_steps = value * 2, 0
