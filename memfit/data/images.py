"""Finds and reads images."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from memfit.data.decoding import read_raster
from memfit.data.raster import Raster
from memfit.errors import UserError

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
)
CONTACT_SHEET = "contact_sheet.png"
"""This file is ours, and is not read as data even where a run's folder lies inside a set."""


def is_image_file(path: Path) -> bool:
    """Hidden files do not count, such as the `._name.png` that macOS leaves in archives."""
    is_litter = path.name.startswith(".") or path.name == CONTACT_SHEET
    return path.suffix.lower() in SUFFIXES and not is_litter


def images_under(root: Path) -> Iterator[Path]:
    return filter(is_image_file, files_under(root))


def files_under(root: Path) -> Iterator[Path]:
    """Yield the files that are not hidden, in a fixed order, and through links to folders too."""
    for folder, children, names in os.walk(root, followlinks=True):
        here = Path(folder)
        loops = here.is_symlink() and here.resolve() in (p.resolve() for p in here.parents)
        if here != root and loops:
            children.clear()
            continue
        children[:] = sorted(c for c in children if not c.startswith((".", "__MACOSX", "@eaDir")))
        yield from (here / name for name in sorted(names) if not name.startswith("."))


def read_image(path: Path) -> np.ndarray:
    """Return an array of height, width and channels, without alpha."""
    return read_raster(path).shades()


def raster_of(image: Any) -> Raster:
    """Read a file, or take an array of height, width and any channels as such a file's pixels."""
    if isinstance(image, Path):
        return read_raster(image)
    pixels = np.asarray(image.convert("RGB") if getattr(image, "mode", "") == "P" else image)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "uif" or not pixels.size:
        raise UserError(
            f"The input is {pixels.dtype} of shape {pixels.shape}. Give a path, or one image as an "
            "array of height, width and any channels."
        )
    return Raster(np.atleast_3d(pixels))
