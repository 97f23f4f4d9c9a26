"""Finds the animals in a frame, as `predict` writes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from memfit.data import video
from memfit.data.images import raster_of
from memfit.tasks.pose.estimator import Estimator
from memfit.tasks.pose.metadata import Metadata


class Poses(NamedTuple):
    points: np.ndarray
    """They are x and y by instance and node, the surest animal first. A missing point is NaN."""
    scores: np.ndarray
    """Each point has a likelihood from 0 to 1."""


@dataclass
class PoseLabeller:
    estimator: Estimator
    metadata: Metadata
    _largest: int = 0

    def __call__(self, image: Any) -> Poses | list[Poses]:
        """A video gives a list, with an entry for each frame."""
        name = image if isinstance(image, Path) else "The array"
        if isinstance(image, Path) and image.suffix.lower() in video.SUFFIXES:
            return [self._poses(frame, name) for frame in video.frames_of(image)]
        return self._poses(raster_of(image).shades(), name)

    def _poses(self, image: np.ndarray, name: object) -> Poses:
        found = self.instances(image, name)
        return Poses(found[..., :2], found[..., 2])

    def instances(self, image: np.ndarray, name: object) -> np.ndarray:
        if image.size > self._largest:
            self.estimator.prepare(image.shape[:2])
            self._largest = image.size
        found = self.estimator.instances(image, name).astype(np.float32)
        found[..., 2] = found[..., 2].clip(0, 1)  # A map can overshoot, and a likelihood not.
        return found
