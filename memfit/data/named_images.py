"""Finds the images that an annotation file names, wherever under the set's folder they lie."""

import os
from pathlib import Path

from memfit.data.file_index import Claims, FileIndex, as_written
from memfit.data.naming import split_in
from memfit.errors import UserError


class NamedImages:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index, self._claims = folder, FileIndex(folder), Claims()

    def find(self, name: str, file: Path, split: str | None, errors: list[str]) -> Path | None:
        """`split` is the one that the annotation file puts the image in."""
        name = name.strip()
        beside = file.parent / as_written(name)
        if os.path.isfile(beside):
            found = [Path(os.path.abspath(beside))]
        else:
            found = self._index.find_anywhere(name)
        if len(found) > 1 and split:
            found = [path for path in found if self._split_of(path) == split]
        if len(found) != 1:
            errors.append(
                f"{file} names {name}, but there is not exactly one such file under "
                f"{self._folder}. Restore it, or remove its entry."
            )
            return None
        # Splits often number their images alike, so that each name alone is ambiguous.
        is_guess = as_written(name).name == name and not os.path.isfile(beside)
        if is_guess and split and self._split_of(found[0]) and self._index.has_splits:
            name = f"{split}/{name}"
        try:
            self._claims.claim(name, found[0])
        except UserError as error:
            errors.append(f"{file}: {error}")
            return None
        return found[0]

    def _split_of(self, path: Path) -> str | None:
        return split_in(str(path.relative_to(self._folder).parent))
