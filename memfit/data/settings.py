"""The `data.*` keys that every task has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from memfit.data.splitting import folds_of, held_out
from memfit.errors import require


@dataclass
class SharedDataSettings:
    root: str | None = None
    val_share: float = 0.1
    split_seed: int = 0
    fold: int | None = None
    folds: int = 5
    scale: float = 1.0
    workers: int | None = None

    def __post_init__(self) -> None:
        require(0 < self.val_share < 1, "data.val_share", self.val_share, "above 0 and below 1")
        require(0 < self.scale < math.inf, "data.scale", self.scale, "above 0")
        require((self.workers or 0) >= 0, "data.workers", self.workers, "0 or more")
        require(self.folds >= 2, "data.folds", self.folds, "at least 2")
        within = f"from 0 to {self.folds - 1}, as data.folds is {self.folds}"
        require(0 <= (self.fold or 0) < self.folds, "data.fold", self.fold, within)
        has_own = getattr(self, "val_root", None)
        require(
            self.fold is None or not has_own, "data.fold", self.fold, "unset with data.val_root"
        )

    def unused(self) -> set[str]:
        return {"folds"} if self.fold is None else {"val_share"}

    def held_out(
        self, names: Sequence[str], keys: Sequence[str], digests: Sequence[str]
    ) -> set[str]:
        """The names to validate on. Samples with one key, or one digest, stay together."""
        if self.fold is None:
            return held_out(names, keys, digests, self.val_share, self.split_seed)
        return folds_of(names, keys, digests, self.folds, self.split_seed)[self.fold]
