"""Reads the YAML file of a YOLO set, and finds the images of the splits that it declares."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memfit.data.file_index import FileIndex, as_written
from memfit.data.naming import split_of_folders
from memfit.data.splitting import SPLITS
from memfit.data.text import folded, read_text, read_yaml
from memfit.errors import first_of
from memfit.tasks.segmentation.corpus import Corpus
from memfit.tasks.segmentation.readers.lists import splits_of_stems


@dataclass(frozen=True)
class Description:
    file: Path
    folder: Path
    """The images lie under this one."""
    content: dict[str, Any]

    @classmethod
    def find(cls, root: Path, folder: Path) -> "Description":
        for file in [root] if root.is_file() else sorted(folder.glob("[!.]*.[yY]*[mM][lL]")):
            content = read_yaml(file, as_typed=True)
            if isinstance(content, dict) and content.keys() & {"names", "train"}:
                stated = Path(os.path.abspath(folder / as_written(str(content.get("path") or "."))))
                is_apart = root.is_file() and not any(folder.glob("**/labels")) and stated.is_dir()
                return cls(file, stated if is_apart else folder, content)
        return cls(folder, folder, {})

    def splits(self, images: list[Path], corpus: Corpus) -> dict[Path, str]:
        """Return the split of each image that is in one."""
        declared = self._declared()
        if "train" not in declared:
            listed = splits_of_stems(self.folder)
            return {
                image: split_of_folders(image, self.folder)
                or listed.get(folded(image.stem), "train")
                for image in images
            }
        members = {
            split: self._members(split, own, images, corpus) for split, own in declared.items()
        }
        if members.get("val") == members["train"]:
            corpus.warnings.append(
                f"{self.file} validates on its training images. That is not followed."
            )
            del members["val"]
        order: list[str] = [split for split in ("train", "test", "val") if split in members]
        splits = {image: split for split in order for image in members[split]}
        for image in (image for image in images if image not in splits):
            if (named := split_of_folders(image, self.folder)) and named not in declared:
                splits[image] = named
        if rest := [image for image in images if image not in splits]:
            corpus.warnings.append(f"These are in no split, and are left out: {first_of(rest, 3)}.")
        return splits

    def _declared(self) -> dict[str, list[str]]:
        """Without the file's own entries, lists of paths count, such as `autosplit` writes."""
        given = {split: self.content[split] for split in SPLITS if self.content.get(split)}
        if given:
            return {
                s: list(map(str, own if isinstance(own, list) else [own]))
                for s, own in given.items()
            }
        lists = (self.folder / f"{start}{s}.txt" for start in ("", "autosplit_") for s in SPLITS)
        found = (
            file
            for file in lists
            if file.is_file() and "/" in as_written(read_text(file)).as_posix()
        )
        return {file.stem.removeprefix("autosplit_"): [file.name] for file in found}

    def _members(
        self, split: str, entries: list[str], images: list[Path], corpus: Corpus
    ) -> set[Path]:
        members: set[Path] = set()
        for entry in entries:
            # A set that has moved has lost the folders in front, and Roboflow writes "../".
            parts = (as_written(str(self.content.get("path") or "")) / as_written(entry)).parts
            tails = (self.folder.joinpath(*parts[n:]) for n in range(len(parts) + 1 - bool(parts)))
            places = (Path(os.path.abspath(tail)) for tail in tails)
            place = next((p for p in places if p.is_relative_to(self.folder) and p.exists()), None)
            if place is None and split != "test":
                corpus.errors.append(
                    f"{self.file}: {split} is {entry}, which is not found. Mend it."
                )
            elif place and place.is_dir():
                members.update(image for image in images if image.is_relative_to(place))
            elif place:
                members.update(self._listed(place, corpus))
        return members

    def _listed(self, file: Path, corpus: Corpus) -> list[Path]:
        indices = FileIndex(file.parent), FileIndex(self.folder)
        names = filter(None, map(str.strip, read_text(file).split("\n")))
        found = {name: indices[0].find(name) or indices[1].find(name) for name in names}
        if missing := [name for name, path in found.items() if not path]:
            corpus.errors.append(
                f"{file} names {first_of(missing, 3)}, which is not found. Mend it."
            )
        return list(filter(None, found.values()))
