"""Finds the peaks of confidence maps, between the cells."""

import numpy as np

from memfit.tasks.pose.geometry import rescaled

_FLOOR = 1e-6


def global_peaks(maps: np.ndarray, stride: int, threshold: float) -> np.ndarray:
    """Return each map's x and y in pixels, which are NaN if its peak is too low, and the value."""
    flat = maps.reshape(-1, *maps.shape[-2:])
    rows, columns = np.divmod(flat.reshape(len(flat), -1).argmax(1), flat.shape[2])
    peaks = _refined(flat, np.arange(len(flat)), rows, columns, stride)
    peaks[~(peaks[:, 2] >= threshold), :2] = np.nan
    return peaks.reshape(*maps.shape[:-2], 3)


def local_peaks(maps: np.ndarray, stride: int, threshold: float, most: int) -> list[np.ndarray]:
    """Return the x, y and value of each map's `most` highest peaks, from the highest down."""
    which, rows, columns = np.nonzero(maps > threshold)
    padded = np.pad(maps, ((0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    for offset in np.ndindex(3, 3):
        own = maps[which, rows, columns]
        other = padded[which, rows + offset[0], columns + offset[1]]
        highest = own > other if offset < (1, 1) else own >= other  # Of equal cells, the first.
        which, rows, columns = which[highest], rows[highest], columns[highest]
    peaks = _refined(maps, which, rows, columns, stride)
    by_map = (peaks[which == index] for index in range(len(maps)))
    return [own[np.argsort(-own[:, 2], kind="stable")[:most]] for own in by_map]


def _refined(
    maps: np.ndarray, which: np.ndarray, rows: np.ndarray, columns: np.ndarray, stride: int
) -> np.ndarray:
    x = _summit(maps, which, rows, columns)
    y = _summit(maps.swapaxes(1, 2), which, columns, rows)
    return np.column_stack([rescaled(x, stride), rescaled(y, stride), maps[which, rows, columns]])


def _summit(
    maps: np.ndarray, which: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """A Gaussian's logarithm is a parabola, which any three cells fix, at a border too."""
    if maps.shape[2] < 3:
        return columns.astype(float)
    middle = columns.clip(1, maps.shape[2] - 2)
    before, at, after = (
        np.log(np.fmax(maps[which, rows, middle + step].astype(float), _FLOOR))
        for step in (-1, 0, 1)
    )
    bend = before - 2 * at + after
    summit = middle + (before - after) / (2 * np.where(bend < 0, bend, -1))
    result: np.ndarray = np.where(bend < 0, summit, columns).clip(columns - 1, columns + 1)
    return result
