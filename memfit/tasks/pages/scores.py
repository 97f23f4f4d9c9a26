"""Computes IoU by map, and the precision and recall of baselines. All are defined for any pages."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from memfit.tables import table
from memfit.task.validation import Confusion, Evaluation
from memfit.tasks.pages.layout import Shape, resampled, spacings

_TOLERANCE = 0.25
"""A point is on a line if it is within this share of the page's usual line spacing."""


def coverages(
    found: list[Shape], truth: list[Shape], height: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of each found line on each true one, and of each true one on any found."""
    shares, recalled = np.zeros((len(found), len(truth))), np.zeros(len(truth))
    if found and truth:
        tolerance = _TOLERANCE * float(np.median(spacings(truth, height)))
        dense = [resampled(line.points, tolerance / 4) for line in found]
        everything, owners = np.vstack(dense), np.repeat(range(len(found)), [len(d) for d in dense])
        tree = KDTree(everything)
        for column, line in enumerate(truth):
            points = resampled(line.points, tolerance / 4)
            to_found = tree.query(points, distance_upper_bound=tolerance)[0]
            recalled[column] = np.isfinite(to_found).mean()
            near = np.isfinite(KDTree(points).query(everything, distance_upper_bound=tolerance)[0])
            shares[:, column] = np.bincount(owners, near) / np.bincount(owners)
    return shares, recalled


@dataclass
class Scores:
    names: list[str]

    def __post_init__(self) -> None:
        self.cells = np.zeros((3, len(self.names)), np.int64)
        """These are the intersection, the union and the truth, by map."""
        self.lines = np.zeros(4)
        """These are the summed shares and the count of the found lines, and of the true ones."""
        self.overlaps = np.zeros((len(self.names),) * 2, np.int64)
        """These count the cells of each true map in each predicted one."""
        self.non_finite = 0

    def add_maps(self, predicted: np.ndarray, truth: np.ndarray) -> None:
        self.cells += np.stack([predicted & truth, predicted | truth, truth]).sum(axis=(2, 3))
        self.overlaps += np.array([predicted[:, own].sum(1) for own in truth])

    def add_lines(self, found: list[Shape], truth: list[Shape], height: float) -> None:
        """Each true line excuses one found line, so one found in pieces costs precision."""
        shares, recalled = coverages(found, truth, height)
        paired = shares[linear_sum_assignment(shares, maximize=True)].sum()
        self.lines += np.array([paired, len(found), recalled.sum(), len(truth)])

    def merge(self, other: "Scores") -> None:
        self.cells += other.cells
        self.lines += other.lines
        self.overlaps += other.overlaps
        self.non_finite += other.non_finite

    def evaluation(self) -> Evaluation:
        metrics, warning = self.metrics(), None
        if self.non_finite:
            warning = f"{self.non_finite} pages gave maps that were not finite."
        caption = "Share of each true map in each predicted one. Maps may overlap"
        confusion = Confusion(self.names, self.names, self.overlaps, self.cells[2], caption)
        by_class = "IoU", metrics["iou"]
        return Evaluation(metrics["miou"], metrics, _table(metrics), warning, by_class, confusion)

    def metrics(self) -> dict[str, Any]:
        both, either, true = self.cells.tolist()
        ious = [a / b if b else None for a, b in zip(both, either, strict=True)]
        present = [iou for iou in ious if iou is not None]
        precision, recall = (float(self.lines[i] / max(self.lines[i + 1], 1)) for i in (0, 2))
        weighted = sum(n * (iou or 0) for n, iou in zip(true, ious, strict=True))
        return {
            "miou": sum(present) / max(len(present), 1),
            "weighted_iou": weighted / max(sum(true), 1),
            "precision": precision,
            "recall": recall,
            "f_measure": 2 * precision * recall / ((precision + recall) or 1),
            "iou": dict(zip(self.names, ious, strict=True)),
        }


def _table(metrics: dict[str, Any]) -> str:
    rows = [
        *metrics["iou"].items(),
        ("mean IoU", metrics["miou"]),
        ("frequency-weighted IoU", metrics["weighted_iou"]),
        ("baseline precision", metrics["precision"]),
        ("baseline recall", metrics["recall"]),
        ("baseline F-measure", metrics["f_measure"]),
    ]
    return table(((name, "absent" if s is None else f"{s:.3f}") for name, s in rows), "<>")
