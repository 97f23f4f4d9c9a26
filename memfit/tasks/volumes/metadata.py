"""Holds what is learnt from the volumes, and how one is brought to the network."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from memfit.importing import import_extra
from memfit.tasks.segmentation.metadata import Metadata as OfImages
from memfit.tasks.volumes.files import Volume
from memfit.tasks.volumes.settings import Sides
from memfit.tasks.volumes.shapes import resampled_size


def monai(module: str) -> Any:
    return import_extra(f"monai.{module}", "volumes", "conf=seg_volumes")


@dataclass(frozen=True)
class Metadata(OfImages):
    spacing: list[float]
    windows: list[list[float] | None]
    """A CT channel has its low, high, mean and deviation. None means a z-score for each volume."""
    tags: list[str]
    kernels: list[list[int]]
    strides: list[list[int]]

    def prepared(self, volume: Volume) -> np.ndarray:
        """Return the voxels normalised, and at the common spacing."""
        size = resampled_size(volume.size, volume.spacing, self.spacing)
        channels = zip(volume.voxels, self.windows, strict=True)
        return np.stack([resized(_normalised(own, window), size) for own, window in channels])


def _normalised(channel: np.ndarray, window: list[float] | None) -> np.ndarray:
    is_known = np.isfinite(channel)
    if window:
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
    resize = monai("transforms").Resize(size, mode=mode)
    return np.asarray(resize(np.ascontiguousarray(voxels[None], np.float32))[0]).astype(
        voxels.dtype
    )
