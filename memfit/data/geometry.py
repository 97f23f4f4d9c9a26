"""Resizes and crops an image and its mask, and keeps them in line."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from memfit.data import limits

Size = tuple[int, int]
"""A size is a height and a width."""


def shown(size: Sequence[float]) -> str:
    return " × ".join(f"{side:.7g}" for side in size)


def scaled(size: Sequence[int], factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def rounded_up(size: Sequence[int], stride: int) -> Size:
    """Round up to whole strides. Normalisation needs two cells at a network's lowest level."""
    height, width = (-(-side // stride) * stride for side in size)
    return height, max(width, 2 * stride) if height == stride else width


def automatic_crop(sizes: Sequence[Size], stride: int) -> Size:
    """Return the median image, cut down to the stride, and to what such a network sees at once."""
    most = min(max(16 * stride, 256), 768)
    sides = np.median(sizes, axis=0) if sizes else (most, most)
    height, width = (max(2, int(min(side, most)) // stride) * stride for side in sides)
    return height, width


def resize_image(image: np.ndarray, size: Size, smooth: bool = True) -> np.ndarray:
    """Resize bilinearly. With `smooth`, a smaller image averages the pixels that it covers."""
    if image.shape[:2] == size:
        return image
    limits.require_size("At this data.scale, an image", *size, image.shape[2])
    method = cv2.INTER_AREA if smooth and size[0] < image.shape[0] else cv2.INTER_LINEAR
    groups = (image[..., first : first + 4] for first in range(0, image.shape[2], 4))  # At most.
    parts = [np.atleast_3d(cv2.resize(group, size[::-1], interpolation=method)) for group in groups]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    if mask.shape == size:
        return mask
    # Plain INTER_NEAREST would shift the labels by half a pixel against the image.
    return cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


@dataclass(frozen=True)
class Window:
    """Describes a crop of a rescaled image, so that the rest need not be rescaled."""

    crop: Size
    source: tuple[slice, slice]
    """This is the part of the original that the crop shows."""
    target: tuple[slice, slice]
    """This says where in the crop it lies. The rest is padding."""

    @classmethod
    def draw(
        cls, size: Size, factor: float, crop: Size, rng: np.random.Generator, showing: Size | None
    ) -> "Window":
        """Draw a place at which the crop is inside the image, or the image inside the crop.

        Args:
            showing: A pixel of the original that the crop must include.
        """
        sources, targets = [], []
        for axis, new_length in enumerate(scaled(size, factor)):
            length, seen = size[axis], min(crop[axis], new_length)
            taken = min(length, max(1, round(seen * length / new_length)))
            first, last = 0, length - taken
            if showing:
                first, last = max(first, showing[axis] - taken + 1), min(last, showing[axis])
            start = int(rng.integers(first, last + 1))
            offset = int(rng.integers(crop[axis] - seen + 1))
            sources.append(slice(start, start + taken))
            targets.append(slice(offset, offset + seen))
        return cls(crop, (sources[0], sources[1]), (targets[0], targets[1]))

    @property
    def _shown(self) -> Size:
        rows, columns = self.target
        return rows.stop - rows.start, columns.stop - columns.start

    def image(self, source: np.ndarray, smooth: bool) -> np.ndarray:
        """Return the crop, from the image's `source` part."""
        return self._padded(resize_image(source, self._shown, smooth), 0)

    def mask(self, source: np.ndarray, padding: int) -> np.ndarray:
        return self._padded(resize_mask(source, self._shown), padding)

    def _padded(self, shown: np.ndarray, padding: int) -> np.ndarray:
        if self._shown == self.crop:
            return shown
        crop = np.full((*self.crop, *shown.shape[2:]), padding, shown.dtype)
        crop[self.target] = shown
        return crop
