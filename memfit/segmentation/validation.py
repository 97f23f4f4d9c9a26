"""Scores a model on a split, at the masks' own resolution."""

from dataclasses import dataclass

import numpy as np

from memfit.autoscale import Plan
from memfit.data.preprocessing import as_rgb
from memfit.segmentation.check import Checked
from memfit.segmentation.classes import Classes
from memfit.segmentation.corpus import Sample
from memfit.segmentation.masks import MaskFormat
from memfit.segmentation.pictures import comparison
from memfit.segmentation.scores import Scores, table
from memfit.segmentation.segmenter import Segmenter
from memfit.task import Evaluation, Pass

_PICTURES = 4


@dataclass(frozen=True)
class _Loader:
    samples: list[Sample]
    masks: MaskFormat
    classes: Classes

    def __call__(self, index: int) -> tuple[int, np.ndarray, np.ndarray]:
        image, mask = self.samples[index].load(self.masks)
        return index, image, self.classes.decode(mask.values)


class Validation:
    def __init__(self, checked: Checked, split: str, segmenter: Segmenter) -> None:
        samples, findings = zip(*checked.split(split), strict=True)
        self._load = _Loader(list(samples), checked.masks, checked.facts.classes)
        self._largest = max((found.size for found in findings), key=np.prod)
        self._segmenter = segmenter

    def prepare(self) -> Plan:
        return self._segmenter.prepare(self._largest)

    def run(self, over: Pass) -> Evaluation:
        classes, count = self._load.classes, len(self._load.samples)
        scores, pictures = Scores(classes.names), {}
        for index, image, truth in over.items(self._load, count):
            labels = self._segmenter.labels(image)
            scores.add(labels, truth)
            if index % -(-count // _PICTURES) == 0:
                shown = as_rgb(self._segmenter.preprocessing.levels(image))
                pictures[index] = comparison(shown, truth, labels, classes.colours)

        total = Scores(classes.names)
        for part, drawn in over.gathered((scores, pictures)):
            total.merge(part)
            pictures |= drawn
        metrics = total.metrics()
        in_order = [pictures[index] for index in sorted(pictures)]
        fault = (
            f"{metrics['non_finite_pixels']:,} pixels had non-finite logits, and count as wrong."
        )
        warning = fault if metrics["non_finite_pixels"] else None
        return Evaluation(metrics["miou"], metrics, table(metrics), in_order, warning)
