"""Holds what the two XML formats share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from memfit.data import limits
from memfit.errors import UserError, first_of
from memfit.tasks.pages.layout import Layout, Shape

_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)


@dataclass(eq=False)
class Document:
    file: Path
    image_name: str
    size: tuple[float, float] | None
    """These are the height and the width that it states, in the units of its coordinates."""
    layout: Layout = field(default_factory=Layout)
    name: str = ""
    format: str = ""
    image: Path | None = None
    skipped: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        if not self.skipped:
            return []
        count, shown = len(self.skipped), first_of(self.skipped, 5)
        return [f"{self.file}: {count} without a baseline or outline skipped: {shown}"]

    def add(self, kind: str, identifier: object, type_name: str, points: str | None) -> None:
        """`kind` is "line" or "region"."""
        numbers = np.array(_NUMBER.findall((points or "").replace("\u2212", "-")), float)
        most = limits.BASELINE_POINTS if kind == "line" else limits.OUTLINE_POINTS
        subject = f"{self.file}: {kind} {identifier}"
        limits.require_within(subject, len(numbers) // 2, most, "points", "Simplify it.")
        pairs = numbers[: len(numbers) // 2 * 2].reshape(-1, 2)
        pairs = pairs[np.concatenate([[True], np.diff(pairs, axis=0).any(axis=1)])[: len(pairs)]]
        usable = len(numbers) % 2 == 0 and np.isfinite(numbers).all()
        if usable and len(np.unique(pairs, axis=0)) >= (2 if kind == "line" else 3):
            getattr(self.layout, f"{kind}s").append(Shape(type_name.strip(), pairs))
        else:
            self.skipped.append(f"{kind} {identifier}")


def local_name(element: Any) -> str:
    """Return the tag in lower case, without its namespace."""
    return element.tag.rpartition("}")[2].lower() if isinstance(element.tag, str) else ""


def named(parent: Any, name: str, deep: bool = True) -> Iterator[Any]:
    return (child for child in (parent.iter() if deep else parent) if local_name(child) == name)


def only_page(file: Path, root: Any) -> Any:
    pages = list(named(root, "page"))
    if len(pages) != 1:
        raise UserError(f"{file} has {len(pages)} pages. Give each page a file of its own.")
    return pages[0]


def numbers_of(element: Any, *attributes: str) -> list[float] | None:
    try:
        numbers = [float(element.get(name, "").replace(",", ".")) for name in attributes]
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def size_of(page: Any, height: str, width: str) -> tuple[float, float] | None:
    numbers = numbers_of(page, height, width)
    return (numbers[0], numbers[1]) if numbers and min(numbers) > 0 else None
