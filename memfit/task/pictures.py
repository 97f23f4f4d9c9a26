"""Lays pictures out, gives them a legend, and writes them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from memfit.errors import UserError
from memfit.files import replacing

Legend = list[tuple[str, tuple[int, int, int]]]
"""Each name has its colour."""

_MOST_IN_A_LEGEND = 200
_LONGEST_NAME = 28
_LEGEND_COLUMN = 260


def sheet(pictures: list[np.ndarray], columns: int) -> np.ndarray:
    """Lay the pictures out on white, in cells as large as the largest."""
    height, width = (max(picture.shape[axis] for picture in pictures) + 8 for axis in (0, 1))
    canvas = np.full((height * len(pictures) // columns, width * columns, 3), 255, np.uint8)
    for number, picture in enumerate(pictures):
        top, left = height * (number // columns) + 4, width * (number % columns) + 4
        canvas[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return canvas


def label(name: str) -> str:
    """Return a name as a plot can show it."""
    shown = "".join(each if each.isprintable() else "?" for each in name)
    return shown if len(shown) <= _LONGEST_NAME else f"{shown[: _LONGEST_NAME - 1]}…"


@contextmanager
def figure(width: float, height: float) -> Iterator[Any]:
    """Its size is in hundreds of pixels. No text in it is read as a formula."""
    import matplotlib.style  # It is slow to load.
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "memfit"}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        yield Figure((width, height), dpi=100)


def with_legend(picture: np.ndarray, legend: Legend) -> np.ndarray:
    """Return the picture with the legend beneath it."""
    if not legend:
        return picture
    shown, width = legend[:_MOST_IN_A_LEGEND], picture.shape[1]
    columns = max(1, width // _LEGEND_COLUMN)
    height = 24 * -(-len(shown) // columns) + 8
    with figure(width / 100, height / 100) as canvas:
        for number, (name, colour) in enumerate(shown):
            left, up = 8 + number % columns * _LEGEND_COLUMN, height - 22 - number // columns * 24
            canvas.text(left / width, up / height, "■", color=np.divide(colour, 255), size=14)
            canvas.text((left + 24) / width, up / height, label(name))
        canvas.savefig(drawn := io.BytesIO(), format="png")
    strip = Image.open(drawn).convert("RGB").resize((width, height))
    return np.vstack([picture, np.asarray(strip)])


def overlay_path(source: Path, folder: Path, name: Path | str) -> Path:
    """Return where a picture of that input goes, if the results are in that folder."""
    path = folder / "overlays" / name
    if path.exists() and path.samefile(source):
        raise UserError(f"The overlay of {source} would replace it. Choose another output.")
    return path


def write_overlay(picture: np.ndarray, source: Path, folder: Path, stem: str) -> None:
    with replacing(overlay_path(source, folder, f"{stem}.jpg"), "output") as file:
        Image.fromarray(picture).save(file, "JPEG", quality=90)
