"""Computes IoU and Dice, pooled over a split and averaged over its images."""

from collections.abc import Collection
from itertools import product
from typing import Any

import numpy as np
import torch

from memfit.tables import table
from memfit.task.validation import Confusion, Evaluation
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.metrics import IoU, mean_of_present

_PIXELS_AT_ONCE = 1 << 18
_COLUMNS = {"iou": "IoU", "dice": "Dice", "image_iou": "IoU/image", "image_dice": "Dice/image"}


def _dice(iou: float | None) -> float | None:
    return None if iou is None else 2 * iou / (1 + iou)


class Scores:
    """Its size does not grow with the number of images."""

    def __init__(
        self, names: list[str], impossible: Collection[int] = (), regions: Any = None
    ) -> None:
        self._names, self._impossible, self._regions = names, impossible, regions
        self._pooled = IoU(len(names), IGNORE)
        self._sums = np.zeros((3, len(names)))
        """These sum IoU, Dice and 1 by class, over the images where it is true or predicted."""

    def add(self, prediction: np.ndarray, truth: np.ndarray) -> None:
        own, rows = IoU(len(self._names), IGNORE), max(1, _PIXELS_AT_ONCE // truth.shape[1])
        for top in range(0, len(truth), rows):
            own.update(*(torch.tensor(labels[top : top + rows]) for labels in (prediction, truth)))
        self._pooled.merge(own)
        for label, iou in enumerate(self._ious(own)):
            if iou is not None:
                self._sums[:, label] += np.array([iou, _dice(iou), 1])

    def _ious(self, counts: IoU) -> list[float | None]:
        return list(map(counts.of_union, self._regions)) if self._regions else counts.per_class()

    def merge(self, other: "Scores") -> None:
        self._pooled.merge(other._pooled)
        self._sums += other._sums

    def metrics(self) -> dict[str, Any]:
        pooled = self._ious(self._pooled)
        ious, dices, counts = self._sums.tolist()
        columns = {
            "iou": pooled,
            "dice": list(map(_dice, pooled)),
            "image_iou": [s / n if n else None for s, n in zip(ious, counts, strict=True)],
            "image_dice": [s / n if n else None for s, n in zip(dices, counts, strict=True)],
        }
        for scores, label in product(columns.values(), self._impossible):
            scores[label] = None
        confusion, non_finite = self._pooled.confusion, self._pooled.non_finite
        pixels = int(confusion.sum()) + non_finite
        return {
            **{_mean_key(key): mean_of_present(scores) for key, scores in columns.items()},
            "pixel_accuracy": int(confusion.trace()) / pixels if pixels else None,
            "pixels": pixels,
            "non_finite_pixels": non_finite,
            **{key: dict(zip(self._names, s, strict=True)) for key, s in columns.items()},
        }

    def evaluation(self) -> Evaluation:
        metrics, warning = self.metrics(), None
        if count := metrics["non_finite_pixels"]:
            warning = f"{count:,} pixels had non-finite logits, and count as wrong."
        counts, caption = self._pooled.confusion.numpy(), "Share of each true class's pixels"
        confusion = Confusion(self._names, self._names, counts, counts.sum(1), caption)
        row = {key: value for key, value in metrics.items() if not key.startswith("image_")}
        table, by_class = _table(metrics), ("IoU", metrics["iou"])
        return Evaluation(metrics["miou"], metrics, table, warning, by_class, confusion, row)


def _mean_key(key: str) -> str:
    prefix, separator, score = key.rpartition("_")
    return f"{prefix}{separator}m{score}"


def _table(metrics: dict[str, Any]) -> str:
    def cell(score: float | None) -> str:
        return "absent" if score is None else f"{score:.3f}"

    rows = [
        *([name, *(cell(metrics[key][name]) for key in _COLUMNS)] for name in metrics["iou"]),
        ["mean", *(cell(metrics[_mean_key(key)]) for key in _COLUMNS)],
    ]
    return table(rows, "<>>>>", ["class", *_COLUMNS.values()])
