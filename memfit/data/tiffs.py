"""Decodes a TIFF, with every tag that changes what its values mean."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from memfit.data import limits
from memfit.data.raster import Raster
from memfit.errors import UserError

_ORIENTATION, _GDAL_METADATA, _GDAL_NO_DATA = 274, 42112, 42113
_READ_AS_STORED = (
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
)
_SCALING = re.compile(r'role="(scale|offset)"[^>]*>([^<]+)<')


def read_tiff(path: Path) -> Raster | None:
    """Return None for the colour spaces that Pillow converts."""
    with tifffile.TiffFile(path) as file:
        series = next((s for s in file.series if not s.keyframe.is_reduced), file.series[0])
        page, shape = series.keyframe, series.shape
        channel_axis = _channel_axis(path, shape, series.axes, series.dtype)
        height, width = (side for axis, side in enumerate(shape) if axis != channel_axis)
        limits.require_size(path, height, width, math.prod(shape) // max(1, height * width))
        lossy = page.compression == COMPRESSION.JPEG
        if page.photometric not in _READ_AS_STORED and not (lossy and len(series.pages) > 1):
            return None
        pixels, meaning = series.asarray(), meaning_of(page)
        orientation = int(page.tags.valueof(_ORIENTATION, 1))
    if pixels.dtype.kind == "c":
        raise UserError(f"{path} holds complex numbers. Save their magnitude, or each part.")
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255 if meaning.palette is None else 1)
    pixels = pixels[..., None] if channel_axis is None else np.moveaxis(pixels, channel_axis, -1)
    # Writers label a fourth band as alpha by default, infrared too. Only an opaque one is dropped.
    opaque = pixels.dtype.kind == "u" and pixels[..., -1].min() == np.iinfo(pixels.dtype).max
    has_alpha = bool(pixels.shape[2] in (2, 4) and opaque)
    return replace(meaning, pixels=_upright(pixels, orientation), has_alpha=has_alpha)


def meaning_of(page: Any) -> Raster:
    """Return what its tags say, without any pixels."""
    is_short = page.dtype.kind == "u" and page.bitspersample < 8 * page.dtype.itemsize
    no_data = page.tags.valueof(_GDAL_NO_DATA)
    return Raster(
        np.empty((0, 0, 0)),
        _palette(page),
        lossy=page.compression == COMPRESSION.JPEG,
        highest=2**page.bitspersample - 1 if is_short else None,
        negative=page.photometric == PHOTOMETRIC.MINISWHITE,
        no_data=float(no_data.replace(",", ".")) if no_data else None,
        units=_units(page.tags.valueof(_GDAL_METADATA, "")),
    )


def _palette(page: Any) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE:
        return None
    colours = page.colormap.T
    palette = np.zeros((max(256, len(colours)), 3), np.uint8)
    palette[: len(colours)] = colours >> 8 if colours.max() > 255 else colours
    return palette


def _units(metadata: str) -> str:
    items = ((role, float(text)) for role, text in _SCALING.findall(metadata))
    neutral = {"scale": 1, "offset": 0}
    return ", ".join(f"{role} {value:g}" for role, value in items if value != neutral[role])


def _channel_axis(path: Path, shape: tuple[int, ...], axes: str, dtype: Any) -> int | None:
    if len(shape) == 2:
        return None
    if len(shape) == 3 and dtype.kind != "b":  # Several bilevel planes are a scanned document.
        axis = 2 if axes[2] == "S" or (axes[0] not in "SC" and shape[2] < shape[0]) else 0
        if shape[axis] <= limits.CHANNELS and axes[0] not in "ZT":
            return axis
    raise UserError(
        f"{path} is a stack of shape {shape} ({axes}), not one image of up to {limits.CHANNELS} "
        "channels. Save each plane as a file of its own."
    )


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    rows, columns = (
        -1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7))
    )
    return np.ascontiguousarray(pixels[::rows, ::columns])
