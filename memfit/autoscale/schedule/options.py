"""Holds the user's options, which say what a plan may do."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    micro_batch: int | None
    checkpointing: bool | Literal["auto"]
    offload: bool
    exact: bool = True
    bands: int | None = None

    def __post_init__(self) -> None:
        for name, size in (("micro_batch", self.micro_batch), ("bands", self.bands)):
            if size is not None and (type(size) is bool or not isinstance(size, int) or size < 1):
                raise ValueError(f"{name} must be a whole number from 1 up, or None, not {size!r}")
        if self.checkpointing != "auto" and not isinstance(self.checkpointing, bool):
            raise ValueError(
                f"checkpointing must be 'auto', True or False, not {self.checkpointing!r}"
            )

    def asks_for_savings(self, batch: int) -> bool:
        splits = (self.micro_batch or batch) < batch or (self.bands or 1) > 1
        return self.checkpointing is True or splits
