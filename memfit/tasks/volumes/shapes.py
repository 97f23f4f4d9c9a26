"""Finds the spacing, the patch and the network's levels that suit a set."""

import math
from collections.abc import Sequence

import numpy as np

from memfit.tasks.volumes.settings import Sides

_MOST_VOXELS = 128**3
_SMALLEST_MAP = 4
_MOST_LEVELS = 6
_COARSE = 3
"""An axis is coarse if its voxels are this many times as long as the others'."""


def common_spacing(spacings: Sequence[Sequence[float]]) -> list[float]:
    """Return the median. A coarse axis gets that of the finer volumes, so that few lose planes."""
    median = np.median(spacings, axis=0)
    if (axis := coarse_axis(median.tolist())) is not None:
        median[axis] = max(np.percentile(np.array(spacings)[:, axis], 10), np.sort(median)[1])
    return [float(f"{step:.6g}") for step in median]


def coarse_axis(spacing: Sequence[float]) -> int | None:
    return int(np.argmax(spacing)) if max(spacing) > _COARSE * sorted(spacing)[1] else None


def resampled_size(size: Sequence[int], own: Sequence[float], new: Sequence[float]) -> Sides:
    return tuple(max(1, round(n * a / b)) for n, a, b in zip(size, own, new, strict=True))


def automatic_patch(sizes: Sequence[Sides], spacing: Sequence[float]) -> Sides:
    """Return the median volume, cut down along its longest side until it is small enough."""
    sides = np.median(sizes, axis=0)
    while sides.prod() > _MOST_VOXELS:
        sides[np.argmax(sides * spacing)] *= 0.97
    return tuple(int(side) for side in sides)


def levels_for(patch: Sides, spacing: Sequence[float]) -> tuple[list[list[int]], list[list[int]]]:
    """Return each level's kernel and stride. An axis joins in once the others are as coarse."""
    sides, steps = np.array(patch, float), np.array(spacing, float)
    kernels, strides = [np.where(steps < 2 * steps.min(), 3, 1)], [np.ones(3, int)]
    while len(strides) < _MOST_LEVELS:
        # The network needs three levels, however small the patch.
        is_long = sides >= (
            2 * _SMALLEST_MAP if len(strides) >= 3 else min(2 * _SMALLEST_MAP, sides.max())
        )
        if not is_long.any():
            break
        halved = is_long & (steps < 2 * steps[is_long].min())
        sides, steps = sides / (1 + halved), steps * (1 + halved)
        strides.append(1 + halved)
        kernels.append(np.maximum(kernels[-1], np.where(steps < 2 * steps.min(), 3, 1)))
    return [kernel.tolist() for kernel in kernels], [stride.tolist() for stride in strides]


def total_strides(strides: list[list[int]]) -> Sides:
    return tuple(math.prod(axis) for axis in zip(*strides, strict=True))


def fitted(patch: Sides, strides: Sides, upwards: bool) -> Sides:
    """Round to whole strides, and to at least two of each that is more than 1."""
    nearest = math.ceil if upwards else round
    pairs = zip(patch, strides, strict=True)
    return tuple(max(min(2, step), nearest(side / step)) * step for side, step in pairs)
