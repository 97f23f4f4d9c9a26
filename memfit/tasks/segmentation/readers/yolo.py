"""Reads YOLO's labels: for each image a text file, with a class and a polygon a line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from memfit.data import limits
from memfit.data.cache import stamp_of
from memfit.data.decoding import read_raster
from memfit.data.images import files_under, is_image_file
from memfit.data.naming import folder_meaning
from memfit.data.outlines import require_drawable
from memfit.data.text import folded, read_text
from memfit.errors import UserError, malformed_refused
from memfit.tasks.segmentation.corpus import Corpus
from memfit.tasks.segmentation.masks import Mask, MaskFormat
from memfit.tasks.segmentation.readers.legends import read_legend
from memfit.tasks.segmentation.readers.shapes import Shape, legend_of, painted
from memfit.tasks.segmentation.readers.yolo_description import Description

_NAME_FILES = ("classes.txt", "obj.names", "labels.txt")
_ROUNDING = 0.01
"""A coordinate that was whole may come back this share of a pixel below that."""


@dataclass(frozen=True, slots=True)
class Labelled:
    image_name: str
    file: Path | None
    """An image without one shows only background."""

    @property
    def mask_name(self) -> str:
        return str(self.file or self.image_name)

    def stamp(self) -> str | None:
        return stamp_of(Path(self.image_name), Path(self.mask_name))

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        """Smaller outlines lie over larger ones, as in Ultralytics."""
        pairs = sorted(_shapes(self.file), key=lambda pair: -pair[1]) if self.file else []
        shapes = [shape for shape, _ in pairs]
        return painted(read_raster(Path(self.image_name)), shapes, masks, self.mask_name)


def read(root: Path) -> Corpus | None:
    folder = root.parent if root.suffix.lower() in (".yaml", ".yml") and root.is_file() else root
    if not folder.is_dir():
        return None
    description = Description.find(root, folder)
    folder = description.folder
    images, texts = [], {}
    for path in files_under(folder):
        if is_image_file(path):
            images.append(path)
        elif path.suffix.lower() == ".txt":
            texts[_key(path, folder)] = path
    files = {image: texts.get(_key(image, folder)) for image in images}
    if not any(files.values()):
        return None

    corpus = Corpus("yolo", folder)
    splits = description.splits(images, corpus)
    files = {image: file for image, file in files.items() if image in splits}
    seen: dict[Path, Path] = {}
    for image, file in _in_labelled_folders(files, corpus).items():
        if file and (twin := seen.setdefault(file, image)) != image:
            corpus.errors.append(f"{twin} and {image} have the same name. Remove or rename one.")
        corpus.splits[splits[image]].append(Labelled(str(image), file))
    places, keys = {file.parent for file in seen} - {folder}, {_key(i, folder) for i in images}
    corpus.warnings += [
        f"{file} has no image, and is left out."
        for file in texts.values()
        if file.parent in places
        and _key(file, folder) not in keys
        and folded(file.name) not in _NAME_FILES
    ]
    source, names = _names(description) or (folder, _numbered(list(seen)))
    corpus.legend = legend_of(source, names)
    return corpus


def _key(path: Path, root: Path) -> str:
    """Return a key that an image and its labels share, in one folder or in twin folders."""
    meanings = ((name, *folder_meaning(name)) for name in path.relative_to(root).parent.parts)
    places = [split or name for name, split, role in meanings if split or not role]
    return folded("/".join([*places, path.stem]))


def _in_labelled_folders(files: dict[Path, Path | None], corpus: Corpus) -> dict[Path, Path | None]:
    labelled = {image.parent for image, file in files.items() if file}
    kept = {image: file for image, file in files.items() if image.parent in labelled}
    for folder in sorted({image.parent for image in files} - labelled):
        corpus.warnings.append(f"No image in {folder} has labels, so they are left out.")
    if bare := [image for image, file in kept.items() if not file]:
        corpus.warnings.append(
            f"{len(bare)} images, such as {bare[0]}, have no label file. As in YOLO, they count "
            "as background."
        )
    return kept


def _names(description: Description) -> tuple[Path, list[str]] | None:
    file, folder, content = description.file, description.folder, description.content
    if "kpt_shape" in content:
        raise UserError(f"{file} describes YOLO keypoints, not outlines. Export polygons.")
    if names := content.get("names"):
        with malformed_refused(file, "YOLO"):
            pairs = enumerate(names) if isinstance(names, list) else names.items()
            table = {int(number): str(name).strip() for number, name in pairs}
        limits.require_few_classes(file, max(table) + 1)
        return file, [table.get(number, f"class {number}") for number in range(max(table) + 1)]
    for file in (place / name for place in (folder, folder / "labels") for name in _NAME_FILES):
        if file.is_file() and (names := read_legend(file).names):
            return file, names
    return None


def _numbered(files: list[Path]) -> list[str]:
    highest = 1
    for file in files:
        try:
            highest = max([highest, *(shape.label for shape, _ in _shapes(file))])
        except UserError:  # The check will report it, with every other fault.
            continue
    return [f"class {number}" for number in range(highest)]


def _shapes(file: Path) -> Iterator[tuple[Shape, float]]:
    """Yield each with its area."""
    for number, line in enumerate(read_text(file).split("\n"), 1):
        fields = re.findall(r"[^\s,;]+", line.partition("#")[0])
        if not fields:
            continue
        where = f"{file}, line {number}"
        try:
            label, *numbers = map(float, fields)
        except ValueError:
            raise UserError(
                f"{where} is not a class and a polygon in YOLO's format. Mend it."
            ) from None
        if len(numbers) in (4, 5):
            raise UserError(f"{where} is a YOLO box, not an outline. Export polygons.")
        if not (0 <= label < limits.CLASSES and label.is_integer()):
            raise UserError(f"{where} begins with {fields[0]}, which is not a class. Mend it.")
        points = np.array(numbers)
        if len(points) < 6 or len(points) % 2 or not (np.abs(points - 0.5) < 1.5).all():
            raise UserError(f"{where} needs three or more x and y, each from 0 to 1. Mend it.")
        shape = Shape(f"line {number}", int(label) + 1, partial(_region, points.reshape(-1, 2)))
        yield shape, cv2.contourArea(points.reshape(-1, 2).astype(np.float32))


def _region(points: np.ndarray, height: int, width: int) -> np.ndarray:
    """Draw it as Ultralytics does, with the pixels that the outline itself passes through."""
    require_drawable(points, height, width)
    corners = np.floor(points * (width, height) + _ROUNDING).astype(np.int32)
    return cv2.fillPoly(np.zeros((height, width), np.uint8), [corners], (1,)) > 0
