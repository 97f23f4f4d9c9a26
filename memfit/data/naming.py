"""Says what the names of folders, files and classes usually mean."""

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from memfit.data.text import folded

IMAGE, MASK, OTHER = "image", "mask", "other"

_SPLITS = {
    "train": "training|train|trn",
    "val": "validation|validate|valid|eval|val|dev",
    "test": "testing|test",
}
_IMAGE_WORDS = "jpegimages|pngimages|(?:image|img|input|photo|frame)s?|imagery|raw|rgb|sat"
_MASK_WORDS = (
    "segmentationclass(?:aug|raw)?|ground.?truths?|gts?|(?:mask|msk|label|lbl|target)s?|"
    "ann(?:ot(?:ation)?)?s?|seg(?:mentation|map)?s?|pixelmaps|trimaps"
)
_GAP = r"[\s_.-]"
_STORAGE = f"(?:{_GAP}?(?:dir|png|jpg|tif))?"
_FOLDER_ROLES = {
    OTHER: "segmentationobject.*|.*visuali[sz]ation.*|predictions?|overlays?",
    IMAGE: f"(?:{_IMAGE_WORDS}){_STORAGE}",
    MASK: f"(?:(?:{_MASK_WORDS}|binary|semantic|class){_GAP}?)?(?:{_MASK_WORDS}){_STORAGE}",
}
_AFFIX_ROLES = {MASK: _MASK_WORDS, IMAGE: _IMAGE_WORDS}
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDED_WORDS = r"left|right|[^\W\d_]+|\d+"
_WORD_AT_THE_END = r"(.*?)(?:^|{gap}|(?<=\d))(?:{words})"
_WORD_IN_FRONT = r"(?:{words})(?:{gap}|(?=\d))(.+)"


def distinct_class_names(names: list[str]) -> list[str]:
    """A name that is empty, or that several classes have, gets its class's number."""
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or 'class'} {label}"
        for label, name in enumerate(names)
    ]


def split_in(name: str) -> str | None:
    """Return the split that a file's name mentions, as `instances_val2017` does."""
    for split, words in _SPLITS.items():
        if re.search(f"(?<![a-z])({words})(?![a-z])", folded(name)):
            return split
    return None


@lru_cache(4096)
def folder_meaning(name: str) -> tuple[str | None, str | None]:
    """Return the split and the role of a folder such as `val`, `masks` or `trainannot`."""
    name = folded(name).strip()
    for split, words in _SPLITS.items():
        word = rf"(?:{words})(?:{_GAP}?(?:\d{{4}}|set|data))?"
        if match := re.fullmatch(f"{word}{_GAP}?(.*)|(.+?){_GAP}?{word}", name):
            rest = match[1] or match[2]
            if not rest or _folder_role(rest):
                return split, _folder_role(rest or "")
    return None, _folder_role(name)


def split_of_folders(path: Path, root: Path) -> str | None:
    """Return the split of the first folder between the two that names one."""
    folders = path.relative_to(root).parent.parts
    return next(filter(None, (folder_meaning(name)[0] for name in folders)), None)


def _folder_role(name: str) -> str | None:
    return next((role for role, words in _FOLDER_ROLES.items() if re.fullmatch(words, name)), None)


def stem_meaning(stem: str) -> tuple[str, str | None]:
    """Return the stem without a word such as `_mask` or `img`, and the role that the word gives."""
    stem = folded(stem).strip()
    for shape in (_WORD_AT_THE_END, _WORD_IN_FRONT):
        for role, words in _AFFIX_ROLES.items():
            if match := re.fullmatch(shape.format(gap=f"{_GAP}+", words=words), stem):
                return stem_meaning(match[1])[0], role
    return stem, None


def mirrored_classes(names: list[str]) -> list[int] | None:
    """Return each class's twin on the other side, or -1 if it lacks one. None means no sides."""
    words = [re.findall(_SIDED_WORDS, re.sub("(?<=[a-z])(?=[A-Z])", " ", n).lower()) for n in names]
    twins = ([_OTHER_SIDE.get(word, word) for word in own] for own in words)
    order = [
        label if twin == own else words.index(twin) if twin in words else -1
        for label, (own, twin) in enumerate(zip(words, twins, strict=True))
    ]
    return None if order == list(range(len(names))) else order
