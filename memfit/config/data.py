"""The `data.*` keys that several tasks have."""

from dataclasses import dataclass
from typing import Any

from memfit.config.keys import FRACTION, POSITIVE, RUNNING, Rule, Settings, at_least, key


def sides_of(value: Any, count: int = 2) -> Any:
    """Return the sides that a key gives as a number or a list, or else None."""
    sides = value if isinstance(value, list) else [value] * count
    is_valid = len(sides) == count and all(type(side) is int and side > 0 for side in sides)
    return tuple(sides) if is_valid else None


SIZE = Rule("a side in pixels or [height,width]", sides_of)


@dataclass
class DataSettings(Settings):
    section = "data"
    root: str | None = key(None, path=True, commands=("eval",))
    """The labelled set. `eval` takes it for a run's own set that has moved."""
    val_share: float = key(0.1, FRACTION)
    """This share is set aside for validation, where the set has no such split."""
    split_seed: int = 0
    """It decides which samples those are."""
    fold: int | None = None
    """Validate on this fold of a cross-validation, counted from 0."""
    folds: int = key(5, at_least(2))
    """The number of folds."""
    scale: float = key(1.0, POSITIVE, per_stage=True, commands=RUNNING)
    """Resizes every input, in training and after. Outputs return to the original size."""
    workers: int | None = key(None, at_least(0), per_stage=True, may_change=True, commands=RUNNING)
    """The most loader workers. By default a CPU has none, and a GPU up to 8."""

    def __post_init__(self) -> None:
        super().__post_init__()
        within = f"from 0 to {self.folds - 1}, as data.folds is {self.folds}"
        self.require("fold", 0 <= (self.fold or 0) < self.folds, within)

    def unused(self) -> set[str]:
        return {"folds"} if self.fold is None else {"val_share"}

    def read_only(self, root: str) -> None:
        """Have the task read that set, and nothing else."""
        self.root = root


@dataclass
class TwoRootSettings(DataSettings):
    val_root: str | None = key(None, path=True)
    """Labels to validate on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("fold", self.fold is None or not self.val_root, "unset with data.val_root")

    def read_only(self, root: str) -> None:
        self.root, self.val_root = root, None
