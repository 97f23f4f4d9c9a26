"""Finds every fault in a set of pages before training does."""

import hashlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from memfit.data.cache import stamp_of
from memfit.data.geometry import Size
from memfit.data.images import read_image
from memfit.data.splitting import digest_of_names, held_out
from memfit.data.surveying import Found, Survey
from memfit.errors import UserError
from memfit.pages.facts import Facts
from memfit.pages.layout import Layout, Shape
from memfit.pages.readers import read_documents
from memfit.pages.readers.documents import Document
from memfit.pages.settings import PageDataSettings, PageSettings

_SURVEY = Survey("pages", version=1)
_LARGEST_STRETCH = 0.03


@dataclass(eq=False)
class Page:
    document: Document
    size: Size
    digest: str
    layout: Layout
    """In the image's pixels, with the maps' names as types, and without the types not chosen."""
    split: str


@dataclass
class Checked:
    documents: list[Document] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    held_out: list[str] | None = None
    facts: Facts = field(init=False)

    def split(self, name: str) -> list[Page]:
        """A set too small to part is validated on its training pages."""
        own = [page for page in self.pages if page.split == name]
        return own or (self.split("train") if name == "val" else [])

    def count(self, split: str) -> int:
        return len(self.split(split))

    def map_names(self) -> list[str]:
        """Those that the labels have, in the order in which they first appear."""
        shapes = (s for page in self.pages for s in (*page.layout.lines, *page.layout.regions))
        return list(dict.fromkeys(shape.type for shape in shapes))

    def record(self) -> dict[str, Any]:
        digest = digest_of_names(page.document.name for page in self.split("train"))
        return asdict(self.facts) | {"training_digest": digest}

    def report(self) -> dict[str, Any]:
        """The counts are of all that the files hold, before any type is chosen or merged."""
        lines, regions = (
            Counter(shape.type for each in self.documents for shape in getattr(each.layout, kind))
            for kind in ("lines", "regions")
        )
        sizes = Counter(page.size for page in self.pages)
        return {
            "layout": "PAGE or ALTO",
            "samples": len(self.documents),
            "lines": lines.total(),
            "regions": regions.total(),
            "line_types": dict(lines),
            "region_types": dict(regions),
            "splits": {s: {"samples": n} for s, n in Counter(p.split for p in self.pages).items()},
            "sizes": {f"{width}x{height}": n for (height, width), n in sizes.most_common()},
            "held_out": self.held_out,
        }

    def overview(self) -> list[str]:
        types = {kind: self.report()[f"{kind}_types"] for kind in ("line", "region")}
        return [
            f"  {count:>7,}  {kind}:{name}" for kind in types for name, count in types[kind].items()
        ]


def check(
    data: PageDataSettings, settings: PageSettings, known: Facts | None, foreign: bool
) -> Checked:
    """All but the facts."""
    checked = Checked()
    for split, key in (("train", "root"), ("val", "val_root"))[: 1 + bool(data.val_root)]:
        documents = read_documents(
            f"data.{key}", getattr(data, key), checked.errors, checked.warnings
        )
        checked.documents += documents
        documents = [document for document in documents if document.image]
        findings = _SURVEY.over(documents, lambda d: stamp_of(d.image or d.file), _inspect)
        for document, found in zip(documents, findings, strict=True):
            if error := found.get("error") or _misfit(document, found["size"]):
                checked.errors.append(error)
            else:
                layout = _layout(document, found["size"], settings)
                checked.pages.append(
                    Page(document, tuple(found["size"]), found["digest"], layout, split)
                )
    _require_known_types(checked, settings)
    if not data.val_root:
        _part(checked, data, known, foreign)
    first: dict[str, Page] = {}
    for page in checked.pages:
        if (twin := first.setdefault(page.digest, page)) is not page:
            checked.warnings.append(
                f"{page.document.image} is a duplicate of {twin.document.image}."
            )
    return checked


def _inspect(document: Document) -> Found:
    assert document.image is not None
    try:
        image = read_image(document.image)
    except UserError as error:
        return {"error": str(error)}
    digest = hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:16]
    return {"size": image.shape[:2], "digest": digest}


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
        present, merge = (
            checked.report()[f"{kind}_types"],
            getattr(settings, f"merge_{kind}s") or {},
        )
        merged = {merge} if isinstance(merge, str) else set(merge.values())
        named = {
            *(getattr(settings, f"{kind}_types") or ()),
            *([] if isinstance(merge, str) else merge),
        }
        if unknown := sorted(map(str, named - merged - present.keys())):
            checked.warnings.append(
                f"No {kind} has the type {', '.join(unknown)}. The types are {', '.join(present)}."
            )


def _part(checked: Checked, data: PageDataSettings, known: Facts | None, foreign: bool) -> None:
    names = [page.document.name for page in checked.pages]
    if known:
        chosen = set(names if foreign else known.held_out or ())
    else:
        digests = [page.digest for page in checked.pages]
        chosen = held_out(names, names, digests, data.val_share, data.split_seed)
    for page in checked.pages:
        page.split = "val" if page.document.name in chosen else "train"
    checked.held_out = sorted(chosen)
    if names and not chosen:
        checked.warnings.append("No page can be set aside, so validation uses the training pages.")
