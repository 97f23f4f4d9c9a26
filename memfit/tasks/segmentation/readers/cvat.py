"""Reads the XML that CVAT exports as "CVAT for images"."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageColor

from memfit.data import limits
from memfit.data.coco_files import stated_size
from memfit.data.file_index import as_written
from memfit.data.images import SUFFIXES
from memfit.data.named_images import NamedImages
from memfit.data.naming import folder_meaning, split_in
from memfit.data.outlines import Polygons, box, unpacked
from memfit.data.text import read_xml
from memfit.errors import UserError, malformed_refused
from memfit.tasks.segmentation.corpus import Corpus
from memfit.tasks.segmentation.masks import Colour
from memfit.tasks.segmentation.readers.shapes import (
    Annotated,
    Shape,
    class_name,
    is_background,
    legend_of,
)

_AREAS = ("polygon", "mask", "box", "ellipse")
_ELLIPSE_CORNERS = 180


@dataclass(frozen=True, eq=False)
class _Brushed:
    """Draws run lengths that go along the rows of a box."""

    runs: np.ndarray
    left: int
    top: int
    height: int
    width: int

    def __call__(self, height: int, width: int) -> np.ndarray:
        limits.require_size("its box", self.height, self.width)
        rows, columns = unpacked(self.runs, self.height, self.width).nonzero()
        rows, columns = rows + self.top, columns + self.left
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        region = np.zeros((height, width), bool)
        region[rows[inside], columns[inside]] = True
        return region


def read(root: Path) -> Corpus | None:
    folder = root if root.is_dir() else root.parent
    corpus, images = Corpus("cvat", folder), NamedImages(folder)
    colours: dict[str, Colour | None] = {}
    source = None
    for file in _candidates(root):
        tree = read_xml(file)
        if tree.tag != "annotations":
            continue
        source = file
        if tree.find("track") is not None:
            raise UserError(f'{file} is CVAT for video. Export it as "CVAT for images".')
        with malformed_refused(file, "CVAT"):
            _read_file(file, tree, colours, images, corpus)
    if source is None:
        return None
    shown = [colour for colour in colours.values() if colour]
    corpus.legend = legend_of(source, colours, [(0, 0, 0), *shown])
    return corpus


def _candidates(root: Path) -> list[Path]:
    if root.is_file():
        return [root] if root.suffix.lower() == ".xml" else []
    folders = [root, *(p for p in root.iterdir() if p.is_dir() and any(folder_meaning(p.name)))]
    files = (path for folder in folders for path in folder.glob("[!.]*"))
    return sorted(path for path in files if path.suffix.lower() == ".xml")


def _read_file(
    file: Path, tree: Any, colours: dict[str, Colour | None], images: NamedImages, corpus: Corpus
) -> None:
    """Add its classes to `colours`, in the order of its list of labels."""
    for label in tree.iterfind("meta//labels/label"):
        name, colour = class_name(label.findtext("name")), (label.findtext("color") or "").strip()
        has_area = (label.findtext("type") or "any").strip() in (*_AREAS, "any", "rectangle")
        if has_area and label.find("parent") is None and not is_background(name):
            colours.setdefault(name, ImageColor.getrgb(colour)[:3] if colour else None)
    used = (class_name(e.get("label")) for e in tree.iterfind("image/*") if e.tag in _AREAS)
    colours |= {name: None for name in used if name not in colours and not is_background(name)}
    limits.require_few_classes(file, len(colours) + 1)
    labels = {name: label for label, name in enumerate(colours, 1)}

    folder_split = file.parent != corpus.root and folder_meaning(file.parent.name)[0]
    skipped: Counter[str] = Counter()
    for image in tree.iterfind("image"):
        skipped.update(e.tag for e in image.iterfind("*") if e.tag not in (*_AREAS, "tag"))
        split = split_in(image.get("subset", "")) or split_in(file.stem) or folder_split or None
        name = image.attrib["name"]
        if as_written(name).suffix.lower() not in SUFFIXES:  # The frames of a video have none.
            name += ".png"
        if path := images.find(name, file, split, corpus.errors):
            own = _shapes(image, labels)
            sample = Annotated(str(path), file, name, stated_size(image.attrib), own)
            corpus.splits[split or "train"].append(sample)
    for kind, count in skipped.items():
        corpus.warnings.append(f"{file}: {count} of <{kind}> have no area, and are left out.")


def _shapes(image: Any, labels: dict[str, int]) -> list[Shape]:
    elements = [e for e in image if e.tag in _AREAS and e.get("outside") != "1"]
    elements.sort(key=lambda element: int(element.get("z_order", 0)))
    return [
        Shape(
            f"the {e.tag} on line {e.sourceline}",
            labels.get(class_name(e.get("label")), 0),
            _region(e),
        )
        for e in elements
    ]


def _region(element: Any) -> Polygons | _Brushed:
    def numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    if element.tag == "mask":
        runs = np.array(element.attrib["rle"].split(","), np.int64)
        return _Brushed(runs, *map(round, numbers("left", "top", "height", "width")))
    if element.tag == "polygon":
        points = np.array(re.findall(r"[^\s,;]+", element.attrib["points"]), float).reshape(-1, 2)
        if len(points) < 3:
            raise ValueError(f"the polygon on line {element.sourceline} has under three points")
        return Polygons([points.ravel()])
    if element.tag == "box":
        points = box(*numbers("xtl", "ytl", "xbr", "ybr"))
    else:
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        points = circle * numbers("rx", "ry") + numbers("cx", "cy")
    angle, middle = np.radians(float(element.get("rotation", 0))), points.mean(0)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return Polygons([((points - middle) @ turn + middle).ravel()])
