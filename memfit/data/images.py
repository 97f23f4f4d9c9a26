"""Finds and reads images."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from memfit.data.rasters import read_raster

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
)
CONTACT_SHEET = "contact_sheet.png"
"""Ours, and nobody's data, even where a run's folder lies inside a set."""


def is_image_file(path: Path) -> bool:
    """Hidden files are not, such as the `._name.png` that macOS leaves in archives."""
    is_litter = path.name.startswith(".") or path.name == CONTACT_SHEET
    return path.suffix.lower() in SUFFIXES and not is_litter


def images_under(root: Path) -> Iterator[Path]:
    """In a fixed order, through links to folders too."""
    for folder, children, names in os.walk(root, followlinks=True):
        here = Path(folder)
        loops = here.is_symlink() and here.resolve() in (p.resolve() for p in here.parents)
        if here != root and loops:
            children.clear()
            continue
        children[:] = sorted(c for c in children if not c.startswith((".", "__MACOSX", "@eaDir")))
        yield from filter(is_image_file, (here / name for name in sorted(names)))


def read_image(path: Path) -> np.ndarray:
    """Height, width and channels, without alpha."""
    raster = read_raster(path)
    if raster.palette is not None:
        colours: np.ndarray = raster.palette[raster.pixels[..., 0]]
        return colours
    return resizable(raster.pixels[..., :-1] if raster.has_alpha else raster.pixels)


def resizable(pixels: np.ndarray) -> np.ndarray:
    """In one of the types that OpenCV resizes."""
    if pixels.dtype in (np.uint8, np.uint16, np.float32):
        return pixels
    return pixels.astype(np.uint16 if pixels.dtype.str == ">u2" else np.float32)
