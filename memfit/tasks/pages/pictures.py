"""Draws layouts over their pages."""

import cv2
import numpy as np

from memfit.data.geometry import resize_image, scaled
from memfit.data.preprocessing import as_rgb
from memfit.tasks.pages.layout import Layout

_REGION, _LINE, _START = (0, 110, 255), (230, 0, 0), (0, 170, 0)
LEGEND = [("region", _REGION), ("line", _LINE), ("start of a line", _START)]


def drawn(pixels: np.ndarray, layout: Layout, height: int) -> np.ndarray:
    """Return a picture of that height. A dot marks where each line starts."""
    factor = height / len(pixels)
    picture = resize_image(as_rgb(pixels), scaled(pixels.shape, factor)).copy()
    small = layout.moved(lambda points: np.rint(points * factor).astype(np.int32))
    cv2.polylines(
        picture, [region.points for region in small.regions], True, _REGION, 2, cv2.LINE_AA
    )
    for line in small.lines:
        cv2.polylines(picture, [line.points], False, _LINE, 1 + height // 900, cv2.LINE_AA)
        cv2.circle(picture, line.points[0].tolist(), 2 + height // 600, _START, -1, cv2.LINE_AA)
    return picture
