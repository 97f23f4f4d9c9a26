"""Finds COCO's annotation files, and the images that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memfit.data.file_index import FileIndex
from memfit.data.naming import folder_meaning, split_in
from memfit.data.text import folded, read_json
from memfit.errors import UserError

_OTHER_KINDS = ("captions", "panoptic", "image_info", ".")


class CocoFiles:
    """`root` is one JSON file, or a folder with one for each split.

    In a folder, files whose names start with `preferred` hide the others.
    """

    def __init__(self, root: Path, preferred: str) -> None:
        self.folder = root if root.is_dir() else root.parent
        if root.is_file() and any(folder_meaning(self.folder.name)):
            self.folder = self.folder.parent
        self._index = FileIndex(self.folder)
        contents = {file: read_json(file) for file in _candidates(root, preferred)}
        self.documents: dict[Path, dict[str, Any]] = {
            file: content
            for file, content in contents.items()
            if isinstance(content, dict) and "annotations" in content
        }

    def image(self, name: str, file: Path, errors: list[str]) -> Path | None:
        name = name.strip().replace("\\", "/")
        if (file.parent / name).is_file():
            return file.parent / name
        found = self._index.find_by_file_name(name)
        if len(found) > 1:
            found = [path for path in found if folded(path.as_posix()).endswith(folded(f"/{name}"))]
        if len(found) > 1:
            places = {path: str(path.relative_to(self.folder).parent) for path in found}
            found = [path for path in found if split_in(places[path]) == split_of(file)]
        if len(found) != 1:
            errors.append(
                f"{file} names {name}, but there is not exactly one such file under {self.folder}. "
                "Restore it, or remove its entry."
            )
        return found[0] if len(found) == 1 else None


def split_of(file: Path) -> str:
    return split_in(file.stem) or folder_meaning(file.parent.name)[0] or "train"


def stated_size(entry: dict[str, Any]) -> tuple[int, int] | None:
    height, width = (entry.get(key) for key in ("height", "width"))
    return (round(float(height)), round(float(width))) if height and width else None


@contextmanager
def malformed_refused(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{file} is not in COCO's format ({cause}). Export it again.") from None


def _candidates(root: Path, preferred: str) -> list[Path]:
    if root.is_file():
        return [root] if root.suffix.lower() == ".json" else []
    folders = [root, *(p for p in root.iterdir() if p.is_dir() and any(folder_meaning(p.name)))]
    files = sorted(p for folder in folders for p in folder.iterdir() if p.suffix.lower() == ".json")
    files = [file for file in files if not folded(file.name).startswith(_OTHER_KINDS)]
    return [file for file in files if folded(file.name).startswith(preferred)] or files
