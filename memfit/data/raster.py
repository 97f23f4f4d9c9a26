"""Holds what an image file stores, and what its tags say that the values mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Scaling = list[list[float]]
"""A measurement is a stored value times a scale, plus an offset. One pair may serve all bands."""


@dataclass(frozen=True)
class Raster:
    pixels: np.ndarray
    """These are the stored values, by height, width and channel. In a mask they are the labels."""
    palette: np.ndarray | None = None
    has_alpha: bool = False
    """This says whether the last channel is opacity."""
    lossy: bool = False
    highest: int | None = None
    """This is the highest value of whole numbers that have fewer bits than their type."""
    negative: bool = False
    """This says whether 0 is white."""
    no_data: float | None = None
    declared: Scaling | None = None
    """These are the scales and offsets that the file states."""
    masked: np.ndarray | None = None
    """A mask band, or a map's alpha, leaves these pixels out."""
    empty_bands: np.ndarray | None = None
    """If this is a part of a file, these bands have no data in all of it."""

    @property
    def scaling(self) -> Scaling:
        """Whole numbers that declare no scale may have any, which is marked by 0."""
        return self.declared or [[float(self.pixels.dtype.kind == "f"), 0.0]]

    def shades(self) -> np.ndarray:
        """Return the picture, without alpha. A missing floating-point value is NaN."""
        if self.palette is not None:
            colours: np.ndarray = self.palette[self.pixels[..., 0]]
            return colours
        stored = self._bands
        pixels = resizable(stored)
        if self.no_data is not None and pixels.dtype == np.float32:
            pixels = np.where(self._declared(stored), np.float32(np.nan), pixels)
        if self.negative:
            white = np.iinfo(stored.dtype).max if stored.dtype.kind in "iu" else 1
            pixels = pixels.dtype.type(self.highest or white) - pixels
        if self.highest and pixels.dtype == np.uint8:
            pixels = np.rint(pixels * np.float32(255 / self.highest)).astype(np.uint8)
        return pixels

    def void(self) -> np.ndarray | None:
        """Return the pixels without data, if there are any."""
        bands, void = self._bands, self.masked
        if self.no_data is not None or bands.dtype.kind == "f":
            missing = self.missing()
            if bands.dtype.kind == "u":  # One band at 0 or 255 is just a colour.
                own: Any = missing.all(axis=2)
            else:
                empty = missing.all(axis=(0, 1)) if self.empty_bands is None else self.empty_bands
                own = (missing & (empty.all() | ~empty)).any(axis=2)
            void = own if void is None else void | own
        return np.asarray(void) if void is not None and void.any() else None

    def missing(self) -> np.ndarray:
        """Return the values that stand for no data, by pixel and band."""
        return np.asarray(self._declared(self._bands) | np.isnan(self._bands))

    @property
    def _bands(self) -> np.ndarray:
        return self.pixels[..., :-1] if self.has_alpha else self.pixels

    def _declared(self, bands: np.ndarray) -> np.ndarray:
        if self.no_data is None:
            return np.zeros(bands.shape, bool)
        with np.errstate(over="ignore", invalid="ignore"):
            equal = bands == self.no_data
            # The tag is decimal text, which for the lowest float32 is often cut short.
            if bands.dtype.kind == "f" and abs(self.no_data) > 1e30:
                equal |= np.isclose(bands, self.no_data, 1e-5, 0)
            return np.asarray(equal)


def resizable(pixels: np.ndarray) -> np.ndarray:
    """Return the pixels in one of the types that OpenCV resizes."""
    if pixels.dtype in (np.uint8, np.uint16, np.float32):
        return pixels
    return pixels.astype(np.uint16 if pixels.dtype.str == ">u2" else np.float32)


def described(scaling: Scaling) -> str:
    pairs = (f"scale {s:g}, offset {o:g}" for s, o in scaling if s not in (0, 1) or o)
    return "; ".join(dict.fromkeys(pairs)) or "none"


def converted(image: np.ndarray, own: Scaling, wanted: Scaling | None) -> np.ndarray:
    """Return the values that the same measurements would have in a file of the wanted scaling."""
    if wanted is None or own == wanted or {len(own), len(wanted)} - {1, image.shape[2]}:
        return image
    (scale, offset), (new_scale, new_offset) = np.transpose(own), np.transpose(wanted)
    scale = np.where(scale, scale, new_scale)
    new_scale = np.where(new_scale, new_scale, scale)
    if not new_scale.all() or (np.all(scale == new_scale) and np.all(offset == new_offset)):
        return image
    factor, shift = np.float32(scale / new_scale), np.float32((offset - new_offset) / new_scale)
    values: np.ndarray = image * factor + shift
    return np.rint(values).clip(0, 255).astype(np.uint8) if image.dtype == np.uint8 else values
