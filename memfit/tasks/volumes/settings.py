"""Defines the keys of volumes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from memfit.config import base
from memfit.config.data import sides_of
from memfit.config.keys import (
    BELOW_ONE,
    POSITIVE,
    PROBABILITY,
    RUNNING,
    Rule,
    Settings,
    key,
    like,
    one_of,
)
from memfit.data.augment_keys import WarpSettings
from memfit.errors import UserError
from memfit.tasks.segmentation.settings import LabelSettings, LossSettings

Sides = tuple[int, ...]

_PATCH = Rule("a side in voxels or three sides", partial(sides_of, count=3))
_SPACING = Rule("three lengths above 0", lambda s: len(s) == 3 and all(map(POSITIVE.holds, s)))


@dataclass
class VolumeDataSettings(LabelSettings):
    val_share: float = like(LabelSettings, "val_share", 0.2)
    window: list[float] | None = like(LabelSettings, "window")
    """The intensities to which `ct` clips. By default they are inferred."""
    crop: Any = key("auto", _PATCH.or_word("auto"))
    """The size of a patch."""
    spacing: list[float] | None = key(None, _SPACING)
    """In millimetres for NIfTI and microns for stacks, and by default the set's own. `data.scale`
    divides it."""
    normalisation: str = key("auto", one_of("auto", "ct", "zscore", "none"))
    """`ct` scales all volumes alike, and `zscore` each by its own mean and deviation."""
    cache_dir: str | None = key(None, path=True, may_change=True)
    """The folder for the prepared volumes, which by default is in memfit's cache."""

    def __post_init__(self) -> None:
        super().__post_init__()
        has_effect = self.normalisation in ("auto", "ct") or not self.window
        self.require("window", has_effect, f"unset for data.normalisation={self.normalisation}")

    @property
    def crop_size(self) -> Any:
        return sides_of(self.crop, 3)


@dataclass
class VolumeAugmentSettings(Settings):
    section = "augment"
    foreground_share: float = key(1 / 3, PROBABILITY)
    """So many patches are centred on a random class."""
    rotation: float = like(WarpSettings, "rotation")
    """The most degrees round each axis. Three patches in ten are turned and scaled."""
    scale_range: list[float] = like(WarpSettings, "scale_range", [0.85, 1.2])
    flip: float = key(0.0, PROBABILITY)
    """Flip each axis. A mirror image swaps the classes whose names have a left and a right."""
    intensity: float = key(0.15, PROBABILITY)
    """Apply each of noise, gain and gamma."""


@dataclass
class WindowSettings(Settings):
    section = "validation"
    overlap: float = key(0.5, BELOW_ONE)
    """The share by which the sliding windows overlap."""
    flip: bool = False
    """Average over all eight mirror images."""


@dataclass
class VolumePredictSettings(Settings):
    section = "predict"
    overlays: bool = False
    """Also draw three planes of each volume with its labels, in `overlays/`."""
    probabilities: bool = False
    """Also write `STEM.probabilities.nii.gz` or `.tif`, with a float32 channel for each class."""


@dataclass
class Config(base.Config):
    implementation = "memfit.tasks.volumes.task:Volumes"
    data: VolumeDataSettings = key(VolumeDataSettings)
    augment: VolumeAugmentSettings = key(VolumeAugmentSettings)
    loss: LossSettings = key(LossSettings)
    validation: WindowSettings = key(WindowSettings, commands=RUNNING)
    predict: VolumePredictSettings = key(
        VolumePredictSettings, commands=("predict",), in_recipe=False
    )

    def require_changeable(self, overridden: Collection[str]) -> None:
        if "data.scale" in overridden:
            raise UserError(
                "data.scale cannot be set, as volumes are brought to the run's spacing."
            )
