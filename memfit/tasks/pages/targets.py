"""Turns a layout into maps, and computes the loss against them."""

from collections.abc import Iterator

import cv2
import numpy as np
from shapely import LineString
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.data.geometry import Size
from memfit.tasks.pages.layout import Layout, along, length_of

_SHIFT = 4
_SEPARATOR_LENGTH = 5


def _outlines(layout: Layout, name: str, width: float) -> Iterator[tuple[np.ndarray, int]]:
    """Yield polygons to paint in turn, each with its value."""
    for region in (region for region in layout.regions if region.type == name):
        yield region.points, 1
    for line in layout.lines:
        points = line.points[::-1] if name == "end separator" else line.points
        if name.endswith(" separator") and ":" not in name:
            tip = along(points, np.array([0, min(_SEPARATOR_LENGTH, length_of(points) / 2)]))
            yield _grown(tip, width, "square"), 1
        if name == line.type or ":" not in name:  # A separator stops at its own line's band.
            yield _grown(points, width / 2, "flat"), int(name == line.type)


def _grown(points: np.ndarray, distance: float, ends: str) -> np.ndarray:
    # OpenCV paints the outline's own pixels too, which adds half a pixel on each side.
    grown = LineString(points).buffer(max(distance - 0.5, 0.01), cap_style=ends, join_style="mitre")
    largest = max(getattr(grown, "geoms", [grown]), key=lambda polygon: polygon.area)
    return np.array(largest.exterior.coords).reshape(-1, 2)


def full_maps(layout: Layout, names: list[str], size: Size, width: float) -> Iterator[np.ndarray]:
    """Yield one map of 0 and 1 at a time. The layout's types are the maps' names."""
    for name in names:
        canvas = np.zeros(size, np.uint8)
        for outline, value in _outlines(layout, name, width):
            if len(outline):
                corners = np.rint(outline.clip(-4 * max(size), 5 * max(size)) * 2**_SHIFT)
                cv2.fillPoly(canvas, [corners.astype(np.int32)], (value,), cv2.LINE_8, _SHIFT)
        yield canvas


def cell_counts(
    layout: Layout, names: list[str], size: Size, cells: Size, width: float
) -> np.ndarray:
    """Count each map's positive pixels in each output cell. A last map counts all its pixels."""
    rows, columns = (-(-np.arange(n) * length // n) for n, length in zip(cells, size, strict=True))
    counts = [
        np.add.reduceat(np.add.reduceat(canvas, rows, 0, np.float32), columns, 1)
        for canvas in full_maps(layout, names, size, width)
    ]
    covered = np.outer(np.diff(rows, append=size[0]), np.diff(columns, append=size[1]))
    return np.stack([*counts, covered]).astype(np.float32)


def positive_cells(counts: np.ndarray) -> np.ndarray:
    cells: np.ndarray = counts[:-1] >= counts[-1] / 2
    return cells


class PageLoss(nn.Module):
    """Gives the loss of logits that are upsampled to the page, without upsampling them.

    The mean binary cross-entropy, plus one minus the mean soft Dice score of each page's maps.
    """

    def __init__(self, dice_weight: float = 0.0) -> None:
        super().__init__()
        self.dice_weight = dice_weight

    def forward(self, logits: Tensor, counts: Tensor) -> Tensor:
        positive, covered = counts[:, :-1], counts[:, -1:]
        total = (covered * F.softplus(logits) - positive * logits).sum()
        loss = total / (covered.sum() * logits.shape[1])
        if not self.dice_weight:
            return loss
        found, axes = logits.sigmoid(), (2, 3)
        overlap, sizes = (found * positive).sum(axes), (found * covered + positive).sum(axes)
        return loss + self.dice_weight * (1 - (2 * overlap + 1) / (sizes + 1)).mean()
