"""Reads LabelMe's JSON files, one to an image, drawn as LabelMe's own converters draw them."""

import base64
import math
import os
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from memfit.data.cache import stamp_of
from memfit.data.decoding import read_raster, with_pillow
from memfit.data.file_index import as_written
from memfit.data.images import files_under, is_image_file
from memfit.data.named_images import NamedImages
from memfit.data.naming import split_of_folders
from memfit.data.outlines import require_drawable
from memfit.data.raster import Raster
from memfit.data.text import folded, read_json
from memfit.errors import UserError, malformed_refused
from memfit.tasks.segmentation.corpus import Corpus
from memfit.tasks.segmentation.masks import NO_DATA, Mask, MaskFormat
from memfit.tasks.segmentation.readers import shapes
from memfit.tasks.segmentation.readers.legends import find_legend

_IGNORED = "__ignore__"
_LINE_WIDTH, _POINT_RADIUS = 10, 5


@dataclass(frozen=True, slots=True)
class Labelled:
    """Its shapes are read again for each use, so that a set of any size takes no memory."""

    image_name: str
    """This is the JSON file's own name, if the image is only inside it."""
    mask_name: str
    labels: dict[str, int]

    def stamp(self) -> str | None:
        stamp = stamp_of(Path(self.image_name), Path(self.mask_name))
        return stamp and f"{stamp} {zlib.crc32(ascii(self.labels).encode())}"

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        file = Path(self.mask_name)
        document = read_json(file)
        with malformed_refused(file, "LabelMe"):
            image = self._image(document)
            stated = document.get("imageHeight"), document.get("imageWidth")
            size = (int(stated[0]), int(stated[1])) if all(stated) else None
            shapes.require_stated_size(image, size, self.image_name, self.mask_name)
            own = [
                shapes.Shape(f"shape {number}", self.labels[_name(shape)], partial(_region, shape))
                for number, shape in enumerate(document["shapes"], 1)
            ]
        return shapes.painted(image, own, masks, self.mask_name)

    def _image(self, document: dict[str, Any]) -> Raster:
        if self.image_name != self.mask_name:
            return read_raster(Path(self.image_name))
        try:
            return with_pillow(Path(self.mask_name), base64.b64decode(document["imageData"]))
        except OSError:
            raise ValueError("its imageData is not an image") from None


def read(root: Path) -> Corpus | None:
    if not root.is_dir():
        return None
    corpus, images = Corpus("labelme", root), NamedImages(root)
    labels: dict[str, int] = {}
    recognised, owners = False, dict[Path, Path]()
    for file in (path for path in files_under(root) if path.suffix.lower() == ".json"):
        try:
            document = read_json(file)
            if not (isinstance(document, dict) and "shapes" in document):
                continue
            recognised = True
            split = split_of_folders(file, root)
            with malformed_refused(file, "LabelMe"):
                labels |= dict.fromkeys(map(_name, document["shapes"]), 0)
                image = _image_of(file, document, split, images, corpus)
        except UserError as error:
            corpus.errors.append(str(error))
            continue
        if image and (owner := owners.setdefault(image, file)) != file:
            corpus.errors.append(f"{owner} and {file} both label {image}. Remove one.")
        elif image:
            corpus.splits[split or "train"].append(Labelled(str(image), str(file), labels))
    if not recognised:
        return None
    _number_classes(labels, root, corpus)
    folders_in_use = {image.parent for image in owners}
    spare = [
        path
        for path in files_under(root)
        if is_image_file(path) and path.parent in folders_in_use and path not in owners
    ]
    if spare:
        corpus.warnings.append(
            f"{len(spare)} images, such as {spare[0]}, have no JSON file, and are left out."
        )
    return corpus


def _name(shape: dict[str, Any]) -> str:
    return shapes.class_name(shape["label"])


def _image_of(
    file: Path, document: dict[str, Any], split: str | None, images: NamedImages, corpus: Corpus
) -> Path | None:
    """A pair that was renamed together still holds the old name, which may now be another's."""
    name = document.get("imagePath") or ""
    twin = file.with_suffix(as_written(name).suffix)
    if is_image_file(twin) and os.path.isfile(twin):
        return twin
    is_own_name = folded(as_written(name).stem) == folded(file.stem)
    if not document.get("imageData"):
        return images.find(name, file, split, corpus.errors)
    return (images.find(name, file, split, []) if is_own_name else None) or file


def _number_classes(labels: dict[str, int], root: Path, corpus: Corpus) -> None:
    """Number the classes in the order of the set's list of labels, and the rest by name."""
    listed = map(shapes.class_name, find_legend(root, corpus).names or ())
    names = [
        name
        for name in dict.fromkeys([*listed, *sorted(labels)])
        if name != _IGNORED and not shapes.is_background(name)
    ]
    corpus.legend = shapes.legend_of(root, names)
    labels |= {name: label for label, name in enumerate(names, 1)} | {_IGNORED: NO_DATA}


def _region(shape: dict[str, Any], height: int, width: int) -> np.ndarray:
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    require_drawable(points, height, width)
    places = [(x, y) for x, y in points.tolist()]
    canvas = Image.new("L", (width, height))
    draw = ImageDraw.Draw(canvas)
    if kind in ("polygon", "oriented_rectangle", "rotation"):
        draw.polygon(places, fill=1, outline=1)
    elif kind == "rectangle":
        draw.rectangle([*points.min(0).tolist(), *points.max(0).tolist()], fill=1, outline=1)
    elif kind in ("circle", "point"):
        x, y = places[0]
        radius = math.dist(places[0], places[1]) if kind == "circle" else _POINT_RADIUS
        draw.ellipse([x - radius, y - radius, x + radius, y + radius], fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        draw.line(places, fill=1, width=_LINE_WIDTH, joint="curve")
    elif kind == "mask":
        inside = with_pillow(Path("its mask"), base64.b64decode(shape["mask"])).pixels[..., 0] > 0
        canvas.paste(Image.fromarray(inside), (round(places[0][0]), round(places[0][1])))
    else:
        raise ValueError(f"memfit knows no shape_type {kind}")
    return np.asarray(canvas) > 0
