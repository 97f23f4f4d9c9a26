"""Holds what is learnt from the volumes, and how one is brought to the network."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from memfit.data import limits
from memfit.data.geometry import shown
from memfit.errors import UserError
from memfit.importing import import_extra
from memfit.tasks.segmentation.metadata import Metadata as OfImages
from memfit.tasks.volumes.files import Volume
from memfit.tasks.volumes.settings import Sides
from memfit.tasks.volumes.shapes import resampled_size
from memfit.tasks.volumes.spacing import Spacing

SCHEMES = {"nonorm": 1, "rgb_to_0_1": 255, "rescale_to_0_1": 0}
"""nnU-Net lets a channel's name choose one of these. The first two divide by a fixed number."""


def monai(module: str) -> Any:
    return import_extra(f"monai.{module}", "volumes", "conf=seg_volumes")


@dataclass(frozen=True)
class Metadata(OfImages):
    spacing: list[float]
    windows: list[list[float] | str | None]
    """A CT channel has its low, high, mean and deviation. Another has one of nnU-Net's names for
    a scheme, or None for a z-score of each volume."""
    tags: list[str]
    kernels: list[list[int]]
    strides: list[list[int]]
    unit: str | None = None
    """The spacing is measured in this."""

    def resampled(self, size: Sides, spacing: Spacing, name: object) -> Sides:
        """Return a volume's size at the common spacing, or refuse one that is far from it."""
        steps = spacing.measured_in(self.unit, name)
        new, growth = (
            resampled_size(size, steps, self.spacing),
            np.divide(steps, self.spacing).prod(),
        )
        if not 1e-5 < growth < 1e3 or math.prod(new) * self.channels > limits.VOXELS:
            raise UserError(
                f"{name} has voxels of {shown(steps)}, so at the spacing {shown(self.spacing)} it "
                f"would have {shown(new)} of them. Mend its header, or set data.spacing."
            )
        return new

    def prepared(self, volume: Volume) -> np.ndarray:
        """Return the voxels normalised, and at the common spacing."""
        size = self.resampled(volume.size, volume.spacing, volume.path)
        channels = zip(volume.voxels, self.windows, strict=True)
        return np.stack([resized(_normalised(own, window), size) for own, window in channels])


def _normalised(channel: np.ndarray, window: list[float] | str | None) -> np.ndarray:
    is_known = np.isfinite(channel)
    if isinstance(window, str):
        least = float(channel.min(initial=np.inf, where=is_known))
        span = float(channel.max(initial=-np.inf, where=is_known)) - least
        mean, deviation = (least, span) if window == "rescale_to_0_1" else (0, SCHEMES[window])
    elif window:
        low, high, mean, deviation = window
        channel = channel.clip(low, high)
    else:
        known = channel if is_known.all() else np.append(channel[is_known], 0)
        mean, deviation = float(known.mean(dtype=float)), float(known.std(dtype=float))
    return np.where(is_known, (channel - mean) / (deviation or 1), 0).astype(np.float32)


def resized(voxels: np.ndarray, size: Sides, mode: str = "trilinear") -> np.ndarray:
    """The outer faces stay where they are, so the way back is the same call."""
    if voxels.shape == size:
        return voxels
    channel = torch.from_numpy(np.ascontiguousarray(voxels[None, None], np.float32))
    return F.interpolate(channel, size, mode=mode)[0, 0].numpy().astype(voxels.dtype)
