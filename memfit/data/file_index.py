"""Finds the files that a list names, though it was written on another machine."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from memfit.data.images import images_under
from memfit.data.text import folded


class FileIndex:
    """A name may have either slash, any letter case, and another machine's folders in front."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, name: str) -> Path | None:
        written = PurePosixPath(name.replace("\\", "/"))
        if os.path.isfile(self.root / written):
            return Path(os.path.abspath(self.root / written))
        suffix = written.suffix.lower()
        found = next((path for path in self._alike(written) if path.suffix.lower() == suffix), None)
        above = self.root.parent / written  # Lists are often kept in a folder of their own.
        return found or (Path(os.path.abspath(above)) if os.path.isfile(above) else None)

    def find_with_any_suffix(self, name: str, but: Path | None = None) -> Path | None:
        """For images that were converted after the list was made."""
        return next(
            (p for p in self._alike(PurePosixPath(name.replace("\\", "/"))) if p != but), None
        )

    def find_by_file_name(self, name: str) -> list[Path]:
        return self._by_name.get(folded(PurePosixPath(name.replace("\\", "/")).name), [])

    def _alike(self, written: PurePosixPath) -> Iterator[Path]:
        parts = (*written.parent.parts, written.stem)
        for start in range(len(parts)):
            yield from self._by_stem.get(folded("/".join(parts[start:])), ())

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in images_under(self.root):
            files[folded(path.relative_to(self.root).with_suffix("").as_posix())].append(path)
        return files

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in images_under(self.root):
            files[folded(path.name)].append(path)
        return files
