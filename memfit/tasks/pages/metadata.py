"""Holds what is learnt from the pages, and how one is brought to the network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from memfit.data import limits
from memfit.data.geometry import Size
from memfit.data.images import raster_of
from memfit.data.preprocessing import as_rgb
from memfit.errors import UserError
from memfit.task.base import BaseMetadata


@dataclass(frozen=True)
class Metadata(BaseMetadata):
    class_names: list[str]
    """These are the two separators, and then names such as `line:default` and `region:text`."""
    spec: str | None
    """Only a VGSL network has one."""
    channels: int
    height: int
    """This is the pages' height before `data.scale`."""
    padding: list[int]
    line_position: str
    aspect: float
    """This is the widest training page's width over its height."""


@dataclass(frozen=True)
class View:
    """Brings a page to the network's height, with white round it."""

    metadata: Metadata
    scale: float

    def size(self, original: Size, padded: bool = True) -> Size:
        height = max(16, round(self.metadata.height * self.scale))
        sideways, vertical = self.metadata.padding if padded else (0, 0)
        width = max(16, int(original[1] * height / original[0]))
        return height + 2 * vertical, width + 2 * sideways

    def pixels(self, image: np.ndarray) -> np.ndarray:
        page = as_picture(image).convert("RGB" if self.metadata.channels == 3 else "L")
        small = page.resize(
            self.size(image.shape[:2], padded=False)[::-1], Image.Resampling.LANCZOS
        )
        sideways, vertical = self.metadata.padding
        margins = (vertical, vertical), (sideways, sideways), (0, 0)
        return np.pad(np.atleast_3d(np.asarray(small)), margins, constant_values=255)

    def inward(self, points: np.ndarray, original: Size) -> np.ndarray:
        moved: np.ndarray = (points + 0.5) * self._factors(original) - 0.5 + self.metadata.padding
        return moved

    def outward(self, points: np.ndarray, original: Size) -> np.ndarray:
        moved: np.ndarray = (points - self.metadata.padding + 0.5) / self._factors(original) - 0.5
        return moved.clip(0, np.array(original[::-1]) - 1)

    def _factors(self, original: Size) -> np.ndarray:
        return np.divide(self.size(original, padded=False), original)[::-1]


def as_picture(image: np.ndarray) -> Image.Image:
    if image.dtype != np.uint8:
        image = np.nan_to_num(image / max(float(np.nanmax(image)), 1e-9)).clip(0, 1)
    return Image.fromarray(as_rgb(image))


def read_page(page: Any) -> np.ndarray:
    """Pages are scaled to one height, so a strip would become huge."""
    image, name = raster_of(page).shades(), page if isinstance(page, Path) else "The array"
    height, width, channels = image.shape
    if width > limits.PAGE_ASPECT * height:
        raise UserError(
            f"{name} is {width}x{height}, past the limit of {limits.PAGE_ASPECT} times as wide as "
            "high. Cut it into pages, or leave it out."
        )
    return image[..., :1] if channels == 2 else image  # The other is alpha.


def inverted(pixels: np.ndarray) -> Tensor:
    """Return the channels first, with the paper at 0."""
    planes = torch.tensor(pixels).permute(2, 0, 1).contiguous() / 255
    return planes.max() - planes
