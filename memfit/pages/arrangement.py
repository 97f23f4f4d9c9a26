"""Lines in their regions and in reading order, each with a polygon round its text."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from memfit.data.geometry import Size
from memfit.pages.layout import Layout, Shape, resampled, spacings

_ABOVE_AND_BELOW = {"base": (0.75, 0.3), "centre": (0.5, 0.5), "top": (0.3, 0.75)}
"""How far the text reaches from its line, as shares of the line spacing."""


@dataclass
class Block:
    region: Shape
    lines: list[tuple[Shape, np.ndarray]] = field(default_factory=list)
    """Each with its polygon."""


def arranged(layout: Layout, size: Size, position: str, right_to_left: bool) -> list[Block]:
    """A line goes to the smallest region that holds its middle, or else gets one of its own."""
    blocks = [
        Block(r)
        for r in sorted(layout.regions, key=lambda r: cv2.contourArea(r.points.astype("f4")))
    ]
    homes = list(blocks)
    for line, spacing in zip(layout.lines, spacings(layout.lines, size[0]), strict=True):
        polygon = _polygon(line.points, spacing, position, right_to_left).clip(
            0, np.array(size[::-1]) - 1
        )
        dense = resampled(line.points, spacing / 4)
        middle = dense[len(dense) // 2].tolist()
        holders = (
            b
            for b in homes
            if cv2.pointPolygonTest(b.region.points.astype("f4"), middle, False) >= 0
        )
        if (block := next(holders, None)) is None:
            blocks.append(block := Block(Shape("region:text", polygon)))
        block.lines.append((line, polygon))
    for block in blocks:
        block.lines = [
            block.lines[i] for i in _order([line for line, _ in block.lines], right_to_left)
        ]
    return [blocks[i] for i in _order([block.region for block in blocks], right_to_left)]


def _polygon(points: np.ndarray, spacing: float, position: str, right_to_left: bool) -> np.ndarray:
    across, down = points[-1] - points[0]
    up = np.array([down, -across]) / max(np.hypot(across, down), 1e-6) * spacing
    up = -up if right_to_left and across < 0 else up
    above, below = _ABOVE_AND_BELOW[position]
    return np.vstack([points + above * up, points[::-1] - below * up])


def _order(shapes: list[Shape], right_to_left: bool) -> list[int]:
    """Down each column in turn, unless something that spans both columns lies between."""
    if not shapes:
        return []
    xs = [shape.points[:, 0] * (-1 if right_to_left else 1) for shape in shapes]
    first, last = np.array([x.min() for x in xs]), np.array([x.max() for x in xs])
    level = np.array([shape.points[:, 1].mean() for shape in shapes])
    overlap = (first[:, None] < last) & (first < last[:, None])
    above = overlap & (level[:, None] < level)
    under_a_span = (above.astype(np.float32) @ above.astype(np.float32)).T > 0
    before = above | ((last[:, None] <= first) & ~under_a_span)
    np.fill_diagonal(before, False)
    waiting, order = before.sum(0).astype(float), []
    for _ in shapes:
        order.append(int(np.lexsort((level, waiting))[0]))
        waiting -= before[order[-1]]
        waiting[order[-1]] = np.inf
    return order
