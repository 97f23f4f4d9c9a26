"""Training samples: a warped part of a frame, and the points in it. Maps are rendered later."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from memfit.data.augmentation import Augmentation, AugmentSettings
from memfit.data.geometry import resize_image, resize_mask, scaled
from memfit.data.order import sample_generator
from memfit.pose.facts import Facts
from memfit.pose.geometry import anchors, factors, rescaled
from memfit.pose.labels import Frame
from memfit.pose.settings import PoseAugmentSettings
from memfit.pose.targets import Targets

_CACHED_BYTES = 256 * 10**6
_ANCHOR_ERROR = 0.05
"""A crop's centre is moved by up to this share of the animal's reach, as a found anchor is."""
_EMPTY_CROPS = 0.25
_Scaled = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""A frame's levels, points and unlabelled pixels."""


class TrainingSet(Dataset[tuple[Tensor, Targets]]):
    """Indexed by `(epoch, index)`. The points are instances, nodes, and x and y, or else NaN."""

    def __init__(
        self,
        frames: list[Frame],
        facts: Facts,
        scale: float,
        augment: PoseAugmentSettings,
        seed: int,
    ) -> None:
        self._facts, self._scale, self._settings, self._seed = facts, scale, augment, seed
        each = facts.stage == "instance"
        self._samples = [(f, i) for f in frames for i in (range(len(f.points)) if each else [0])]
        self._slots = 1 if each else max(len(frame.points) for frame in frames)
        self._steps = Augmentation(AugmentSettings(horizontal_flip=0, steps=augment.steps), 0)
        self._cache: dict[Frame, _Scaled] = {}
        if augment.steps:
            levels = self._scaled(frames[0])[0]
            self._steps.try_on(levels, np.zeros(levels.shape[:2], np.uint8))

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, Targets]:
        levels, points, unlabelled = self._sample(*key)
        slots = np.full((self._slots, *points.shape[1:]), np.nan, np.float32)
        slots[: len(points)] = points
        image = self._facts.preprocessing.tensor(levels)
        if unlabelled is None:
            return image, torch.from_numpy(slots)
        return image, [torch.from_numpy(slots), torch.from_numpy(unlabelled[None] > 0)]

    def augmented(self, epoch: int, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self._sample(epoch, index)[:2]

    def _sample(self, epoch: int, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        rng, facts = sample_generator(self._seed, epoch, index), self._facts
        frame, instance = self._samples[index]
        levels, points, unlabelled = self._scaled(frame)
        linear = self._linear(rng)
        points = points @ linear.T
        if np.linalg.det(linear) < 0:
            points = points[:, facts.skeleton.mirrored_order()]
        if facts.stage == "instance":
            points = points[instance : instance + 1]
        crop = np.array(facts.crop[::-1])
        shift = rng.uniform(-1, 1, 2) * self._settings.shift * self._scale
        offset = (crop - 1) / 2 - self._centre(levels, points, linear, rng) + shift
        matrix = np.column_stack([linear, offset])
        warped = np.atleast_3d(cv2.warpAffine(levels, matrix, crop.tolist()))
        if unlabelled is not None:
            unlabelled = cv2.warpAffine(unlabelled, matrix, crop.tolist())
        if self._settings.steps:
            warped = self._steps(warped, np.zeros(warped.shape[:2], np.uint8), rng)[0]
        if facts.stage == "centroid":
            points = anchors(points, facts.anchor)[:, None]
        return warped, points + offset, unlabelled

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
        """What the crop is centred on, after `linear`, as `points` are."""
        facts, jitter = self._facts, rng.uniform(-1, 1, 2)
        anchor: np.ndarray = anchors(points, facts.anchor)[rng.integers(len(points))]
        if facts.stage == "instance":
            anchor += jitter * _ANCHOR_ERROR * facts.reach * self._scale
            return anchor
        size, crop = np.array(levels.shape[1::-1]), np.array(facts.crop[::-1])
        middle, room = (size - 1) / 2, np.maximum(size - crop, 0) / 2
        place = middle + jitter * room
        if rng.random() >= _EMPTY_CROPS:
            near_an_animal = np.linalg.solve(linear, anchor) + jitter * crop / 2
            place = near_an_animal.clip(middle - room, middle + room)
        centre: np.ndarray = linear @ place
        return centre

    def _scaled(self, frame: Frame) -> _Scaled:
        """Seeking in a video is slow, so frames are kept as far as there is room."""
        if frame in self._cache:
            return self._cache[frame]
        levels = self._facts.levels(frame.read(), frame.name)
        small = resize_image(levels, scaled(levels.shape, self._scale))
        unlabelled = None
        if self._facts.has_unlabelled:
            unlabelled = resize_mask(frame.unlabelled_pixels(*levels.shape[:2]), small.shape[:2])
        result = small, rescaled(frame.points, factors(levels.shape, small.shape)), unlabelled
        if (len(self._cache) + 1) * small.nbytes <= _CACHED_BYTES:
            self._cache[frame] = result
        return result
