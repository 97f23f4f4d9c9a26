"""Finds every fault in a set of pages before training does."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from memfit.data import limits
from memfit.data.cache import stamp_of
from memfit.data.geometry import Size
from memfit.data.surveying import Found, Survey, pixel_digest
from memfit.errors import UserError
from memfit.files import Record
from memfit.tables import table
from memfit.task.checking import CheckedSet, Entry
from memfit.tasks.pages.layout import Layout, Shape
from memfit.tasks.pages.metadata import Metadata, read_page
from memfit.tasks.pages.readers import read_documents
from memfit.tasks.pages.readers.documents import Document
from memfit.tasks.pages.settings import PageDataSettings, PageSettings

_SURVEY = Survey("pages", version=2)
_LARGEST_STRETCH = 0.03


@dataclass(eq=False)
class Page(Entry):
    document: Document
    layout: Layout
    """It is in the image's pixels, and has only the chosen types, under their maps' names."""


class Checked(CheckedSet[Page, Metadata]):
    noun = "page"

    def __init__(self) -> None:
        super().__init__("PAGE or ALTO", [], [])
        self.documents: list[Document] = []
        self.map_names: list[str] = []
        """These are the labels' own maps, in the order in which they first appear."""

    def types(self, kind: str) -> Counter[str]:
        """Count all the lines or regions in the files, before any type is chosen or merged."""
        layouts = (document.layout for document in self.documents)
        return Counter(shape.type for layout in layouts for shape in getattr(layout, f"{kind}s"))

    def details(self) -> Record:
        lines, regions = self.types("line"), self.types("region")
        return {
            "samples": len(self.documents),
            "lines": lines.total(),
            "regions": regions.total(),
            "line_types": dict(lines),
            "region_types": dict(regions),
        }

    def overview(self) -> list[str]:
        rows = [
            (f"{count:,}", f"{kind}:{name}")
            for kind in ("line", "region")
            for name, count in self.types(kind).items()
        ]
        return [table(rows, "><")]


def read(data: PageDataSettings, settings: PageSettings) -> Checked:
    checked = Checked()
    checked.splits["train"] = _read(checked, "data.root", data.root, settings)
    if data.val_root:
        checked.splits["val"] = _read(checked, "data.val_root", data.val_root, settings)
    shapes = (s for page in checked.entries for s in (*page.layout.lines, *page.layout.regions))
    checked.map_names = list(dict.fromkeys(shape.type for shape in shapes))
    limits.require_few_classes(data.root, len(checked.map_names))
    _require_known_types(checked, settings)
    return checked


def _read(checked: Checked, key: str, root: str | None, settings: PageSettings) -> list[Page]:
    documents = read_documents(key, root, checked.errors, checked.warnings)
    checked.documents += documents
    documents = [document for document in documents if document.image]
    findings = _SURVEY.over(documents, lambda d: stamp_of(d.image or d.file), _inspect)
    pages = []
    for document, found in zip(documents, findings, strict=True):
        if error := found.get("error") or _misfit(document, found["size"]):
            checked.errors.append(error)
            continue
        identity = document.name, str(document.image), tuple(found["size"]), found["digest"]
        pages.append(Page(*identity, document, _layout(document, found["size"], settings)))
    return pages


def _inspect(document: Document) -> Found:
    assert document.image is not None
    try:
        image = read_page(document.image)
    except UserError as error:
        return {"error": str(error)}
    return {"size": image.shape[:2], "digest": pixel_digest(image)}


def _misfit(document: Document, size: Size) -> str | None:
    height, width = stated = document.size or size
    if abs(size[1] / size[0] * height / width - 1) > _LARGEST_STRETCH:
        return (
            f"{document.image} is {size[1]}x{size[0]}, which is not the shape of the {width:g}x"
            f"{height:g} page in {document.file}. Restore the image that was labelled."
        )
    for shape in (*document.layout.lines, *document.layout.regions):
        if np.abs(shape.points).max() > 3 * max(stated):
            return f"{document.file}: a {shape.type} has a point far outside the page. Mend it."
    return None


def _layout(document: Document, size: Size, settings: PageSettings) -> Layout:
    factors = np.divide(size, document.size or size)[::-1]
    lines, regions = (
        [
            Shape(name, (shape.points * factors).clip(0, np.array(size[::-1]) - 1))
            for shape in getattr(document.layout, f"{kind}s")
            if (name := settings.map_name(kind, shape.type))
        ]
        for kind in ("line", "region")
    )
    return Layout([line for line in lines if np.ptp(line.points, axis=0).any()], regions)


def _require_known_types(checked: Checked, settings: PageSettings) -> None:
    for kind in ("line", "region"):
        present = checked.types(kind)
        named = set(getattr(settings, f"{kind}_types") or ())
        merge = getattr(settings, f"merge_{kind}s") or {}
        if isinstance(merge, str):
            merged = {merge}
        else:
            merged = set(merge.values())
            named.update(merge)
        if unknown := sorted(map(str, named - merged - present.keys())):
            checked.warnings.append(
                f"No {kind} has the type {', '.join(unknown)}. The types are {', '.join(present)}."
            )
