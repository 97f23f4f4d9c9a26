"""Turns a frame into its instances, inside the memory budget."""

from dataclasses import dataclass

import numpy as np
import torch

from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import Plan
from memfit.data.geometry import Size, resize_image, rounded_up, scaled
from memfit.task.base import Model
from memfit.task.remedies import too_large
from memfit.task.workload import Predictor, Predictors
from memfit.tasks.pose.geometry import anchors, factors, rescaled
from memfit.tasks.pose.grouping import grouped
from memfit.tasks.pose.metadata import Metadata
from memfit.tasks.pose.peaks import global_peaks, local_peaks
from memfit.tasks.pose.settings import DecodeSettings, PoseSettings

_CROPS_AT_ONCE = 4


@dataclass
class Stage:
    """Joins one network with how frames are made ready for it."""

    predictor: Predictor
    dtype: torch.dtype
    stride: int
    metadata: Metadata
    pose: PoseSettings
    scale: float
    non_finite: int = 0

    @classmethod
    def of(cls, model: Model, predictors: Predictors) -> "Stage":
        module, config = model.workload.model, model.task.config
        network = predictors(module), next(module.parameters()).dtype, model.workload.stride
        return cls(*network, model.metadata, config.pose, config.data.scale)

    def prepare(self, size: Size) -> Plan:
        shape = (1, self.metadata.channels, *rounded_up(scaled(size, self.scale), self.stride))
        if self.metadata.stage == "instance":
            shape = (_CROPS_AT_ONCE, self.metadata.channels, *self.metadata.crop)
        try:
            return self.predictor.prepare_predict(torch.empty(shape, dtype=self.dtype))
        except BudgetError as error:
            raise too_large("a frame", size, error) from None

    def view(self, image: np.ndarray, name: object) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled frame, and the factors from the frame's x and y to its."""
        levels = resize_image(self.metadata.levels(image, name), scaled(image.shape, self.scale))
        return levels, factors(image.shape, levels.shape)

    def of_frame(self, levels: np.ndarray) -> list[np.ndarray]:
        """Return each head's maps, without the cells that show only padding."""
        whole = _cut(levels, (0, 0), rounded_up(levels.shape[:2], self.stride))
        return [
            maps[0, :, : -(-len(levels) // stride), : -(-levels.shape[1] // stride)]
            for maps in self._run([whole])
            for stride in [len(whole) // maps.shape[2]]
        ]

    def of_crops(self, levels: np.ndarray, corners: np.ndarray) -> np.ndarray:
        crops = [_cut(levels, corner, self.metadata.crop) for corner in corners.tolist()]
        batches = (crops[i : i + _CROPS_AT_ONCE] for i in range(0, len(crops), _CROPS_AT_ONCE))
        return np.concatenate([self._run(batch)[0] for batch in batches])

    def _run(self, views: list[np.ndarray]) -> list[np.ndarray]:
        images = torch.stack([self.metadata.preprocessing.tensor(view) for view in views])
        outputs = [maps.to(self.dtype) for maps in self.predictor.predict(images.to(self.dtype))]
        self.non_finite += not all(maps.isfinite().all() for maps in outputs)
        return [maps.nan_to_num(0, 0, 0).numpy() for maps in outputs]


def _cut(levels: np.ndarray, corner: Size, size: Size) -> np.ndarray:
    """Return a crop that is black outside the frame. `corner` is x and y."""
    left, top = corner
    part = levels[max(top, 0) : max(top + size[0], 0), max(left, 0) : max(left + size[1], 0)]
    crop = np.zeros((*size, levels.shape[2]), levels.dtype)
    crop[max(-top, 0) :, max(-left, 0) :][: len(part), : part.shape[1]] = part
    return crop


@dataclass
class Estimator:
    """An instance is nodes by x, y and confidence, in the frame's pixels. A missing x is NaN."""

    stages: dict[str, Stage]
    settings: DecodeSettings

    @property
    def non_finite(self) -> int:
        """Return how many inputs have given maps that were not finite."""
        return sum(stage.non_finite for stage in self.stages.values())

    def prepare(self, size: Size) -> Plan:
        return max(
            (s.prepare(size) for s in self.stages.values()), key=lambda plan: plan.peak_bytes
        )

    def truth(self, points: np.ndarray) -> np.ndarray:
        """Return what `instances` would ideally find. A centroid stage alone finds only anchors."""
        alone = self.stages.get("centroid") if len(self.stages) == 1 else None
        return anchors(points, alone.metadata.anchor)[:, None] if alone else points

    def instances(self, image: np.ndarray, name: object) -> np.ndarray:
        """Return the instances, from the highest score down."""
        first = next(stage for key, stage in self.stages.items() if key != "instance")
        levels, factor = first.view(image, name)
        found = self._decoded(first, first.of_frame(levels))
        found[..., :2] = rescaled(found[..., :2], 1 / factor)
        if "instance" in self.stages:
            found = self._around(found[:, 0, :2], image, name)
        found = found[np.isfinite(found[..., 0]).any(1)]
        order = np.argsort(-scores_of(found), kind="stable")[: self.settings.max_instances]
        return np.take(found, order, axis=0)

    def _decoded(self, stage: Stage, maps: list[np.ndarray]) -> np.ndarray:
        metadata, pose, threshold = stage.metadata, stage.pose, self.settings.threshold
        if metadata.stage == "single":
            return global_peaks(maps[0], pose.output_stride, threshold)[None]
        # An untrained network has peaks everywhere, and each would cost a crop or a row of pairs.
        most = max(self.settings.max_instances or 0, 4 * metadata.most_instances, 20)
        peaks = local_peaks(maps[0], pose.output_stride, threshold, most)
        if metadata.stage == "centroid":
            return peaks[0][:, None]
        return grouped(
            peaks, maps[-1], pose.paf_stride, metadata.limbs, metadata.reach * stage.scale
        )

    def _around(self, centres: np.ndarray, image: np.ndarray, name: object) -> np.ndarray:
        stage = self.stages["instance"]
        if not len(centres):
            return np.empty((0, len(stage.metadata.class_names), 3))
        levels, factor = stage.view(image, name)
        middle = (np.array(stage.metadata.crop[::-1]) - 1) / 2
        corners = np.rint(rescaled(centres, factor) - middle).astype(int)
        maps = stage.of_crops(levels, corners)
        found = global_peaks(maps, stage.pose.output_stride, self.settings.threshold)
        found[..., :2] = rescaled(found[..., :2] + corners[:, None], 1 / factor)
        return found


def scores_of(instances: np.ndarray) -> np.ndarray:
    """Return the mean confidence, in which a missing point counts as 0."""
    scores: np.ndarray = np.where(np.isnan(instances[..., 0]), 0, instances[..., 2]).mean(-1)
    return scores
