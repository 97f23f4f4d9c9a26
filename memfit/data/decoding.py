"""Decodes image files, upright and at their full depth."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from memfit.data.limits import require_size
from memfit.data.raster import Raster
from memfit.data.tiffs import read_tiff
from memfit.errors import UserError

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below ordinary aerial scenes. Ours replaces it.

_PNG = b"\x89PNG\r\n\x1a\n"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_raster(path: Path) -> Raster:
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(_PNG):
            return _png(path)
        raster = read_tiff(path) if start.startswith(_TIFF) else None
        return raster or with_pillow(path, path.read_bytes())
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The decoders raise almost any type on a damaged file.
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "it is not an image"
        raise UserError(f"{path} cannot be read ({cause}). Replace or remove the file.") from None


def _png(path: Path) -> Raster:
    data = path.read_bytes()
    width, height, depth, kind = struct.unpack(">IIBB", data[16:26])
    require_size(path, height, width)
    has_palette = kind == 3
    if has_palette or depth < 8 or (depth == 8 and b"eXIf" in data):
        return with_pillow(path, data)
    pixels = np.atleast_3d(imagecodecs.png_decode(data))
    channels = {0: 1, 2: 3, 4: 2, 6: 4}[kind]  # The decoder adds one for a transparent colour.
    return Raster(pixels[..., :channels], has_alpha=channels in (2, 4))


def with_pillow(path: Path, data: bytes) -> Raster:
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
