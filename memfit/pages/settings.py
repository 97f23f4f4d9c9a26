"""The `pages.*`, `data.*`, `augment.*` and `predict.*` keys of page segmentation."""

import math
from dataclasses import dataclass, field
from typing import Any

from memfit.data.augmentation import require_scale_range, require_valid_steps
from memfit.data.settings import SharedDataSettings
from memfit.errors import require, require_choice


@dataclass
class PageSettings:
    line_types: list[str] | None = None
    region_types: list[str] | None = None
    merge_lines: Any = None
    merge_regions: Any = None
    line_width: float = 8.0
    line_position: str | None = None
    padding: list[int] | None = None
    resize: str = "fail"
    dice_weight: float = 0.0

    def __post_init__(self) -> None:
        for key in ("merge_lines", "merge_regions"):
            value = getattr(self, key)
            valid = isinstance(value, str | dict | None)
            require(valid, f"pages.{key}", value, "one name for all types, or {old:new}")
        require(0 < self.line_width < math.inf, "pages.line_width", self.line_width, "above 0")
        require_choice(
            "pages.line_position", self.line_position or "base", ("base", "centre", "top")
        )
        require(
            0 <= self.dice_weight < math.inf, "pages.dice_weight", self.dice_weight, "0 or more"
        )
        sides = self.padding or [0, 0]
        require(len(sides) == 2 and min(sides) >= 0, "pages.padding", sides, "[sideways,vertical]")
        require_choice("pages.resize", self.resize, ("fail", "union", "new"))

    def map_name(self, kind: str, given: str) -> str | None:
        """The map of a line's or a region's type. None if that type is not chosen."""
        chosen, merge = getattr(self, f"{kind}_types"), getattr(self, f"merge_{kind}s") or {}
        name = merge if isinstance(merge, str) else str(merge.get(given, given))
        return f"{kind}:{name}" if chosen is None or {given, name} & set(chosen) else None


@dataclass
class PageDataSettings(SharedDataSettings):
    val_root: str | None = None
    height: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.height is None or self.height >= 16, "data.height", self.height, "at least 16")


@dataclass
class PageAugmentSettings:
    rotation: float = 0.0
    scale_range: list[float] = field(default_factory=lambda: [1.0, 1.0])
    steps: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(0 <= self.rotation <= 180, "augment.rotation", self.rotation, "from 0 to 180")
        require_scale_range(self.scale_range)
        require_valid_steps(self.steps, moving=False)


@dataclass
class PageDecodeSettings:
    threshold: float = 0.3

    def __post_init__(self) -> None:
        require(0 < self.threshold < 1, "validation.threshold", self.threshold, "between 0 and 1")


@dataclass
class PagePredictSettings:
    format: str = "page"
    overlays: bool = True
    right_to_left: bool = False

    def __post_init__(self) -> None:
        require_choice("predict.format", self.format, ("page", "alto"))
