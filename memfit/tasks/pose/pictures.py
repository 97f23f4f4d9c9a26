"""Draws skeletons over their frames."""

import colorsys

import cv2
import numpy as np

from memfit.data.geometry import resize_image, scaled
from memfit.data.preprocessing import as_rgb
from memfit.tasks.pose.geometry import factors, rescaled
from memfit.tasks.pose.skeleton import Pair

_SHIFT = 4
"""OpenCV draws between pixels if coordinates come with this many binary places."""


def node_colours(count: int) -> list[tuple[int, int, int]]:
    shares = (colorsys.hsv_to_rgb(node / count, 0.9, 1) for node in range(count))
    return [(round(255 * r), round(255 * g), round(255 * b)) for r, g, b in shares]


def drawn(levels: np.ndarray, instances: np.ndarray, edges: list[Pair], side: int) -> np.ndarray:
    """Return a picture whose longer side is `side`. Each node has a colour of its own."""
    picture = resize_image(
        as_rgb(levels), scaled(levels.shape, side / max(levels.shape[:2]))
    ).copy()
    colours = node_colours(instances.shape[1])
    for points in rescaled(instances[..., :2], factors(levels.shape, picture.shape)):
        places = {
            node: (round(x * 2**_SHIFT), round(y * 2**_SHIFT))
            for node, (x, y) in enumerate(points.tolist())
            if np.isfinite(x)
        }
        for start, end in edges:
            if start in places and end in places:
                cv2.line(
                    picture, places[start], places[end], (255, 255, 255), 1, cv2.LINE_AA, _SHIFT
                )
        for node, place in places.items():
            cv2.circle(picture, place, 2 << _SHIFT, colours[node], -1, cv2.LINE_AA, _SHIFT)
    return picture
