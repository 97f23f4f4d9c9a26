"""The `data.*` and `validation.*` keys of segmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from memfit.data import limits
from memfit.data.geometry import Size, parse_size
from memfit.data.settings import SharedDataSettings
from memfit.errors import require, require_choice, require_pattern

FORMATS = ("auto", "folders", "list", "coco", "cityscapes", "labelme", "cvat", "yolo")
_LONGEST_SIDE = 4
"""Times `data.short_side`."""


@dataclass
class DataSettings(SharedDataSettings):
    format: str = "auto"
    generated: bool = False
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    skip_unlabelled: bool = False

    num_classes: int | None = None
    class_names: list[str] | None = None
    class_values: list[int] | None = None
    colours: list[Any] | None = None
    ignore_index: int | None = 255
    binary_threshold: int | None = None

    val_share: float = 0.15
    group_by: str | None = None

    crop: Any = "auto"
    short_side: int | None = None
    channels: list[int] | None = None
    window: list[float] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    bgr: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.format", self.format, FORMATS)
        self._require("args", self._target_, "empty unless data._target_ is set")
        self._check_classes()
        require_pattern("data.group_by", self.group_by or "")
        self._check_pixels()

    def _require(self, key: str, condition: object, expected: str) -> None:
        value = getattr(self, key)
        require(value is None or value == {} or condition, f"data.{key}", value, expected)

    def _check_classes(self) -> None:
        counts = f"from 2 to {limits.CLASSES}, the background included"
        self._require("num_classes", 2 <= (self.num_classes or 0) <= limits.CLASSES, counts)
        for key in ("class_names", "class_values", "colours"):
            items = [repr(item) for item in getattr(self, key) or ()]
            limits.require_few_classes(f"data.{key}", len(items))
            self._require(key, len(set(items)) == len(items) >= 2, "two or more, all different")
            self._require(key, len(items) == self.class_count, f"{self.class_count} entries long")
        triples = all(
            isinstance(c, list) and len(c) == 3 and all(v in range(256) for v in c)
            for c in self.colours or ()
        )
        self._require("colours", triples, "a list of [red,green,blue], each from 0 to 255")
        self._require("binary_threshold", (self.binary_threshold or 0) >= 1, "at least 1")
        two = self.class_count in (None, 2) and not (self.class_values or self.colours)
        self._require("binary_threshold", two, "unset with more classes, their values or colours")

    def _check_pixels(self) -> None:
        self._require("crop", self.crop == "auto" or self.crop_size, "")
        self._require("short_side", (self.short_side or 0) >= 16, "at least 16")
        self._require("channels", min(self.channels or [-1]) >= 0, "a list of indices from 0")
        bounds = self.window or []
        ordered = len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf
        self._require("window", ordered, "[low,high]")
        self._require("std", min(self.std or [0]) > 0, "one positive number a channel")

    def scale_of(self, size: Sequence[int]) -> float:
        """The factor for an image of this height and width."""
        if self.short_side is None:
            return self.scale
        return self.scale * self.short_side / max(min(size), max(size) / _LONGEST_SIDE)

    @property
    def class_count(self) -> int | None:
        """If any key gives it."""
        listed = self.class_names or self.class_values or self.colours
        return self.num_classes or (len(listed) if listed else None)

    @property
    def crop_size(self) -> Size | None:
        return None if self.crop == "auto" else parse_size("data.crop", self.crop, ", auto")


@dataclass
class ValidationSettings:
    window: Any = None
    overlap: float = 1 / 3
    flip: bool = False
    scales: list[float] = field(default_factory=lambda: [1.0])

    def __post_init__(self) -> None:
        require(self.window is None or self.window_size, "validation.window", self.window, "")
        require(0 <= self.overlap < 1, "validation.overlap", self.overlap, "from 0 to below 1")
        positive = self.scales and all(0 < scale < math.inf for scale in self.scales)
        require(positive, "validation.scales", self.scales, "a list of factors above 0")

    def unused(self) -> set[str]:
        return set() if self.window else {"overlap"}

    @property
    def window_size(self) -> Size | None:
        return None if self.window is None else parse_size("validation.window", self.window)
