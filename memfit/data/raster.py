"""Holds what an image file stores, and what its tags say that the values mean."""

from dataclasses import dataclass

import numpy as np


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
    units: str = ""
    """These are any declared scales and offsets, which turn the values into measurements."""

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
        bands = self._bands
        if self.no_data is None and bands.dtype.kind != "f":
            return None
        missing = self._declared(bands)
        if bands.dtype.kind == "u":  # One band at 0 or 255 is just a colour.
            void = missing.all(axis=2)
        else:
            missing |= np.isnan(bands)
            empty_bands = missing.all(axis=(0, 1))
            void = (missing & (empty_bands.all() | ~empty_bands)).any(axis=2)
        return np.asarray(void) if void.any() else None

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
