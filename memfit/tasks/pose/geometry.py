"""Moves points under resizing, and finds an instance's anchor and size."""

from collections.abc import Sequence

import numpy as np

from memfit.data.geometry import Size, rounded_up

_MARGIN = 16


def rescaled(points: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    """A pixel's centre stays its centre. `factor` is one number, or one for x and one for y."""
    moved: np.ndarray = (points + 0.5) * factor - 0.5
    return moved


def factors(before: Sequence[int], after: Sequence[int]) -> np.ndarray:
    """Return the factors of x and y between two shapes, which rounding makes differ a little."""
    return np.array([after[1] / before[1], after[0] / before[0]])


def extents(instances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners of the box round each instance's points."""
    return np.fmin.reduce(instances, axis=-2), np.fmax.reduce(instances, axis=-2)


def anchors(instances: np.ndarray, node: int | None) -> np.ndarray:
    """Return the node's place, or where that is unset or missing the middle of the box."""
    middles: np.ndarray = np.mean(extents(instances), axis=0)
    if node is None:
        return middles
    return np.where(np.isnan(instances[..., node, :]), middles, instances[..., node, :])


def robust_reach(instances: np.ndarray, node: int | None) -> float:
    """Return a radius, which holds at any rotation. A few misplaced points do not move it."""
    radii = np.nanmax(np.linalg.norm(instances - anchors(instances, node)[:, None], axis=2), axis=1)
    return float(min(np.percentile(radii, 99), 2 * np.percentile(radii, 75, method="lower")))


def instance_crop(reach: float, frame: Size, stride: int) -> Size:
    """Return a crop in scaled pixels that fits the stride, and never exceeds the frame."""
    wanted = rounded_up([int(np.ceil(2 * reach)) + _MARGIN] * 2, stride)
    height, width = (
        min(side, max(1, most // stride) * stride) for side, most in zip(wanted, frame, strict=True)
    )
    return height, width
