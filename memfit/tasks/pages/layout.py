"""Holds what is on a page."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Shape:
    type: str
    points: np.ndarray
    """Its rows of x and y are a baseline in the direction of writing, or a region's outline."""


@dataclass
class Layout:
    lines: list[Shape] = field(default_factory=list)
    regions: list[Shape] = field(default_factory=list)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Layout":
        lines, regions = (
            [replace(shape, points=move(shape.points)) for shape in shapes]
            for shapes in (self.lines, self.regions)
        )
        return Layout(lines, regions)


def length_of(points: np.ndarray) -> float:
    return float(np.linalg.norm(np.diff(points, axis=0), axis=1).sum())


def distances_along(points: np.ndarray) -> np.ndarray:
    """Return the distance from the start of a polyline to each of its points."""
    return np.concatenate([[0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])


def along(points: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the places that lie so far along a polyline."""
    passed = distances_along(points)
    return np.column_stack([np.interp(distances, passed, points[:, axis]) for axis in (0, 1)])


def resampled(points: np.ndarray, step: float) -> np.ndarray:
    length = length_of(points)
    return along(points, np.linspace(0, length, max(2, min(5000, round(length / step)))))


def spacings(lines: list[Shape], height: float) -> np.ndarray:
    """Return each line's distance to the next, within what is usual on a page this high."""
    dense = [resampled(line.points, height / 200) for line in lines]
    middles = np.array([points[len(points) // 2] for points in dense]).reshape(-1, 1, 2)
    gaps = np.array([np.linalg.norm(middles - points, axis=2).min(1) for points in dense])
    to_others = gaps + np.diag([np.inf] * len(lines))
    nearest = to_others.min(0, initial=np.inf).clip(height / 100, height / 20)
    result: np.ndarray = np.minimum(nearest, 1.3 * np.median(nearest)) if lines else nearest
    return result
