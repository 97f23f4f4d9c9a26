"""The `pose.*`, `data.*`, `augment.*` and `validation.*` keys of pose estimation."""

import math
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
        for key in ("edges", "symmetries"):
            pairs = getattr(self, key)
            valid = all(
                isinstance(p, list) and len(set(map(str, p))) == len(p) == 2 for p in pairs or ()
            )
            require(valid, f"pose.{key}", pairs, "a list of pairs of names, as in [[a,b],[b,c]]")

    def unused(self) -> set[str]:
        unused = set() if self.method == "bottomup" else {"paf_stride", "paf_sigma"}
        return unused if self.method == "topdown" else unused | {"anchor"}


@dataclass
class PoseDataSettings(SharedDataSettings):
    val_root: str | None = None
    far_points: str = "refuse"
    num_nodes: int | None = None
    crop: Any = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.far_points", self.far_points, ("refuse", "missing"))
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
