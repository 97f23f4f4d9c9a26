"""Turns maps into baselines and regions."""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from skimage.morphology import skeletonize

from memfit.data.geometry import Size
from memfit.tasks.pages.layout import Layout, Shape, along, distances_along, length_of

_LEAST_CONTRAST = 0.2
_MOST_SHAPES = 1000
"""A map gives no more shapes than this. An untrained network has specks everywhere."""


def decoded(
    maps: np.ndarray,
    names: list[str],
    size: Size,
    width: float,
    threshold: float,
    right_to_left: bool,
) -> Layout:
    """Return the layout in the pixels of the input, which is of `size` with lines `width` wide."""
    layout = Layout()
    starts, ends = (cv2.resize(cells, size[::-1]) for cells in maps[:2])
    for name, cells in zip(names[2:], maps[2:], strict=True):
        chances = cv2.resize(cells, size[::-1])
        if name.startswith("region:"):
            layout.regions += [Shape(name, outline) for outline in _outlines(chances > 0.5, width)]
            continue
        for points in _centre_lines(chances > threshold, width):
            lean = _lean(points, starts, ends, width)
            across, down = points[-1] - points[0]
            usual = down if abs(down) > abs(across) else -across if right_to_left else across
            forwards = lean > 0 if abs(lean) > _LEAST_CONTRAST else usual > 0
            layout.lines.append(Shape(name, points if forwards else points[::-1]))
    return layout


def _outlines(inside: np.ndarray, width: float) -> Iterator[np.ndarray]:
    contours, _ = cv2.findContours(
        inside.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    for contour in sorted(contours, key=cv2.contourArea, reverse=True)[:_MOST_SHAPES]:
        outline = cv2.approxPolyDP(contour, width / 2, closed=True)[:, 0].astype(float)
        if len(outline) >= 3 and cv2.contourArea(contour) >= 2 * width**2:
            yield outline


def _centre_lines(band: np.ndarray, width: float) -> Iterator[np.ndarray]:
    """Yield the longest path through each piece of the skeleton, and then its long branches."""
    if not band.any():
        return
    skeleton, shortest = skeletonize(band).astype(np.uint8), 2.0
    for _ in range(4):
        if np.count_nonzero(skeleton) < shortest:
            return
        count, labels, boxes, _ = cv2.connectedComponentsWithStats(skeleton)
        pieces = sorted(range(1, count), key=lambda label: -boxes[label, 4])[:_MOST_SHAPES]
        skeleton = np.zeros_like(skeleton)
        for label in (label for label in pieces if boxes[label, 4] >= shortest):
            left, top, across, down, _ = boxes[label]
            piece = labels[top : top + down, left : left + across] == label
            path = _longest_path(piece)
            piece[path[:, 1], path[:, 0]] = False
            skeleton[top : top + down, left : left + across] |= piece
            simple = cv2.approxPolyDP(
                (path + np.array([left, top])).astype(np.int32), width / 4, False
            )
            points = _extended(simple[:, 0].astype(float), band, width)
            if length_of(points) >= width:
                yield points
        shortest = 4 * width


def _longest_path(piece: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(piece)
    number = np.full(np.add(piece.shape, 2), -1)
    number[rows + 1, columns + 1] = np.arange(len(rows))
    steps = np.array([(0, 1), (1, -1), (1, 0), (1, 1)])
    neighbours = number[rows + 1 + steps[:, :1], columns + 1 + steps[:, 1:]]
    way, source = np.nonzero(neighbours >= 0)
    edges = np.hypot(*steps[way].T), (source, neighbours[way, source])
    graph = coo_array(edges, shape=(len(rows), len(rows))).tocsr()
    start = int(dijkstra(graph, directed=False, indices=0).argmax())
    distances, before = dijkstra(graph, directed=False, indices=start, return_predecessors=True)
    path = [int(distances.argmax())]
    while path[-1] != start:
        path.append(before[path[-1]])
    return np.column_stack([columns[path], rows[path]])


def _extended(points: np.ndarray, band: np.ndarray, width: float) -> np.ndarray:
    """A skeleton stops short of its band's ends, and curls there."""
    for _ in range(2 if length_of(points) else 0):
        trim = min(width, length_of(points) / 3)
        tip, inner = along(points, np.array([trim, 3 * trim]))
        length = max(float(np.linalg.norm(tip - inner)), 1e-6)
        ray = tip + np.arange(3 * width)[:, None] * (tip - inner) / length
        ray = ray.clip(0, np.array(band.shape[::-1]) - 1)
        inside = band[tuple(np.rint(ray).astype(int).T[::-1])]
        end = ray[max(0, int(np.append(inside, False).argmin()) - 1)]
        points = np.vstack([end, points[distances_along(points) > trim]])[::-1]
    return points


def _lean(points: np.ndarray, starts: np.ndarray, ends: np.ndarray, width: float) -> float:
    """Return a number above 0 if the separators say that the line starts at its first point."""

    def contrast(x: int, y: int) -> float:
        near = slice(max(0, y - reach), y + reach + 1), slice(max(0, x - reach), x + reach + 1)
        return float(starts[near].mean() - ends[near].mean())

    reach = max(1, round(width))
    first, last = np.rint(points[[0, -1]]).astype(int).tolist()
    return 2 * (contrast(*first) - contrast(*last))
