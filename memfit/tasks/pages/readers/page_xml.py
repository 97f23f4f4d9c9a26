"""Reads PAGE XML, of any year, as eScriptorium, Transkribus and Aletheia write it."""

import re
from pathlib import Path
from typing import Any

from memfit.tasks.pages.readers.documents import Document, local_name, named, only_page, size_of


def read(file: Path, root: Any) -> Document:
    page = only_page(file, root)
    size = size_of(page, "imageHeight", "imageWidth")
    document = Document(file, page.get("imageFilename", "").strip(), size)
    for element in page.iter():
        name, identifier = local_name(element), element.get("id")
        if name == "textline":
            document.add(
                "line", identifier, _structure(element) or "default", _points(element, "baseline")
            )
        elif name.endswith("region") and identifier != "eSc_dummyblock_":
            plain = name.removesuffix("region").replace("linedrawing", "line drawing")
            type_name = element.get("type") or _structure(element) or plain
            document.add("region", identifier, type_name, _points(element, "coords"))
    return document


def _structure(element: Any) -> str | None:
    match = re.search(r"structure\s*\{[^}]*?\btype\s*:([^;}]+)", element.get("custom") or "")
    return match and re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), match[1])


def _points(element: Any, name: str) -> str | None:
    """Before 2013 each point was an element."""
    for child in named(element, name, deep=False):
        listed = (f"{point.get('x')},{point.get('y')}" for point in named(child, "point"))
        return str(child.get("points") or " ".join(listed))
    return None
