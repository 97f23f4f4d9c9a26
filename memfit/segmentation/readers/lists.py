"""Text and CSV files that name an image and its mask on each line."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from memfit.data.file_index import FileIndex
from memfit.data.images import SUFFIXES
from memfit.data.naming import MASK, folder_meaning, split_in, stem_meaning
from memfit.data.text import folded, read_text
from memfit.segmentation.corpus import Corpus, FilePair

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_ENDING = "|".join(re.escape(suffix) for suffix in sorted(SUFFIXES))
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
    named = {file: _read_list(file, index, corpus) for file in files}
    if not any(named.values()):
        return None
    for file in (file for file, count in named.items() if not count and _split_of(file) != "test"):
        (corpus.errors if _split_of(file) == "train" else corpus.warnings).append(
            f"{file} names no image with a mask. Write it again, or remove it."
        )
    return corpus


def splits_of_stems(root: Path) -> dict[str, str]:
    """From lists of bare names, as Pascal VOC's are. Empty if there is none for training."""
    nested = (
        p for p in root.glob("*/*") if folded(p.as_posix()).endswith("imagesets/segmentation")
    )
    splits: dict[str, str] = {}
    for file in _split_lists(next(nested, root)):
        for _, line in _lines(file):
            name = Path(line.strip("\"',;").replace("\\", "/")).name
            stem = Path(name).stem if Path(name).suffix.lower() in SUFFIXES else name
            splits.setdefault(folded(stem), _split_of(file) or "train")
    return splits if "train" in splits.values() else {}


def _split_of(file: Path) -> str | None:
    split, role = folder_meaning(re.sub(r"[\s_.-]?(list|files|split)s?$", "", folded(file.stem)))
    return None if role else split


def _split_lists(folder: Path) -> list[Path]:
    files = [p for p in sorted(folder.iterdir()) if p.suffix.lower() in _LIST_SUFFIXES]
    first = {_split_of(file): file for file in reversed(files) if not file.name.startswith(".")}
    return [first[split] for split in ("train", "val", "test") if split in first]


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        line = line.strip()
        if line.strip(",;\"' \t") and not line.startswith("#"):
            yield number, line


def _read_list(file: Path, index: FileIndex, corpus: Corpus) -> int:
    """Returns how many lines name a pair."""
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
            _add(where, image, mask, split, index, corpus)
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


def _add(where: str, image: str, mask: str, split: str, index: FileIndex, corpus: Corpus) -> None:
    mask_path = index.find(mask)
    image_path = index.find(image) or index.find_with_any_suffix(image, mask_path)
    if image_path and mask_path:
        corpus.splits[split].append(FilePair(str(image_path), str(mask_path)))
    corpus.errors += [
        f"{where}: {name} is not found from {index.root}. Mend the line, or restore the file."
        for name, path in ((image, image_path), (mask, mask_path))
        if path is None
    ]
