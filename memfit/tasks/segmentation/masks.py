"""Reads the values that a mask stores."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from memfit.data.decoding import read_raster
from memfit.data.raster import Raster, Scaling
from memfit.errors import UserError

Colour = tuple[int, int, int]

COLOURED = 1 << 24
"""A colour is stored as this plus its three bytes. A grey is stored as its level."""
NO_DATA = 2**31 - 1
"""This stands where the image or the mask has no data. It is in no class."""


def packed(colour: Colour) -> int:
    red, green, blue = colour
    return COLOURED + (red << 16) + (green << 8) + blue


def unpacked(value: int) -> Colour:
    if value < COLOURED:
        return value, value, value
    return value >> 16 & 255, value >> 8 & 255, value & 255


class Mask(NamedTuple):
    values: np.ndarray
    """There is one integer for each pixel."""
    lossy: bool = False
    scaling: Scaling = [[0.0, 0.0]]  # noqa: RUF012
    """This is its image's."""

    def without(self, void: np.ndarray | None) -> "Mask":
        if void is None or void.shape != self.values.shape:
            return self
        return self._replace(values=np.where(void, np.int32(NO_DATA), self.values.astype(np.int32)))

    def under(self, image: Raster) -> tuple[np.ndarray, "Mask"]:
        """Return the image's shades, and the labels of those pixels that have data."""
        return image.shades(), self.without(image.void())._replace(scaling=image.scaling)


@dataclass(frozen=True)
class MaskFormat:
    colours: tuple[Colour, ...] = ()
    """A palette that holds only these is read by its colours. Any other is read by its indices."""
    threshold: int | None = None
    """Values from this up become 1, and the rest 0."""

    def read(self, path: Path) -> Mask:
        return self.decode(read_raster(path), path)

    def decode(self, raster: Raster, name: object) -> Mask:
        # GDAL's tools declare the background of burnt-in outlines, 0, as no-data.
        raster = replace(raster, masked=None) if raster.has_alpha else raster  # It is background.
        void = (replace(raster, no_data=None) if raster.no_data == 0 else raster).void()
        if void is not None:
            raster = replace(raster, pixels=np.where(void[..., None], 0, raster.pixels))
        return self._labels(raster, name).without(void)

    def _labels(self, raster: Raster, name: object) -> Mask:
        pixels = _without_alpha(raster)
        if pixels.shape[2] not in (1, 3):
            raise UserError(f"{name} has {pixels.shape[2]} planes. Save one class index a pixel.")
        if pixels.dtype.kind == "f" and are_nearly_whole(pixels):
            pixels = np.rint(pixels)
        if self.threshold is not None:
            return Mask((pixels.max(axis=2) >= self.threshold).astype(np.uint8))
        if raster.lossy:
            return Mask(_two_levels(pixels, name), lossy=True)
        if raster.palette is not None and pixels.dtype == np.uint8:
            return Mask(self._through(raster.palette, pixels[..., 0]))
        if pixels.dtype.kind not in "iu":
            if not np.isfinite(pixels).all() or (pixels != np.round(pixels)).any():
                raise UserError(f"{name} holds fractions. Export the masks as class indices.")
            pixels = pixels.astype(np.int32)
        if pixels.shape[2] == 1 or (pixels == pixels[..., :1]).all():
            return Mask(pixels[..., 0])
        if pixels.dtype == np.uint16:
            pixels = pixels >> 8
        red, green, blue = np.moveaxis(pixels, 2, 0).astype(np.int32)
        return Mask(COLOURED + (red << 16) + (green << 8) + blue)

    def _through(self, palette: np.ndarray, indices: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(cv2.calcHist([indices], [0], None, [256], [0, 256])).tolist()
        colours = {index: tuple(palette[index].tolist()) for index in used}
        if not all(colour in self.colours for index, colour in colours.items() if index != 255):
            return indices
        table = np.arange(256, dtype=np.int32)
        for index, colour in colours.items():
            table[index] = packed(colour) if colour in self.colours else index
        values: np.ndarray = table[indices]
        return values


def are_nearly_whole(labels: np.ndarray) -> bool:
    """A file's scale factor leaves whole numbers a little off."""
    return bool((np.abs(labels - np.rint(labels)) < 0.1).all())


def _without_alpha(raster: Raster) -> np.ndarray:
    """What is transparent is background. A shape drawn in alpha alone is foreground."""
    if not raster.has_alpha:
        return raster.pixels
    colour, visible = raster.pixels[..., :-1], raster.pixels[..., -1:] > 0
    if visible.all() or not visible.any():
        return colour
    shown: np.ndarray = colour * visible if colour.any() else raster.pixels[..., -1:]
    return shown


def _two_levels(pixels: np.ndarray, name: object) -> np.ndarray:
    """Compression blurs black and white only near their edges, and so they can be told apart."""
    brightest, darkest = pixels.max(axis=2), pixels.min(axis=2)
    between = ((brightest > 40) & (darkest < 200)).astype(np.uint8)
    faint = 0 < brightest.max() < 200
    if faint or cv2.erode(between, np.ones((5, 5), np.uint8)).any():
        raise UserError(
            f"{name} has lossy compression, as JPEG does, which mixes up any labels but black and "
            "white. Export the masks as PNG from their source."
        )
    levels: np.ndarray = (pixels.mean(axis=2) >= 128).astype(np.uint8) * np.uint8(255)
    return levels
