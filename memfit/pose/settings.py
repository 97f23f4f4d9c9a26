"""The `pose.*`, `data.*`, `augment.*` and `validation.*` keys of pose estimation."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from memfit.data.augmentation import require_scale_range, require_valid_steps
from memfit.data.geometry import Size, parse_size
from memfit.data.settings import SharedDataSettings
from memfit.errors import require, require_choice

_STRIDES = [2**power for power in range(6)]


@dataclass
class PoseSettings:
    method: str = "single"
    output_stride: int = 2
    sigma: float = 2.5
    missing: str = "ignore"
    anchor: str | None = None
    paf_stride: int = 8
    paf_sigma: float = 75.0
    paf_weight: float = 1.0
    peak_weight: float = 0.0
    hard_weight: float = 0.0
    hard_ratio: float = 2.0
    min_hard: int = 2
    max_hard: int | None = None
    edges: list[Any] | None = None
    symmetries: list[Any] | None = None

    def __post_init__(self) -> None:
        require_choice("pose.method", self.method, ("single", "topdown", "bottomup"))
        require_choice("pose.missing", self.missing, ("ignore", "zero"))
        for key in ("output_stride", "paf_stride"):
            value = getattr(self, key)
            require(value in _STRIDES, f"pose.{key}", value, "1, 2, 4, 8, 16 or 32")
        require(0.5 <= self.sigma < math.inf, "pose.sigma", self.sigma, "at least 0.5 cells")
        require(0 < self.paf_sigma < math.inf, "pose.paf_sigma", self.paf_sigma, "above 0")
        for key in ("paf_weight", "peak_weight", "hard_weight", "hard_ratio"):
            require(
                0 <= getattr(self, key) < math.inf, f"pose.{key}", getattr(self, key), "0 or more"
            )
        for key in ("min_hard", "max_hard"):
            value = getattr(self, key)
            require(value is None or value >= 1, f"pose.{key}", value, "at least 1")
        for key in ("edges", "symmetries"):
            pairs = getattr(self, key)
            valid = all(
                isinstance(p, list) and len(set(map(str, p))) == len(p) == 2 for p in pairs or ()
            )
            require(valid, f"pose.{key}", pairs, "a list of pairs of names, as in [[a,b],[b,c]]")

    def unused(self) -> set[str]:
        unused = set() if self.method == "bottomup" else {"paf_stride", "paf_sigma", "paf_weight"}
        if not self.hard_weight:
            unused |= {"hard_ratio", "min_hard", "max_hard"}
        return unused if self.method == "topdown" else unused | {"anchor"}


@dataclass
class PoseDataSettings(SharedDataSettings):
    val_root: str | None = None
    far_points: str = "refuse"
    colour: str = "auto"
    num_nodes: int | None = None
    crop: Any = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.far_points", self.far_points, ("refuse", "missing"))
        require_choice("data.colour", self.colour, ("auto", "grey", "rgb"))
        nodes = self.num_nodes
        require(nodes is None or nodes >= 1, "data.num_nodes", nodes, "at least 1")
        require(self.crop == "auto" or self.crop_size, "data.crop", self.crop, "")

    @property
    def crop_size(self) -> Size | None:
        return None if self.crop == "auto" else parse_size("data.crop", self.crop, ", auto")


@dataclass
class PoseAugmentSettings:
    rotation: float = 15.0
    scale_range: list[float] = field(default_factory=lambda: [1.0, 1.0])
    shift: float = 0.0
    horizontal_flip: float = 0.0
    vertical_flip: float = 0.0
    steps: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(0 <= self.rotation <= 180, "augment.rotation", self.rotation, "from 0 to 180")
        require(0 <= self.shift < math.inf, "augment.shift", self.shift, "0 or more")
        require_scale_range(self.scale_range)
        for key in ("horizontal_flip", "vertical_flip"):
            value = getattr(self, key)
            require(0 <= value <= 1, f"augment.{key}", value, "a probability from 0 to 1")
        require_valid_steps(self.steps, moving=False)


@dataclass
class DecodeSettings:
    threshold: float = 0.2
    max_instances: int | None = None
    oks_sigma: float = 0.025

    def __post_init__(self) -> None:
        require(
            0 <= self.threshold < 1, "validation.threshold", self.threshold, "from 0 to below 1"
        )
        most = self.max_instances
        require(most is None or most >= 1, "validation.max_instances", most, "at least 1")
        require(0 < self.oks_sigma < math.inf, "validation.oks_sigma", self.oks_sigma, "above 0")


@dataclass
class PosePredictSettings:
    frames: Any = None
    tracking: bool = False
    max_gap: int = 30

    def __post_init__(self) -> None:
        is_valid = self.frames in (None, "labelled", "suggested") or self.span
        require(is_valid, "predict.frames", self.frames, "labelled, suggested, or as in 100-199")
        require(self.max_gap >= 0, "predict.max_gap", self.max_gap, "0 or more")

    def unused(self) -> set[str]:
        return set() if self.tracking else {"max_gap"}

    @property
    def span(self) -> range | None:
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", str(self.frames))
        return range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
