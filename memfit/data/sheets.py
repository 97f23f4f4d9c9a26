"""Pictures laid out in a grid."""

from collections.abc import Iterable

import numpy as np

SAMPLES = 12


def sheet(pictures: Iterable[np.ndarray], columns: int) -> np.ndarray:
    """On white, in cells as large as the largest picture."""
    cells = list(pictures)
    height, width = (max(cell.shape[axis] for cell in cells) + 8 for axis in (0, 1))
    canvas = np.full((height * -(-len(cells) // columns), width * columns, 3), 255, np.uint8)
    for number, cell in enumerate(cells):
        top, left = height * (number // columns) + 4, width * (number % columns) + 4
        canvas[top : top + cell.shape[0], left : left + cell.shape[1]] = cell
    return canvas


def spread_over(count: int) -> list[tuple[int, int]]:
    """The `(epoch, index)` of the training samples that a sheet shows."""
    return [(number, number * count // SAMPLES) for number in range(SAMPLES)]
