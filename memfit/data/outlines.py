"""Draws polygons and run lengths as pycocotools does."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from memfit.data import limits


@dataclass(frozen=True, eq=False)
class Polygons:
    parts: list[np.ndarray]
    """Each has x and y in turn. Whole coordinates are the pixels' corners."""

    def __call__(self, height: int, width: int) -> np.ndarray:
        for points in self.parts:
            require_drawable(points.reshape(-1, 2), height, width)
        parts = coco_mask.frPyObjects([points.tolist() for points in self.parts], height, width)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            drawn: np.ndarray = coco_mask.decode(coco_mask.merge(parts)) > 0
        return drawn


@dataclass(frozen=True, eq=False)
class Runs:
    entry: dict[str, Any]

    def __call__(self, height: int, width: int) -> np.ndarray:
        counts = self.entry["counts"]
        if list(self.entry["size"]) != [height, width]:
            raise ValueError("its run lengths are for an image of another size")
        runs = _run_lengths(counts) if isinstance(counts, str) else counts
        return unpacked(runs, width, height).T


def outline_of(segmentation: Any) -> Polygons | Runs | None:
    """Read the `segmentation` of one of COCO's annotations."""
    if isinstance(segmentation, dict):
        return Runs(segmentation)
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [np.array(points, float).ravel() for points in segmentation or ()]
    polygons = [points[: len(points) // 2 * 2] for points in polygons if len(points) >= 6]
    return Polygons(polygons) if polygons else None


def box(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def require_drawable(points: np.ndarray, height: int, width: int) -> None:
    if len(points) > limits.OUTLINE_POINTS:
        raise ValueError(f"it has more than the limit of {limits.OUTLINE_POINTS:,} points")
    if not (np.abs(points) < 10 * max(height, width)).all():
        raise ValueError("a point lies far outside the image")


def unpacked(runs: Any, rows: int, columns: int) -> np.ndarray:
    """The runs alternate between outside and inside, and go along the rows."""
    lengths = np.array(runs, np.int64)
    if sum(lengths.tolist()) != rows * columns:
        raise ValueError("its run lengths are for an image of another size")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(rows, columns)


def _run_lengths(text: str) -> list[int]:
    """A character has five bits. From the fourth on, a length is stored less that of two before."""
    lengths: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return lengths
