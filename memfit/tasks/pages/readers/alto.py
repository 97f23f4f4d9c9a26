"""Reads ALTO, of any version."""

from pathlib import Path
from typing import Any

from memfit.errors import UserError
from memfit.tasks.pages.readers.documents import (
    Document,
    local_name,
    named,
    numbers_of,
    only_page,
    size_of,
)

_REGIONS = {
    "textblock": "text",
    "illustration": "illustration",
    "graphicalelement": "graphic",
    "composedblock": "composed",
}
_TAGS = ("othertag", "structuretag", "layouttag")


def read(file: Path, root: Any) -> Document:
    def text(name: str) -> str:
        return next(((element.text or "").strip() for element in named(root, name)), "")

    page = only_page(file, root)
    document = Document(file, text("filename"), size_of(page, "HEIGHT", "WIDTH"))
    if document.size is None and text("measurementunit").lower() not in ("", "pixel"):
        raise UserError(
            f"{file} measures in {text('measurementunit')}, but gives no page size. Add it."
        )
    labels = {
        tag.get("ID"): tag.get("LABEL")
        for tag in root.iter()
        if local_name(tag) in _TAGS
        and tag.get("TYPE", "type").lower() in ("type", "line", "region")
    }
    for element in page.iter():
        name, identifier = local_name(element), element.get("ID")
        tagged = next(filter(None, map(labels.get, (element.get("TAGREFS") or "").split())), None)
        if name == "textline":
            document.add("line", identifier, tagged or "default", element.get("BASELINE"))
        elif name in _REGIONS and identifier != "eSc_dummyblock_":
            document.add(
                "region",
                identifier,
                element.get("TYPE") or tagged or _REGIONS[name],
                _outline(element),
            )
    return document


def _outline(element: Any) -> str | None:
    for shape in named(element, "shape", deep=False):
        for polygon in named(shape, "polygon"):
            return str(polygon.get("POINTS", ""))
    if box := numbers_of(element, "HPOS", "VPOS", "WIDTH", "HEIGHT"):
        x, y, width, height = box
        return f"{x} {y} {x + width} {y} {x + width} {y + height} {x} {y + height}"
    return None
