"""Puts lines in their regions and in reading order, each with a polygon round its text."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from memfit.data.geometry import Size
from memfit.tasks.pages.layout import Layout, Shape, resampled, spacings
from memfit.tasks.pages.polygons import ink_of, polygon_of

_OVERHANG = 0.05
"""Neighbouring columns may overlap by this share of the narrower one's width."""


@dataclass
class Block:
    region: Shape
    lines: list[tuple[Shape, np.ndarray]] = field(default_factory=list)
    """Each line comes with its polygon."""


def arranged(
    layout: Layout, size: Size, position: str, right_to_left: bool, grey: np.ndarray | None = None
) -> list[Block]:
    """A line goes to the smallest region that holds its middle, or else gets one of its own."""
    blocks = list(map(Block, sorted(layout.regions, key=_area)))
    homes, corner = list(blocks), np.array(size[::-1]) - 1
    gaps, skew = spacings(layout.lines, size[0]), _skew(layout.lines)
    ink = None if grey is None or not len(gaps) else ink_of(grey, float(np.median(gaps)))
    for line, spacing in zip(layout.lines, gaps, strict=True):
        polygon = polygon_of(line.points, spacing, position, right_to_left, ink).clip(0, corner)
        dense = resampled(line.points, spacing / 4)
        middle = dense[len(dense) // 2].tolist()
        holders = (home for home in homes if _holds(home.region, middle))
        if (block := next(holders, None)) is None:
            blocks.append(block := Block(Shape("region:text", polygon)))
        block.lines.append((line, polygon))
    for block in blocks:
        order = _order([line for line, _ in block.lines], right_to_left, skew)
        block.lines = [block.lines[i] for i in order]
    return [blocks[i] for i in _order([block.region for block in blocks], right_to_left, skew)]


def _area(region: Shape) -> float:
    return cv2.contourArea(region.points.astype(np.float32))


def _holds(region: Shape, point: list[float]) -> bool:
    return cv2.pointPolygonTest(region.points.astype(np.float32), point, False) >= 0


def _skew(lines: list[Shape]) -> float:
    """Return the median angle of the lines that run across the page."""
    angles = [np.arctan2(*(line.points[-1] - line.points[0])[::-1]) for line in lines]
    level = [(angle + np.pi / 2) % np.pi - np.pi / 2 for angle in angles]
    return float(np.median([angle for angle in level if abs(angle) < np.pi / 4] or [0]))


def _order(shapes: list[Shape], right_to_left: bool, skew: float) -> list[int]:
    """Read down each column in turn, unless something that spans both columns lies between."""
    if not shapes:
        return []
    turn = np.array([[np.cos(skew), -np.sin(skew)], [np.sin(skew), np.cos(skew)]])
    upright = [shape.points @ turn * (-1 if right_to_left else 1, 1) for shape in shapes]
    first, last = np.array([(points[:, 0].min(), points[:, 0].max()) for points in upright]).T
    level = np.array([points[:, 1].mean() for points in upright])
    slack = _OVERHANG * np.minimum.outer(last - first, last - first)
    left_of = last[:, None] - slack <= first
    overlap = ~left_of & ~left_of.T
    above = overlap & (level[:, None] < level)
    under_a_span = (above.astype(np.float32) @ above.astype(np.float32)).T > 0
    before = above | (left_of & ~under_a_span)
    np.fill_diagonal(before, False)
    waiting, order = before.sum(0).astype(float), []
    for _ in shapes:
        order.append(int(np.lexsort((level, waiting))[0]))
        waiting -= before[order[-1]]
        waiting[order[-1]] = np.inf
    return order
