"""Draws three planes through a volume, with labels drawn over them."""

from collections.abc import Sequence

import numpy as np

from memfit.data.geometry import resize_image, resize_mask, scaled
from memfit.data.preprocessing import as_rgb
from memfit.task.pictures import sheet
from memfit.tasks.segmentation.masks import Colour
from memfit.tasks.segmentation.pictures import side_by_side


def three_planes(
    channel: np.ndarray,
    masks: list[np.ndarray],
    spacing: Sequence[float],
    colours: list[Colour],
    side: int = 160,
) -> np.ndarray:
    """Draw the plane of each axis that has most foreground in the first mask, true to scale."""
    factor, pictures = side / np.multiply(channel.shape, spacing).max(), []
    for axis in range(3):
        others = tuple(other for other in range(3) if other != axis)
        counts = (masks[0] > 0).sum(others)
        at = int(counts.argmax()) if counts.any() else len(counts) // 2
        plane, *own = (np.ascontiguousarray(np.rot90(x.take(at, axis))) for x in (channel, *masks))
        size = scaled([channel.shape[other] * spacing[other] for other in others[::-1]], factor)
        plane = np.nan_to_num(plane, posinf=0, neginf=0)
        low, high = np.percentile(plane, (0.5, 99.5))
        levels = ((plane - low) / ((high - low) or 1)).clip(0, 1).astype(np.float32)[..., None]
        shown = as_rgb(resize_image(levels, size))
        pictures.append(side_by_side(shown, [resize_mask(m, size) for m in own], colours, side))
    return sheet(pictures, 3)
