"""What a plan may do."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    micro_batch: int | None
    checkpointing: bool | Literal["auto"]
    offload: bool
    exact: bool = True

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
