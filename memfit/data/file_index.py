"""Finds the files that labels name, though they were written on another machine."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from memfit.data.images import images_under
from memfit.data.naming import split_in
from memfit.data.text import folded
from memfit.errors import UserError


def as_written(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def agreement(name: str, path: Path | PurePosixPath) -> int:
    """Return how many parts, counted from the end, a written name and a path have in common."""
    pairs = zip(reversed(as_written(name).parts), reversed(path.parts), strict=False)
    same = [folded(written) == folded(real) for written, real in pairs]
    return same.index(False) if False in same else len(same)


class Claims:
    """A file that was found by guessing cannot be the one that two different names mean."""

    def __init__(self) -> None:
        self._names: dict[Path, str] = {}

    def claim(self, name: str, path: Path) -> None:
        other = self._names.setdefault(path, name)
        if other == name:
            return
        parts = ([p for p in as_written(each).parts if p != ".."] for each in (other, name))
        shorter, longer = sorted(parts, key=len)
        shared = agreement("/".join(shorter), PurePosixPath(*longer))
        # One may have more folders in front, if the file really lies in the next of them.
        is_confirmed = len(longer) == shared or agreement("/".join(longer), path) > shared
        if shared < len(shorter) or not is_confirmed:
            missing = min((name, other), key=lambda each: agreement(each, path))
            raise UserError(
                f"{other} and {name} both lead to {path}. Restore {missing}, or mend the name."
            )


class FileIndex:
    """A name may have either slash, any letter case, and another machine's folders in front."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, name: str) -> Path | None:
        written = as_written(name)
        if os.path.isfile(self.root / written):
            return Path(os.path.abspath(self.root / written))
        suffix = written.suffix.lower()
        found = next((path for path in self._alike(written) if path.suffix.lower() == suffix), None)
        above = self.root.parent / written  # Lists are often kept in a folder of their own.
        return found or (Path(os.path.abspath(above)) if os.path.isfile(above) else None)

    def find_with_any_suffix(self, name: str, but: Path | None = None) -> Path | None:
        """Find an image that was converted after the list was made."""
        return next((path for path in self._alike(as_written(name)) if path != but), None)

    def find_anywhere(self, name: str) -> list[Path]:
        """Return the files of that name whose folders agree best with the written ones."""
        written = as_written(name)
        found = self._by_name.get(folded(written.name), [])
        best = max((agreement(name, path) for path in found), default=0)
        if best == 1 and self.has_folder(written.parent.name):
            return []
        return [path for path in found if agreement(name, path) == best]

    def has_folder(self, name: str) -> bool:
        """A file that is missing from its own folder is not to be sought in another."""
        return folded(name) in self._folder_names

    @cached_property
    def has_splits(self) -> bool:
        """Say whether the images lie in folders for more than one split."""
        return len(set(filter(None, map(split_in, self._folders)))) > 1

    def _alike(self, written: PurePosixPath) -> Iterator[Path]:
        parts = (*written.parent.parts, written.stem)
        for start in range(len(parts)):
            yield from self._by_stem.get(folded("/".join(parts[start:])), ())
            if folded("/".join(parts[start:-1])) in self._folders:
                return

    @cached_property
    def _images(self) -> list[Path]:
        return [path.relative_to(self.root) for path in images_under(self.root)]

    @cached_property
    def _folders(self) -> set[str]:
        return {folded(path.parent.as_posix()) for path in self._images}

    @cached_property
    def _folder_names(self) -> set[str]:
        return {folder.rpartition("/")[2] for folder in self._folders}

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in self._images:
            files[folded(path.with_suffix("").as_posix())].append(self.root / path)
        return files

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in self._images:
            files[folded(path.name)].append(self.root / path)
        return files
