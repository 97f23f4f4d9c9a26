"""Reads images and masks in a tree of folders, matched by name. Pascal VOC is one such tree."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from memfit.data.images import images_under
from memfit.data.naming import IMAGE, MASK, OTHER, folder_meaning, stem_meaning
from memfit.data.text import folded
from memfit.tasks.segmentation.corpus import Corpus, FilePair
from memfit.tasks.segmentation.readers.lists import splits_of_stems

_VOC_MASKS = ("segmentationclass", "segmentationclassraw", "segmentationclassaug")


@dataclass(frozen=True, slots=True)
class _File:
    path: Path
    split: str | None
    place: tuple[str, ...]
    """These are its folders that name neither a split nor a role, such as a patient's."""
    role: str | None


def read(root: Path) -> Corpus | None:
    if not root.is_dir():
        return None
    split, role = folder_meaning(root.name)
    corpus = _read(root)
    if corpus is None and role == IMAGE:  # The masks may lie beside the folder that was given.
        siblings = (p for p in root.parent.iterdir() if folder_meaning(p.name) == (split, MASK))
        corpus = _read(root.parent, [root, *filter(Path.is_dir, sorted(siblings))])
    return corpus


def _read(root: Path, parts: list[Path] | None = None) -> Corpus | None:
    meaning = cache(lambda folder: _meaning(root, folder))
    paths = (path for part in parts or [root] for path in images_under(part))
    files = _with_roles([_File(path, *meaning(path.parent)) for path in paths])
    images, masks = ([file for file in files if file.role == role] for role in (IMAGE, MASK))
    masks = _one_version_each(masks)
    corpus = Corpus("folders", root)
    pairs = _pairs(images, masks, corpus)
    if not pairs and not (images and masks):
        return None

    listed = splits_of_stems(root)
    if listed and "train" not in listed.values():  # Then the rest is for training.
        unlisted = {folded(image.path.stem): image.split or "train" for image in pairs}
        listed = unlisted | listed if any(stem in unlisted for stem in listed) else {}
    for image, mask in pairs.items():
        split = (
            listed.get(folded(image.path.stem)) if listed else image.split or mask.split or "train"
        )
        if split:
            corpus.splits[split].append(FilePair(str(image.path), str(mask.path)))
    _report_leftovers(images, masks, pairs, listed, corpus)
    return corpus


def _meaning(root: Path, folder: Path) -> tuple[str | None, tuple[str, ...], str | None]:
    split, role, place = None, None, []
    for name in folder.relative_to(root).parts:
        own_split, own_role = folder_meaning(name)
        split, role = own_split or split, role if role == OTHER else own_role or role
        if not own_split and not own_role:
            place.append(folded(name))
    return split, tuple(place), role


def _with_roles(files: list[_File]) -> list[_File]:
    """In a shared folder, the name or else the suffix tells a mask from its image."""
    if any(file.role == MASK for file in files):
        return [replace(file, role=file.role or IMAGE) for file in files]
    suffixes = defaultdict(set)
    for file in files:
        suffixes[folded(str(file.path.with_suffix("")))].add(file.path.suffix.lower())

    def role(file: _File) -> str:
        twins = suffixes[folded(str(file.path.with_suffix("")))]
        by_suffix = len(twins) > 1 and file.path.suffix.lower() == ".png"
        return MASK if by_suffix or stem_meaning(file.path.stem)[1] == MASK else IMAGE

    return [file if file.role == OTHER else replace(file, role=role(file)) for file in files]


def _one_version_each(masks: list[_File]) -> list[_File]:
    """Keep the official one of the masks that Pascal VOC's editions have for an image."""
    best: dict[object, _File] = {}
    for version in reversed(_VOC_MASKS):
        own = (mask for mask in masks if folded(mask.path.parent.name) == version)
        best |= {(mask.path.parent.parent, mask.path.stem): mask for mask in own}
    return [*best.values(), *(m for m in masks if folded(m.path.parent.name) not in _VOC_MASKS)]


def _pairs(images: list[_File], masks: list[_File], corpus: Corpus) -> dict[_File, _File]:
    """Pair by the exact stem first, and then by ever looser forms of it among what is left."""

    def plain(file: _File) -> str:
        return folded(file.path.stem).strip()

    def bare(file: _File) -> str:
        return stem_meaning(file.path.stem)[0]

    def without_tag(file: _File) -> str:  # CamVid's `_L`, or a mask named `photo.jpg.png`.
        return re.sub(r"[_.-][a-z]+$", "", bare(file)) if file.role == MASK else bare(file)

    pairs: dict[_File, _File] = {}
    one_split = not any(mask.split for mask in masks) or not any(image.split for image in images)
    for stem in (lambda file: file.path.stem, plain, bare, without_tag):
        groups: dict[object, list[_File]] = defaultdict(list)
        for file in (*images, *masks):
            groups[None if one_split else file.split, file.place, stem(file)].append(file)
        settled = set()
        for group in groups.values():
            own, labels = ([file for file in group if file.role == role] for role in (IMAGE, MASK))
            if own and labels:
                settled.update(group)
                pairs[own[0]] = labels[0]
                corpus.errors += [
                    f"{twins[0].path} and {twins[1].path} have the same name. Remove or rename one."
                    for twins in (own, labels)
                    if len(twins) > 1
                ]
        images, masks = ([f for f in side if f not in settled] for side in (images, masks))
    return dict(sorted(pairs.items(), key=lambda pair: folded(pair[0].path.as_posix())))


def _report_leftovers(
    images: list[_File],
    masks: list[_File],
    pairs: dict[_File, _File],
    listed: dict[str, str],
    corpus: Corpus,
) -> None:
    labelled = {image.path.parent for image in pairs}
    spare = defaultdict(list)
    for image in images:
        wanted = folded(image.path.stem) in listed
        if image in pairs and (wanted or not listed):
            continue
        # Pascal VOC labels only some of its images, and few sets label their test images.
        optional = listed or image.split == "test" or folded(image.path.parent.name) == "jpegimages"
        expected = image.path.parent in labelled or image.split == "val" or not pairs
        if image not in pairs and (wanted or (expected and not optional)):
            corpus.unlabelled.append(
                f"{image.path} has no mask. Add one of the same name, remove the image, or set "
                "data.skip_unlabelled=true."
            )
        else:
            spare[image.path.parent].append(image.path.name)
    corpus.warnings += [
        f"{len(names)} images in {folder}, such as {names[0]}, have no mask or are in no split, "
        "and are left out."
        for folder, names in spare.items()
    ]
    used, stems = set(pairs.values()), {folded(image.path.stem) for image in images}
    corpus.warnings += [f"{m.path} has no image, and is left out." for m in masks if m not in used]
    corpus.errors += [
        f"The {split} list names {stem}, which is no image under {corpus.root}. Mend the list."
        for stem, split in listed.items()
        if stem not in stems and split != "test"
    ]
