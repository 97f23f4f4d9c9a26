"""Draws labels over their images."""

from collections.abc import Iterable

import numpy as np

from memfit.data.geometry import resize_image, resize_mask, scaled
from memfit.task.pictures import Legend
from memfit.tasks.segmentation.classes import Classes
from memfit.tasks.segmentation.masks import Colour


def overlay(image: np.ndarray, labels: np.ndarray, colours: list[Colour]) -> np.ndarray:
    """Pixels without a class, ignored or non-finite, are darkened."""
    tints = (0.55 * np.array([*colours, (0, 0, 0)])).astype(np.uint8)
    dimmed = (0.45 * np.arange(256)).astype(np.uint8)
    blended: np.ndarray = dimmed[image] + tints[labels.clip(min=-1)]
    return blended


def side_by_side(
    image: np.ndarray, masks: Iterable[np.ndarray], colours: list[Colour], side: int
) -> np.ndarray:
    """Return the image and each of its overlays, none larger than `side`."""
    size = scaled(image.shape, min(1, side / max(image.shape[:2])))
    small = resize_image(image, size)
    overlays = (overlay(small, resize_mask(mask, size), colours) for mask in masks)
    return np.concatenate([small, *overlays], axis=1)


def comparison(
    image: np.ndarray, truth: np.ndarray, prediction: np.ndarray, colours: list[Colour]
) -> np.ndarray:
    return side_by_side(image, (truth, prediction), colours, 512)


def legend(classes: Classes) -> Legend:
    return list(zip(classes.names, classes.colours, strict=True))
