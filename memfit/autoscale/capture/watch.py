"""Notices when a step that fitted as a plain step has come to need more memory."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Watch:
    """Adds up the bytes that the forward pass's calls return, which costs a microsecond each."""

    earlier: list[int] = field(default_factory=list)
    """These are the running totals of the step that fitted."""
    peak: int = 0
    """That step's tensors took at most so many bytes."""
    allowance: float = 0
    """By so many bytes this step may get ahead of that one."""
    totals: list[int] = field(default_factory=lambda: [0])

    def note(self, result: Any) -> bool:
        """Count a call's result, and say whether the step has outgrown its allowance."""
        if not isinstance(result, Tensor):
            return False
        self.totals.append(self.totals[-1] + result.numel() * result.element_size())
        return bool(self.earlier) and self.excess > self.allowance

    @property
    def excess(self) -> int:
        return self.totals[-1] - self.earlier[min(len(self.totals), len(self.earlier)) - 1]
