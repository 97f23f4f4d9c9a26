"""Draws masks from the shapes that a labelling tool has saved."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memfit.data import limits
from memfit.data.cache import stamp_of
from memfit.data.decoding import read_raster
from memfit.data.geometry import Size
from memfit.data.raster import Raster
from memfit.errors import UserError
from memfit.tasks.segmentation.corpus import Legend
from memfit.tasks.segmentation.masks import NO_DATA, Colour, Mask, MaskFormat


@dataclass(frozen=True, slots=True)
class Shape:
    name: str
    """Messages name the shape by this."""
    label: int
    region: Callable[[int, int], np.ndarray]
    """It gives the pixels that the shape covers in an image of that height and width."""


@dataclass(frozen=True)
class Annotated:
    image_name: str
    file: Path
    image_id: object
    stated_size: Size | None
    shapes: list[Shape]

    @property
    def mask_name(self) -> str:
        return f"{self.file} (image {self.image_id})"

    def stamp(self) -> str | None:
        stamp = stamp_of(Path(self.image_name), self.file)
        return stamp and f"{stamp} {self.image_id} {[shape.label for shape in self.shapes]}"

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        image = read_raster(Path(self.image_name))
        require_stated_size(image, self.stated_size, self.image_name, self.mask_name)
        return painted(image, self.shapes, masks, self.mask_name)


def require_stated_size(image: Raster, stated: Size | None, name: str, where: str) -> None:
    height, width = image.pixels.shape[:2]
    if stated and stated != (height, width):
        raise UserError(
            f"{name} is {width}x{height}, but {where} says {stated[1]}x{stated[0]}. Restore the "
            "image that was labelled."
        )


def painted(
    image: Raster, shapes: Sequence[Shape], masks: MaskFormat, where: str
) -> tuple[np.ndarray, Mask]:
    """Later shapes are drawn over earlier ones, on a background of 0."""
    height, width = image.pixels.shape[:2]
    wide = any(shape.label == NO_DATA for shape in shapes)
    values = np.zeros((height, width), np.int32 if wide else np.uint16)
    for shape in shapes:
        is_foreground = masks.threshold and shape.label not in (0, NO_DATA)
        try:
            values[shape.region(height, width)] = 1 if is_foreground else shape.label
        except (ValueError, TypeError, LookupError, OverflowError, OSError) as error:
            raise UserError(
                f"{where}: {shape.name} cannot be drawn ({error}). Mend or remove it."
            ) from None
    return Mask(values).under(image)


def legend_of(source: Path, names: Iterable[str], colours: list[Colour] | None = None) -> Legend:
    """The background comes first, and the named classes count from 1."""
    given = ["background", *names]
    limits.require_few_classes(source, len(given))
    unique = [name if name not in given[:i] else f"{name} {i}" for i, name in enumerate(given)]
    return Legend(str(source), unique, colours, {label: label for label in range(len(unique))})


def class_name(label: object) -> str:
    """Return a name that is the same however its accents were typed."""
    if label is None or not str(label).strip():
        raise ValueError("a shape has no label")
    return unicodedata.normalize("NFC", str(label).strip())


def is_background(name: str) -> bool:
    return name.strip("_").lower() == "background"
