"""Decodes image files, upright and at their full depth."""

import io
import math
import struct
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageOps, UnidentifiedImageError

from memfit.errors import UserError

LARGEST_PIXELS = 2**29
_MOST_CHANNELS = 256

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below ordinary aerial scenes. Ours replaces it.

_PNG = b"\x89PNG\r\n\x1a\n"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 274


@dataclass(frozen=True)
class Raster:
    pixels: np.ndarray
    """Height, width, channels. With a palette, its indices."""
    palette: np.ndarray | None = None
    has_alpha: bool = False
    """Whether the last channel is opacity."""
    lossy: bool = False


def read_raster(path: Path) -> Raster:
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(_PNG):
            return _png(path)
        return (start.startswith(_TIFF) and _tiff(path)) or _with_pillow(path, path.read_bytes())
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The decoders raise almost any type on a damaged file.
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "it is not an image"
        raise UserError(f"{path} cannot be read ({cause}). Replace or remove the file.") from None


def require_size(name: object, height: int, width: int, channels: int = 1) -> None:
    if height * width * max(1, channels / 4) > LARGEST_PIXELS:
        raise UserError(
            f"{name} is {width}x{height}, past the limit of {LARGEST_PIXELS:,} pixels of up to "
            "four channels. Cut it into tiles."
        )


def _png(path: Path) -> Raster:
    data = path.read_bytes()
    width, height, depth, kind = struct.unpack(">IIBB", data[16:26])
    require_size(path, height, width)
    has_palette = kind == 3
    if has_palette or depth < 8 or (depth == 8 and b"eXIf" in data):
        return _with_pillow(path, data)
    pixels = np.atleast_3d(imagecodecs.png_decode(data))
    channels = {0: 1, 2: 3, 4: 2, 6: 4}[kind]  # The decoder adds one for a transparent colour.
    return Raster(pixels[..., :channels], has_alpha=channels in (2, 4))


def _with_pillow(path: Path, data: bytes) -> Raster:
    with Image.open(io.BytesIO(data)) as opened:
        require_size(path, opened.height, opened.width)
        lossy = opened.format in ("JPEG", "MPO") or (
            opened.format == "WEBP" and b"VP8L" not in data
        )
        ImageOps.exif_transpose(opened, in_place=True)
        image: Image.Image = opened
        if image.mode == "P":
            palette = np.zeros((256, 3), np.uint8)
            colours = np.reshape(image.getpalette() or [], (-1, 3))
            palette[: len(colours)] = colours
            return Raster(np.atleast_3d(np.asarray(image)), palette)
        if image.mode == "1":
            image = image.convert("L")
        elif image.mode not in ("L", "LA", "RGB", "RGBA", "F") and image.mode[0] != "I":
            image = image.convert("RGB")
        return Raster(np.atleast_3d(np.asarray(image)), None, image.mode[-1] == "A", lossy)


def _tiff(path: Path) -> Raster | None:
    """None for the kinds whose colours Pillow converts."""
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        page, shape, axes = series.keyframe, series.shape, series.axes
        channel_axis = _channel_axis(path, shape, axes)
        height, width = (side for axis, side in enumerate(shape) if axis != channel_axis)
        require_size(path, height, width, math.prod(shape) // max(1, height * width))
        plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if len(series.pages) == 1 and page.bitspersample <= 8 and not plain and page.dtype != bool:
            return None
        pixels = series.asarray()
        orientation = int(page.tags.valueof(_ORIENTATION_TAG, 1))
        lossy = page.compression == tifffile.COMPRESSION.JPEG
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    pixels = pixels[..., None] if channel_axis is None else np.moveaxis(pixels, channel_axis, -1)
    # Writers label a fourth band as alpha by default, infrared too. Only an opaque one is dropped.
    opaque = pixels.dtype.kind == "u" and pixels[..., -1].min() == np.iinfo(pixels.dtype).max
    has_alpha = bool(pixels.shape[2] in (2, 4) and opaque)
    return Raster(_upright(pixels, orientation), None, has_alpha, lossy)


def _channel_axis(path: Path, shape: tuple[int, ...], axes: str) -> int | None:
    if len(shape) == 2:
        return None
    if len(shape) == 3:
        axis = 2 if axes[2] == "S" or (axes[0] not in "SC" and shape[2] < shape[0]) else 0
        if shape[axis] <= _MOST_CHANNELS and axes[0] not in "ZT":
            return axis
    raise UserError(
        f"{path} is a stack of shape {shape} ({axes}), not one image of up to {_MOST_CHANNELS} "
        "channels. Save each plane as a file of its own."
    )


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    rows, columns = (
        -1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7))
    )
    return np.ascontiguousarray(pixels[::rows, ::columns])
