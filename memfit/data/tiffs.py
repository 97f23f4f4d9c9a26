"""Decodes a TIFF, with every tag that changes what its values mean."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from lxml import etree
from tifffile import COMPRESSION, PHOTOMETRIC

from memfit.data import limits
from memfit.data.raster import Raster, Scaling
from memfit.errors import UserError

_ORIENTATION, _GDAL_METADATA, _GDAL_NO_DATA = 274, 42112, 42113
_READ_AS_STORED = (
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
)
_SHARP = 0.99
"""Of a true alpha band, at least this share is fully on or off. Resampling blurs its edge."""
_XML = etree.XMLParser(resolve_entities=False, recover=True)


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
        masked, says_alpha = _mask_band(path, file, (height, width)), any(page.extrasamples)
        orientation = int(page.tags.valueof(_ORIENTATION, 1))
    if pixels.dtype.kind == "c":
        raise UserError(f"{path} holds complex numbers. Save their magnitude, or each part.")
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255 if meaning.palette is None else 1)
    pixels = pixels[..., None] if channel_axis is None else np.moveaxis(pixels, channel_axis, -1)
    # Writers label a fourth band as alpha by default, infrared too. True alpha is on or off.
    has_alpha = pixels.shape[2] in (2, 4) and pixels.dtype.kind == "u"
    if has_alpha:
        opaque, clear = pixels[..., -1] == np.iinfo(pixels.dtype).max, pixels[..., -1] == 0
        has_alpha = bool(opaque.all() or (says_alpha and (opaque | clear).mean() > _SHARP))
        masked = (clear if masked is None else masked | clear) if has_alpha else masked
    masked = None if masked is None else _upright(masked, orientation)
    return replace(
        meaning, pixels=_upright(pixels, orientation), has_alpha=has_alpha, masked=masked
    )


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
        declared=_scaling(page.tags.valueof(_GDAL_METADATA, ""), page.samplesperpixel),
    )


def _palette(page: Any) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE:
        return None
    colours = page.colormap.T
    palette = np.zeros((max(256, len(colours)), 3), np.uint8)
    palette[: len(colours)] = colours >> 8 if colours.max() > 255 else colours
    return palette


def _scaling(metadata: str, bands: int) -> Scaling | None:
    pairs = [[1.0, 0.0] for _ in range(bands)]
    for item in etree.fromstring(metadata.encode(), _XML).iter("Item") if metadata else ():
        if item.get("role") in ("scale", "offset") and int(item.get("sample", 0)) < bands:
            pairs[int(item.get("sample", 0))][item.get("role") == "offset"] = float(item.text)
    return None if pairs == [[1, 0]] * bands else pairs[:1] if pairs == pairs[:1] * bands else pairs


def _mask_band(path: Path, file: Any, size: tuple[int, int]) -> np.ndarray | None:
    """Return the pixels that GDAL's mask leaves out. It is inside the file, or beside it."""
    masks = (page.asarray() for page in file.pages if page.is_mask and page.shape == size)
    beside = path.with_name(f"{path.name}.msk")
    mask = tifffile.imread(beside, key=0) if beside.is_file() else next(masks, None)
    return mask == 0 if mask is not None and mask.shape == size else None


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
