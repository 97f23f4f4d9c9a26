"""Scores a model on a split, on the labels' own grids."""

from functools import partial
from typing import Any

import numpy as np

from memfit.autoscale.plan import Plan
from memfit.task.validation import Drawing, Evaluation, Validation
from memfit.tasks.segmentation.classes import Classes
from memfit.tasks.segmentation.metrics import mean_of_present
from memfit.tasks.segmentation.scores import Scores
from memfit.tasks.volumes.check import Checked
from memfit.tasks.volumes.files import Volume
from memfit.tasks.volumes.pictures import three_planes
from memfit.tasks.volumes.segmenter import Segmenter

Loaded = tuple[Volume, np.ndarray]
SCORE = "foreground_dice"


def _load(classes: Classes, threshold: int | None, entry: Any) -> Loaded:
    image = entry.sample.image()
    return image, classes.decode(entry.sample.values(image, threshold))


class VolumeScores(Scores):
    def metrics(self) -> dict[str, Any]:
        metrics = super().metrics()
        return {SCORE: mean_of_present(list(metrics["image_dice"].values())[1:]), **metrics}

    def evaluation(self) -> Evaluation:
        evaluation = super().evaluation()
        evaluation.score = evaluation.metrics[SCORE]
        evaluation.by_class = "Dice", evaluation.metrics["image_dice"]
        return evaluation


class VolumeValidation(Validation[Loaded, Scores]):
    def __init__(self, checked: Checked, split: str, segmenter: Segmenter) -> None:
        self._classes, self._segmenter = checked.metadata.classes, segmenter
        load = partial(_load, self._classes, checked.masks.threshold)
        super().__init__(checked.volumes(split), load)

    def prepare(self) -> Plan:
        return self._segmenter.prepare()

    def empty_scores(self) -> Scores:
        return VolumeScores(self._classes.names, self._classes.impossible, self._classes.regions)

    def score(self, scores: Scores, index: int, loaded: Loaded) -> Drawing:
        volume, truth = loaded
        labels = self._segmenter.labels(volume)
        scores.add(*(each.reshape(-1, each.shape[-1]) for each in (labels, truth)))
        colours = self._classes.colours
        return lambda: three_planes(
            volume.voxels[0], [truth, labels], volume.spacing.steps, colours
        )
