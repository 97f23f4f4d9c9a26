"""COCO's instance annotations, as polygons and run lengths."""

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from memfit.data.cache import stamp_of
from memfit.data.coco_files import CocoFiles, malformed_refused, split_of, stated_size
from memfit.data.images import read_image
from memfit.errors import UserError
from memfit.segmentation.corpus import Corpus, Legend
from memfit.segmentation.masks import Mask, MaskFormat


@dataclass(frozen=True)
class _Shape:
    number: object
    label: int
    polygons: list[np.ndarray]
    runs: Any = None


@dataclass(frozen=True)
class Annotated:
    """Later shapes are drawn over earlier ones. A crowd is drawn as its category."""

    image_name: str
    file: Path
    image_id: object
    stated_size: tuple[int, int] | None
    shapes: list[_Shape]

    @property
    def mask_name(self) -> str:
        return f"{self.file} (image {self.image_id})"

    def stamp(self) -> str | None:
        stamp = stamp_of(Path(self.image_name), self.file)
        return stamp and f"{stamp} {self.image_id} {[shape.label for shape in self.shapes]}"

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        image = read_image(Path(self.image_name))
        height, width = image.shape[:2]
        if self.stated_size and self.stated_size != (height, width):
            raise UserError(
                f"{self.image_name} is {width}x{height}, but {self.mask_name} says "
                f"{self.stated_size[1]}x{self.stated_size[0]}. Restore the image that was labelled."
            )
        values = np.zeros((height, width), np.uint16, order="F")
        for shape in self.shapes:
            try:
                values[_drawn(shape, height, width)] = 1 if masks.threshold else shape.label
            except (ValueError, TypeError, KeyError, IndexError) as error:
                raise UserError(
                    f"{self.mask_name}: annotation {shape.number} cannot be drawn ({error}). "
                    "Mend or remove it."
                ) from None
        return image, Mask(np.ascontiguousarray(values))


def _drawn(shape: _Shape, height: int, width: int) -> np.ndarray:
    if shape.runs is not None:
        counts = shape.runs["counts"]
        lengths = np.array(_run_lengths(counts) if isinstance(counts, str) else counts, np.int64)
        if lengths.sum() != height * width or list(shape.runs["size"]) != [height, width]:
            raise ValueError("its run lengths are for an image of another size")
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T
    if not all((np.abs(points) < 10 * max(height, width)).all() for points in shape.polygons):
        raise ValueError("a point lies far outside the image")
    parts = coco_mask.frPyObjects([points.tolist() for points in shape.polygons], height, width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        drawn: np.ndarray = coco_mask.decode(coco_mask.merge(parts)) > 0
    return drawn


def _run_lengths(text: str) -> list[int]:
    """Five bits a character. From the fourth on, a length is stored less that of two before."""
    lengths: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return lengths


def read(root: Path) -> Corpus | None:
    files = CocoFiles(root, preferred="instances")
    if not files.documents:
        return None
    corpus = Corpus("coco", files.folder)
    categories: dict[int, str] = {}
    for file, document in files.documents.items():
        with malformed_refused(file):
            for category in document["categories"]:
                name = str(category.get("name", category["id"])).strip()
                if categories.setdefault(int(category["id"]), name) != name:
                    corpus.errors.append(
                        f"{file} calls category {category['id']} {name}, and another file "
                        f"{categories[int(category['id'])]}. Export all splits together."
                    )
    labels = {number: label for label, number in enumerate(sorted(categories), 1)}
    for file, document in files.documents.items():
        with malformed_refused(file):
            _read_document(file, document, labels, files, corpus)
    names = ["background", *(categories[number] for number in sorted(categories))]
    names = [name if name not in names[:i] else f"{name} {i}" for i, name in enumerate(names)]
    corpus.legend = Legend(str(file), names, None, {label: label for label in range(len(names))})
    return corpus


def _read_document(
    file: Path, document: dict[str, Any], labels: dict[int, int], files: CocoFiles, corpus: Corpus
) -> None:
    shapes, undrawable = defaultdict(list), 0
    for annotation in document["annotations"]:
        number, category = annotation.get("id"), int(annotation["category_id"])
        if category not in labels:
            corpus.errors.append(f"{file}: annotation {number} has no category {category}. Add it.")
        elif shape := _shape(number, labels[category], annotation.get("segmentation")):
            shapes[str(annotation["image_id"])].append(shape)
        else:
            undrawable += 1
    if undrawable:
        (corpus.warnings if shapes else corpus.errors).append(
            f"{file}: {undrawable} annotations have no polygon or run lengths, and are left out. "
            "Export the set with its segmentations."
        )
    for entry in document["images"]:
        own = shapes.pop(str(entry["id"]), [])
        if path := files.image(entry["file_name"], file, corpus.errors):
            sample = Annotated(str(path), file, entry["id"], stated_size(entry), own)
            corpus.splits[split_of(file)].append(sample)
    if shapes:
        corpus.warnings.append(f"{file} annotates {len(shapes)} images that it does not list.")


def _shape(number: object, label: int, segmentation: Any) -> _Shape | None:
    if isinstance(segmentation, dict):
        return _Shape(number, label, [], segmentation)
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [np.array(points, float).ravel() for points in segmentation or ()]
    polygons = [p[: 2 * math.floor(len(p) / 2)] for p in polygons if len(p) >= 6]
    return _Shape(number, label, polygons) if polygons else None
