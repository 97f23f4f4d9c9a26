"""Finds the polygon round a line's text: a seam through the paper above it, and one below."""

import cv2
import numpy as np

from memfit.tasks.pages.layout import resampled

_RANGES = {
    "base": ((0.45, 1.0), (0.12, 0.55)),
    "centre": ((0.3, 0.8), (0.3, 0.8)),
    "top": ((0.12, 0.55), (0.45, 1.0)),
}
"""The upper and the lower seam may run within these shares of the spacing from the line."""
_CELLS_A_SPACING = 40
_PULL = 0.05
"""A seam is drawn to the middle of its range by this much, where ink costs 1."""


def ink_of(grey: np.ndarray, spacing: float) -> np.ndarray:
    """Return a map that runs from 0 on the paper, however stained, to 1 in the strokes."""
    side = 2 * max(2, round(spacing / 6)) + 1
    darkness = cv2.morphologyEx(grey, cv2.MORPH_BLACKHAT, np.ones((side, side), np.uint8))
    level = max(cv2.threshold(darkness, 0, 255, cv2.THRESH_OTSU)[0], 8)
    ink = np.clip(darkness.astype(np.float32) / level - 0.5, 0, 1)
    return np.asarray(cv2.GaussianBlur(ink, (0, 0), max(0.5, spacing / _CELLS_A_SPACING)))


def polygon_of(
    points: np.ndarray, spacing: float, position: str, right_to_left: bool, ink: np.ndarray | None
) -> np.ndarray:
    across, down = points[-1] - points[0]
    up = np.array([down, -across]) / max(np.hypot(across, down), 1e-6) * spacing
    up = -up if right_to_left and across < 0 else up
    dense = resampled(points, spacing / _CELLS_A_SPACING)
    above, below = _RANGES[position]
    upper, lower = _seam(dense, up, above, ink), _seam(dense, -up, below, ink)
    return np.vstack([upper, lower[::-1]])


def _seam(
    line: np.ndarray, away: np.ndarray, bounds: tuple[float, float], ink: np.ndarray | None
) -> np.ndarray:
    """Return the path that crosses least ink."""
    shares = np.arange(*bounds, 1 / _CELLS_A_SPACING)
    places = (line[:, None] + shares[:, None] * away).astype(np.float32)
    costs = np.tile(_PULL * np.linspace(-1, 1, len(shares)) ** 2, (len(line), 1))
    if ink is not None:
        columns, rows = np.moveaxis(np.rint(places).astype(int), 2, 0)
        costs += ink[rows.clip(0, len(ink) - 1), columns.clip(0, ink.shape[1] - 1)]
    moves = (np.arange(len(shares))[:, None] + np.array([0, -1, 1, -2, 2])).clip(0, len(shares) - 1)
    for column in range(1, len(costs)):
        costs[column] += costs[column - 1][moves].min(1)
    path = [int(costs[-1].argmin())]
    for totals in costs[-2::-1]:
        path.append(moves[path[-1]][totals[moves[path[-1]]].argmin()])
    seam = places[np.arange(len(line)), path[::-1]]
    tolerance = float(np.hypot(*away)) / _CELLS_A_SPACING
    return np.asarray(cv2.approxPolyDP(seam, tolerance, False)[:, 0], float)
