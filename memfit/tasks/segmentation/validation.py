"""Scores a model on a split, at the masks' own resolution."""

from functools import partial

import numpy as np

from memfit.autoscale.plan import Plan
from memfit.data.preprocessing import as_rgb
from memfit.data.raster import converted
from memfit.task.validation import Drawing, Validation
from memfit.tasks.segmentation.check import Checked, Labelled
from memfit.tasks.segmentation.masks import MaskFormat
from memfit.tasks.segmentation.metadata import Metadata
from memfit.tasks.segmentation.pictures import comparison
from memfit.tasks.segmentation.scores import Scores
from memfit.tasks.segmentation.segmenter import Segmenter

Loaded = tuple[np.ndarray, np.ndarray]


def _load(masks: MaskFormat, metadata: Metadata, entry: Labelled) -> Loaded:
    image, mask = entry.sample.load(masks)
    return converted(image, mask.scaling, metadata.scaling), metadata.classes.decode(mask.values)


class MaskValidation(Validation[Loaded, Scores]):
    def __init__(self, checked: Checked, split: str, segmenter: Segmenter) -> None:
        self._classes, self._segmenter = checked.metadata.classes, segmenter
        self._largest = segmenter.largest_of(entry.size for entry in checked.split(split))
        super().__init__(checked.split(split), partial(_load, checked.masks, checked.metadata))

    def prepare(self) -> Plan:
        return self._segmenter.prepare(self._largest)

    def empty_scores(self) -> Scores:
        return Scores(self._classes.names, self._classes.impossible)

    def score(self, scores: Scores, index: int, loaded: Loaded) -> Drawing:
        image, truth = loaded
        labels = self._segmenter.labels(image)
        scores.add(labels, truth)

        def draw() -> np.ndarray:
            shown = as_rgb(self._segmenter.preprocessing.levels(image))
            return comparison(shown, truth, labels, self._classes.colours)

        return draw
