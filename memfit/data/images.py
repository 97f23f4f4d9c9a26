"""Finds and reads images."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from memfit.data.decoding import read_raster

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
