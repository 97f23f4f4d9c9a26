"""Defines the `augment.*` keys that several tasks have."""

import math
from dataclasses import dataclass
from typing import Any

from memfit.config.keys import Rule, Settings, between, key

SCALE_RANGE = Rule(
    "[low,high], both above 0", lambda pair: len(pair) == 2 and 0 < pair[0] <= pair[1] < math.inf
)


def require_valid_steps(steps: list[Any], moving: bool) -> None:
    if steps:
        from memfit.data import augmentation  # Albumentations is slow to load.

        augmentation.require_valid_steps(steps, moving)


@dataclass
class WarpSettings(Settings):
    """These are for tasks that move their labels themselves."""

    section = "augment"
    rotation: float = key(15.0, between(0, 180))
    """The most degrees each way."""
    scale_range: list[float] = key([1.0, 1.0], SCALE_RANGE)
    """Each sample is scaled by a factor drawn from it."""
    steps: list[Any] = key([])
    """Albumentations transforms that move nothing, such as noise or blur."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid_steps(self.steps, moving=False)
