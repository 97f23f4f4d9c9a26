"""Finds COCO's annotation files, and the images that they name."""

from pathlib import Path
from typing import Any

from memfit.data.named_images import NamedImages
from memfit.data.naming import folder_meaning, split_in
from memfit.data.text import folded, read_json

_OTHER_KINDS = ("captions", "panoptic", "image_info", ".")


class CocoFiles:
    """`root` is one JSON file, or a folder with one for each split.

    In a folder, files whose names start with `preferred` hide the others.
    """

    def __init__(self, root: Path, preferred: str) -> None:
        self.folder = root if root.is_dir() else root.parent
        if root.is_file() and any(folder_meaning(self.folder.name)):
            self.folder = self.folder.parent
        self._images = NamedImages(self.folder)
        self.documents: dict[Path, dict[str, Any]] = {}
        for file in _candidates(root, preferred):
            content = read_json(file)
            if isinstance(content, dict) and "annotations" in content:
                self.documents[file] = content

    def image(self, name: str, file: Path, errors: list[str]) -> Path | None:
        return self._images.find(name, file, split_of(file), errors)


def split_of(file: Path) -> str:
    return split_in(file.stem) or folder_meaning(file.parent.name)[0] or "train"


def stated_size(entry: dict[str, Any]) -> tuple[int, int] | None:
    height, width = (entry.get(key) for key in ("height", "width"))
    return (round(float(height)), round(float(width))) if height and width else None


def _candidates(root: Path, preferred: str) -> list[Path]:
    if root.is_file():
        return [root] if root.suffix.lower() == ".json" else []
    folders = [root, *(p for p in root.iterdir() if p.is_dir() and any(folder_meaning(p.name)))]
    files = sorted(p for folder in folders for p in folder.iterdir() if p.suffix.lower() == ".json")
    files = [file for file in files if not folded(file.name).startswith(_OTHER_KINDS)]
    return [file for file in files if folded(file.name).startswith(preferred)] or files
