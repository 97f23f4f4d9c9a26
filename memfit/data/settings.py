"""The `data.*` keys that every task has."""

import math
from dataclasses import dataclass

from memfit.errors import require


@dataclass
class SharedDataSettings:
    root: str | None = None
    val_share: float = 0.1
    split_seed: int = 0
    scale: float = 1.0
    workers: int | None = None

    def __post_init__(self) -> None:
        require(0 < self.val_share < 1, "data.val_share", self.val_share, "above 0 and below 1")
        require(0 < self.scale < math.inf, "data.scale", self.scale, "above 0")
        require((self.workers or 0) >= 0, "data.workers", self.workers, "0 or more")
