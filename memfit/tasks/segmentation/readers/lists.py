"""Reads text and CSV files that name an image and its mask on each line."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from memfit.data import limits
from memfit.data.file_index import Claims, FileIndex, as_written
from memfit.data.images import SUFFIXES
from memfit.data.naming import MASK, folder_meaning, split_in, stem_meaning
from memfit.data.text import folded, read_text
from memfit.errors import UserError
from memfit.tasks.segmentation.corpus import Corpus, FilePair

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_ENDING = "|".join(re.escape(suffix) for suffix in sorted(SUFFIXES))
_VOC_LISTS = re.compile(r"imagesets/segmentation(aug)?$")
_AUG = re.compile(r"(train_?)?aug\.txt")
# Only an image's suffix ends a path, so paths may hold spaces, commas and semicolons.
_PATH = re.compile(rf"""[\s,;|"']*(.+?(?:{_ENDING}))(?=$|[\s,;|"'])""", re.IGNORECASE)


def read(root: Path) -> Corpus | None:
    """`root` is one list, or a folder with lists such as `train.txt` and `val.txt`."""
    if root.is_file() and root.suffix.lower() not in _LIST_SUFFIXES:
        return None
    folder = root if root.is_dir() else root.parent
    files = [root] if root.is_file() and not _split_of(root) else _split_lists(folder)
    if root.is_file() and root not in files:
        files = [root]
    corpus, index = Corpus("list", folder), FileIndex(folder)
    claims = Claims()
    named = {file: _read_list(file, index, claims, corpus) for file in files}
    if not any(named.values()):
        return None
    for file in (file for file, count in named.items() if not count and _split_of(file) != "test"):
        (corpus.errors if _split_of(file) == "train" else corpus.warnings).append(
            f"{file} names no image with a mask. Write it again, or remove it."
        )
    return corpus


def splits_of_stems(root: Path) -> dict[str, str]:
    """Read lists of bare names, as Pascal VOC's are. An image in two is kept out of training."""
    nested = sorted(p for p in root.glob("*/*") if _VOC_LISTS.search(folded(p.as_posix())))
    folders = [folder for folder in nested if folder.is_dir()]
    files = next(filter(None, map(_split_lists, [*folders, root])), [])
    names = {folded(path.name) for path in root.iterdir()}
    if "segmentationclassaug" in names or all(_split_of(file) != "train" for file in files):
        places = [*folders, root]
        files += [p for place in places for p in place.iterdir() if _AUG.fullmatch(folded(p.name))]
    splits: dict[str, str] = {}
    for file in sorted(dict.fromkeys(files), key=lambda file: _split_of(file) != "val"):
        for _, line in _lines(file):
            name = as_written(line.strip("\"',;")).name
            stem = as_written(name).stem if _is_path(name) else name
            splits.setdefault(folded(stem), _split_of(file) or "train")
    return splits if {"train", "val"} & set(splits.values()) else {}


def _split_of(file: Path) -> str | None:
    split, role = folder_meaning(re.sub(r"[\s_.-]?(list|files|split)s?$", "", folded(file.stem)))
    return None if role else split


def _split_lists(folder: Path) -> list[Path]:
    files = [p for p in sorted(folder.iterdir()) if p.suffix.lower() in _LIST_SUFFIXES]
    first = {_split_of(file): file for file in reversed(files) if not file.name.startswith(".")}
    if augmented := [file for file in files if _AUG.fullmatch(folded(file.name))]:
        first.setdefault("train", augmented[0])
    return [first[split] for split in ("train", "val", "test") if split in first]


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        line = line.strip()
        limits.require_within(
            f"{file}, line {number}", len(line), limits.LIST_LINE, "characters", "Mend it."
        )
        if line.strip(",;\"' \t") and not line.startswith("#"):
            yield number, line


def _read_list(file: Path, index: FileIndex, claims: Claims, corpus: Corpus) -> int:
    """Return how many lines name a pair."""
    rows = [(number, _fields(line)) for number, line in _lines(file)]
    paths = [[field for field in fields if _is_path(field)] for _, fields in rows]
    if not any(len(named) > 1 for named in paths):
        return 0
    first = next(position for position, named in enumerate(paths) if named)
    header = rows[first - 1][1] if first else []
    roles = [stem_meaning(re.sub(r"[\s_]?(path|file|name)s?", "", folded(h)))[1] for h in header]
    roles = [role for role in roles if role]
    for (number, fields), named in zip(rows[first:], paths[first:], strict=True):
        where = f"{file}, line {number}"
        tags = (
            split_in(field) for field in fields if folder_meaning(field)[0] and field not in named
        )
        split = next(tags, None) or _split_of(file) or "train"
        if len(named) == 2:
            columns = roles if len(roles) > 1 else [_role_of(name) for name in named]
            image, mask = named[::-1] if columns[0] == MASK != columns[1] else named
            try:
                corpus.splits[split].append(_pair(image, mask, index, claims))
            except UserError as error:
                corpus.errors.append(f"{where}: {error}")
        elif len(named) == 1 and split != "test":
            corpus.unlabelled.append(
                f"{where}: {named[0]} has no mask. Add one, or set data.skip_unlabelled=true."
            )
        elif len(named) > 2:
            corpus.errors.append(f"{where} names {len(named)} files. Keep an image and its mask.")
        elif not named and fields != header:
            corpus.warnings.append(f"{where} names no image, and is left out.")
    return sum(len(named) > 1 for named in paths)


def _role_of(name: str) -> str | None:
    *folders, file = re.split(r"[\\/]", name)
    roles = [*(folder_meaning(folder)[1] for folder in folders), stem_meaning(Path(file).stem)[1]]
    return next(filter(None, reversed(roles)), None)


def _is_path(field: str) -> bool:
    return field.lower().endswith(tuple(SUFFIXES))


def _fields(line: str) -> list[str]:
    splits = (next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in ",;\t|")
    candidates = [[field.strip().strip("'") for field in fields] for fields in splits]
    ends = len(_PATH.findall(line))
    fitting = [fields for fields in candidates if sum(map(_is_path, fields)) >= ends]
    if fitting:
        return max(fitting, key=len)
    return [*_PATH.findall(line), *_PATH.sub("", line).split()]


def _pair(image: str, mask: str, index: FileIndex, claims: Claims) -> FilePair:
    mask_path = index.find(mask)
    image_path = index.find(image) or index.find_with_any_suffix(image, mask_path)
    if not (image_path and mask_path):
        missing, also = (
            mask if image_path else image,
            "" if image_path or mask_path else f", nor is {mask}",
        )
        raise UserError(
            f"{missing} is not found from {index.root}{also}. Mend the line, or restore the file."
        )
    claims.claim(image, image_path)
    claims.claim(mask, mask_path)
    return FilePair(str(image_path), str(mask_path))
