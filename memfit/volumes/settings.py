"""The `data.*`, `augment.*` and `validation.*` keys of volumes."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from memfit.data.augmentation import require_scale_range
from memfit.data.settings import SharedDataSettings
from memfit.errors import require, require_choice
from memfit.segmentation.settings import DataSettings

Sides = tuple[int, ...]


@dataclass
class VolumeDataSettings(SharedDataSettings):
    num_classes: int | None = None
    class_names: list[str] | None = None
    class_values: list[int] | None = None
    ignore_index: int | None = 255
    binary_threshold: int | None = None
    skip_unlabelled: bool = False
    val_share: float = 0.2
    group_by: str | None = None
    window: list[float] | None = None

    crop: Any = "auto"
    spacing: list[float] | None = None
    normalisation: str = "auto"
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        self.of_labels()
        require(self.crop == "auto" or self.crop_size, "data.crop", self.crop, "")
        spacing = self.spacing or [1.0] * 3
        valid = len(spacing) == 3 and all(0 < step < math.inf for step in spacing)
        require(valid, "data.spacing", spacing, "three lengths above 0")
        require_choice("data.normalisation", self.normalisation, ("auto", "ct", "zscore"))
        unwindowed = self.normalisation == "zscore" and self.window
        require(not unwindowed, "data.window", self.window, "unset for data.normalisation=zscore")

    def of_labels(self) -> DataSettings:
        """The keys that mean what they do for images."""
        shared = {item.name for item in fields(DataSettings)} - {"crop"}
        return DataSettings(**{key: value for key, value in vars(self).items() if key in shared})

    @property
    def crop_size(self) -> Sides | None:
        if self.crop == "auto":
            return None
        sides = self.crop if isinstance(self.crop, list) else [self.crop] * 3
        whole = len(sides) == 3 and all(type(side) is int and side > 0 for side in sides)
        require(whole, "data.crop", self.crop, "a side in voxels, auto or three sides")
        return tuple(sides)


@dataclass
class VolumeAugmentSettings:
    foreground_share: float = 1 / 3
    rotation: float = 15.0
    scale_range: list[float] = field(default_factory=lambda: [0.85, 1.2])
    flip: float = 0.0
    intensity: float = 0.15

    def __post_init__(self) -> None:
        require(0 <= self.rotation <= 180, "augment.rotation", self.rotation, "from 0 to 180")
        require_scale_range(self.scale_range)
        for key in ("foreground_share", "flip", "intensity"):
            value = getattr(self, key)
            require(0 <= value <= 1, f"augment.{key}", value, "a probability from 0 to 1")


@dataclass
class WindowSettings:
    overlap: float = 0.5
    flip: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.overlap < 1, "validation.overlap", self.overlap, "from 0 to below 1")
