"""Makes samples of a warped part of a frame and its points. Maps are rendered later."""

import cv2
import numpy as np
import torch
from torch import Tensor

from memfit.data.geometry import resize_image, resize_mask, scaled
from memfit.task.samples import Samples
from memfit.tasks.pose.geometry import anchors, factors, rescaled
from memfit.tasks.pose.labels import Frame
from memfit.tasks.pose.metadata import Metadata
from memfit.tasks.pose.pictures import drawn
from memfit.tasks.pose.settings import PoseAugmentSettings
from memfit.tasks.pose.targets import Targets

_ANCHOR_ERROR = 0.05
"""A crop's centre is moved by up to this share of the animal's reach, as a found anchor is."""
_EMPTY_CROPS = 0.25
_Scaled = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""These are a frame's levels, points and unlabelled pixels."""


class Crops(Samples[_Scaled]):
    """The points are instances, nodes, and x and y, or else NaN."""

    def __init__(
        self,
        frames: list[Frame],
        metadata: Metadata,
        scale: float,
        augment: PoseAugmentSettings,
        seed: int,
    ) -> None:
        self._metadata, self._scale, self._settings = metadata, scale, augment
        each = metadata.stage == "instance"
        self._samples = [(f, i) for f in frames for i in (range(len(f.points)) if each else [0])]
        self._slots = 1 if each else max(len(frame.points) for frame in frames)
        super().__init__(len(self._samples), seed)
        self.add_steps(augment.steps, lambda: self._scaled(frames[0])[0])

    def draw(self, sample: _Scaled) -> np.ndarray:
        return drawn(*sample[:2], self._metadata.limbs or self._metadata.skeleton.edges, 384)

    def encode(self, sample: _Scaled) -> tuple[Tensor, Targets]:
        levels, points, unlabelled = sample
        slots = np.full((self._slots, *points.shape[1:]), np.nan, np.float32)
        slots[: len(points)] = points
        image = self._metadata.preprocessing.tensor(levels)
        if unlabelled is None:
            return image, torch.from_numpy(slots)
        return image, [torch.from_numpy(slots), torch.from_numpy(unlabelled[None] > 0)]

    def sample(self, index: int, rng: np.random.Generator) -> _Scaled:
        metadata, (frame, instance) = self._metadata, self._samples[index]
        levels, points, unlabelled = self.cached(frame, lambda: self._scaled(frame))
        linear = self._linear(rng)
        points = points @ linear.T
        if np.linalg.det(linear) < 0:
            points = points[:, metadata.skeleton.mirrored_order()]
        if metadata.stage == "instance":
            points = points[instance : instance + 1]
        crop = np.array(metadata.crop[::-1])
        shift = rng.uniform(-1, 1, 2) * self._settings.shift * self._scale
        offset = (crop - 1) / 2 - self._centre(levels, points, linear, rng) + shift
        matrix = np.column_stack([linear, offset])
        warped = np.atleast_3d(cv2.warpAffine(levels, matrix, crop.tolist()))
        if unlabelled is not None:
            unlabelled = cv2.warpAffine(unlabelled, matrix, crop.tolist())
        if metadata.stage == "centroid":
            points = anchors(points, metadata.anchor)[:, None]
        return self.shaded(warped, rng), points + offset, unlabelled

    def _linear(self, rng: np.random.Generator) -> np.ndarray:
        settings, (low, high) = self._settings, self._settings.scale_range
        angle = np.radians(rng.uniform(-settings.rotation, settings.rotation))
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        flips = np.where(rng.random(2) < (settings.horizontal_flip, settings.vertical_flip), -1, 1)
        linear: np.ndarray = rng.uniform(low, high) * turn * flips
        return linear

    def _centre(
        self, levels: np.ndarray, points: np.ndarray, linear: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the crop's centre. It is after `linear`, as `points` are."""
        metadata, jitter = self._metadata, rng.uniform(-1, 1, 2)
        anchor: np.ndarray = anchors(points, metadata.anchor)[rng.integers(len(points))]
        if metadata.stage == "instance":
            anchor += jitter * _ANCHOR_ERROR * metadata.reach * self._scale
            return anchor
        size, crop = np.array(levels.shape[1::-1]), np.array(metadata.crop[::-1])
        middle, room = (size - 1) / 2, np.maximum(size - crop, 0) / 2
        place = middle + jitter * room
        if rng.random() >= _EMPTY_CROPS:
            near_an_animal = np.linalg.solve(linear, anchor) + jitter * crop / 2
            place = near_an_animal.clip(middle - room, middle + room)
        centre: np.ndarray = linear @ place
        return centre

    def _scaled(self, frame: Frame) -> _Scaled:
        levels = self._metadata.levels(frame.read(), frame.name)
        small = resize_image(levels, scaled(levels.shape, self._scale))
        unlabelled = None
        if self._metadata.has_unlabelled:
            unlabelled = resize_mask(frame.unlabelled_pixels(*levels.shape[:2]), small.shape[:2])
        return small, rescaled(frame.points, factors(levels.shape, small.shape)), unlabelled
