"""Finds the image that a PAGE or ALTO file labels."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path

from memfit.data.file_index import agreement, as_written
from memfit.data.images import is_image_file
from memfit.data.naming import IMAGE, folder_meaning
from memfit.data.text import folded
from memfit.errors import UserError, first_of
from memfit.tasks.pages.readers.documents import Document


class PageImages:
    """Each folder is listed once."""

    def __init__(self) -> None:
        self._by_stem, self._in_siblings = cache(_by_stem), cache(_in_siblings)

    def find(self, document: Document) -> Path | None:
        """Find the image by its stated name, or else by that name's stem or the XML file's."""
        own, stated = document.file.parent, as_written(document.image_name)
        for folder in (own, own.parent) if stated.name else ():
            if os.path.isfile(folder / stated):
                return Path(os.path.abspath(folder / stated))
        stems = [stated.stem, document.file.stem, document.file.name.split(".")[0]]
        for listing, folder in (
            (self._by_stem, own),
            (self._by_stem, own.parent),
            (self._in_siblings, own.parent),
        ):
            for stem in stems:
                if found := listing(folder).get(folded(stem)):
                    return _likeliest(document, found)
        return None


def _likeliest(document: Document, found: list[Path]) -> Path:
    def evidence(path: Path) -> tuple[int, bool]:
        return agreement(document.image_name, path), folder_meaning(path.parent.name)[1] == IMAGE

    best = max(found, key=evidence)
    rivals = [path for path in found if evidence(path) == evidence(best)]
    if len({path.parent for path in rivals}) > 1:
        raise UserError(
            f"{document.file}: its image may be any of {first_of(rivals)}. Put the right one "
            "beside it."
        )
    return best


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    images = defaultdict(list)
    for path in filter(is_image_file, sorted(folder.glob("*"))):
        images[folded(path.stem)].append(path)
    return images


def _in_siblings(parent: Path) -> dict[str, list[Path]]:
    """A sibling with XML files of its own is another book, which may use the same names."""
    images: dict[str, list[Path]] = defaultdict(list)
    for folder in sorted(parent.glob("*")):
        if os.path.isdir(folder) and not any(folder.glob("*.xml")):
            for stem, paths in _by_stem(folder).items():
                images[stem] += paths
    return images
