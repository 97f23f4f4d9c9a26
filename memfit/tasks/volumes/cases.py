"""Finds the volumes under `data.root` with their labels, in any of the usual layouts."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from memfit.data import limits
from memfit.data.cache import stamp_of
from memfit.data.images import files_under
from memfit.data.naming import MASK, OTHER, distinct_class_names, folder_meaning, stem_meaning
from memfit.data.other_formats import other_format
from memfit.data.text import folded, read_json
from memfit.errors import UserError, existing_path, first_of, malformed_refused
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.corpus import Corpus, Legend
from memfit.tasks.segmentation.masks import are_nearly_whole
from memfit.tasks.volumes.files import Volume, is_volume_file, read_volume, stem_of

_DECATHLON = {
    "imagestr": "images",
    "labelstr": "labels",
    "imagesva": "images_val",
    "labelsva": "labels_val",
    "imagests": "images_test",
    "labelsts": "labels_test",
}
_VOLUME = re.compile(r"^volume[_-](?=\d)", re.IGNORECASE)
_MODALITY = re.compile(r"(.+)[_.-]([^_.-]+)")


@dataclass(frozen=True)
class Case:
    images: tuple[Path, ...]
    """There is a file for each modality, or one with them all."""
    label: Path | None = None
    structures: tuple[Path, ...] = ()
    """`label` may be a folder, with one of these binary files for each class but the first."""

    @property
    def image_name(self) -> str:
        return str(self.images[0])

    @property
    def mask_name(self) -> str:
        return str(self.label)

    def stamp(self) -> str | None:
        return stamp_of(*self.images, *filter(None, self.structures or [self.label]))

    def image(self) -> Volume:
        first, *others = map(read_volume, self.images)
        for other in others:
            first.require_same_grid(other)
        voxels = np.concatenate([each.voxels for each in (first, *others)], dtype=np.float32)
        return replace(first, voxels=voxels)

    def values(self, image: Volume, threshold: int | None) -> np.ndarray:
        """Return what the label file stores."""
        assert self.label is not None
        if not self.structures:
            return _stored(self.label, image, threshold)
        values, sizes = np.zeros(image.size, np.uint16), [np.inf]
        for label, path in enumerate(self.structures, 1):
            inside = _stored(path, image, 1) > 0
            sizes.append(inside.sum())
            larger = np.array(sizes) > sizes[-1]  # Where two overlap, the smaller one shows.
            values[inside] = np.where(larger[values[inside]], label, values[inside])
        return values if threshold is None else (values > 0).astype(np.uint8)


def _stored(path: Path, image: Volume, threshold: int | None) -> np.ndarray:
    labels = read_volume(path)
    image.require_same_grid(labels)
    if len(labels.voxels) > 1:
        raise UserError(f"{path} has {len(labels.voxels)} channels. Save one class index a voxel.")
    values: np.ndarray = labels.voxels[0]
    if values.dtype.kind == "f":
        if threshold is None and not are_nearly_whole(values):
            raise UserError(
                f"{path} holds fractions. Save class indices, or for one foreground class of all "
                "that is above a half, set data.binary_threshold=1"
            )
        values = np.rint(np.nan_to_num(values)).astype(np.int32)
    return np.ascontiguousarray(
        values if threshold is None else (values >= threshold).view(np.uint8)
    )


@dataclass
class VolumeSet:
    corpus: Corpus
    modalities: list[str]
    """These are the names in `dataset.json`, if it has any."""
    tags: list[str]
    """One of these follows a case's name in each of its files."""


def find_cases(given: str | None) -> VolumeSet:
    if not given:
        raise UserError(
            "data.root is not set. Add data.root=FOLDER, with volumes and their labels."
        )
    root = existing_path("data.root", given)
    if root.is_file() or folded(root.name) in _DECATHLON:
        root = root.parent
    corpus, files = Corpus("volumes", root), _Files(root)
    if not files.labels:
        found = "" if files.images else other_format(root)
        raise UserError(
            f"data.root: {root} has no volumes with labels. Put NIfTI files or TIFF stacks in "
            f"folders named images and labels, under the same names.{found}"
        )
    tags = files.pair(corpus)
    modalities = _read_description(root / "dataset.json", corpus)
    return VolumeSet(corpus, modalities, tags)


_Key = tuple[str, tuple[str, ...], str]
"""A key is a split, the folders that name neither that nor a role, and a stem."""


class _Files:
    def __init__(self, root: Path) -> None:
        self.images: list[tuple[_Key, Path]] = []
        self.labels: dict[_Key, list[Path]] = defaultdict(list)
        for path in filter(is_volume_file, files_under(root)):
            names = [_DECATHLON.get(folded(n), n) for n in path.relative_to(root).parent.parts]
            meanings = [folder_meaning(name) for name in names]
            roles = [role for _, role in meanings if role]
            split = next((split for split, _ in meanings if split), "train")
            place = tuple(n for n, meaning in zip(names, meanings, strict=True) if not any(meaning))
            stem, own_role = stem_meaning(_VOLUME.sub("", stem_of(path)))
            if (roles[-1] if roles else own_role) == MASK:
                self.labels[split, place, stem].append(path)
            elif OTHER not in roles:
                self.images.append(((split, place, stem), path))

    def pair(self, corpus: Corpus) -> list[str]:
        """Add the cases, and return the tags of their modalities."""
        cases: dict[_Key, dict[str, Path]] = defaultdict(dict)
        structures = self._gather_structures(corpus)
        for (split, place, stem), path in self.images:
            name, tag = stem, ""
            if (split, place, stem) not in self.labels:
                match = _MODALITY.fullmatch(stem)
                name, tag = (match[1], match[2]) if match else ("", stem)
            if (split, place, "") in structures:
                name = ""
            if (split, place, name) in self.labels:
                if (twin := cases[split, place, name].setdefault(tag, path)) != path:
                    corpus.errors.append(f"{twin} and {path} have the same name. Remove one.")
            elif split != "test":
                corpus.unlabelled.append(
                    f"{path} has no label file. Add one of the same name, remove the volume, or "
                    "set data.skip_unlabelled=true."
                )
        kinds = [tuple(sorted(own)) for own in cases.values()]
        tags = max(
            dict.fromkeys(kinds), key=lambda kind: (kinds.count(kind), len(kind)), default=()
        )
        for key, (label, *others) in self.labels.items():
            if others:
                corpus.errors.append(f"{label} and {others[0]} have the same name. Remove one.")
            elif key not in cases:
                corpus.warnings.append(f"{label} has no image, and is left out.")
            elif tuple(sorted(cases[key])) != tags:
                corpus.errors.append(
                    f"{label} goes with {first_of(cases[key].values())}, where the others have "
                    f"the modalities {first_of(tags) or 'in one file'}. Add or remove one."
                )
            else:
                case = Case(tuple(cases[key][tag] for tag in tags), label, structures.get(key, ()))
                corpus.splits[key[0]].append(case)  # type: ignore[arg-type]
        return list(tags)

    def _gather_structures(self, corpus: Corpus) -> dict[_Key, tuple[Path, ...]]:
        """Join the label files of a case's own folder that are named after no image."""
        stems = {(split, place, stem) for (split, place, stem), _ in self.images}
        stems |= {(*key[:2], match[1]) for key in stems if (match := _MODALITY.fullmatch(key[2]))}
        paired = {key[:2] for key in stems & self.labels.keys()}
        files: dict[_Key, dict[str, Path]] = defaultdict(dict)
        for key, paths in self.labels.items():
            if key[1] and key[:2] not in paired:
                files[key[0], key[1], ""] |= {stem_of(path): path for path in paths}
        if max(map(len, files.values()), default=0) < 2:
            return {}
        names = sorted({name for own in files.values() for name in own})
        limits.require_few_classes(corpus.root, len(names) + 1)
        table = {label: label for label in range(len(names) + 1)}
        corpus.legend = Legend(str(corpus.root), ["background", *names], None, table)
        self.labels = {k: paths for k, paths in self.labels.items() if (*k[:2], "") not in files}
        for key, own in files.items():
            self.labels[key] = [folder := next(iter(own.values())).parent]
            if lacking := [name for name in names if name not in own]:
                corpus.errors.append(
                    f"{folder} has no file for {first_of(lacking)}. Add one, which may be empty."
                )
        return {key: tuple(own[n] for n in names if n in own) for key, own in files.items()}


def _read_description(file: Path, corpus: Corpus) -> list[str]:
    """Return the modalities. The Decathlon lists names by value, and nnU-Net values by name."""
    if not file.is_file():
        return []
    content = read_json(file)
    with malformed_refused(file, "the Decathlon's or nnU-Net"):
        named = content.get("modality") or content.get("channel_names") or {}
        modalities = [str(named[key]) for key in sorted(named, key=int)]
        labels = content.get("labels") or {}
        by_value = all(key.isdecimal() for key in labels)
        pairs = [(str(b), int(a)) if by_value else (a, b) for a, b in labels.items()]
        regions = [(name, np.ravel(own).astype(int).tolist()) for name, own in pairs]
        # A value is named after the smallest region that has it.
        largest_first = sorted(regions, key=lambda region: -len(region[1]))
        region_of = {value: region for region in largest_first for value in region[1]}
        names = {value: name for value, (name, _) in region_of.items()}
    limits.require_few_classes(file, len(names))
    values = sorted(value for value, name in names.items() if name != "ignore")
    if len(values) >= 2:
        table = dict.fromkeys([*names, 255], IGNORE) | {value: k for k, value in enumerate(values)}
        own = distinct_class_names([names[value] for value in values])
        members = [[table[member] for member in region_of[value][1]] for value in values]
        overlap = any(len(labels) > 1 for labels in members)
        corpus.legend = Legend(str(file), own, None, table, members if overlap else None)
    return modalities


def cases_to_predict(source: Path, tags: list[str]) -> dict[Path, Case]:
    """Return the cases by their paths below `source`. Modalities are named as in training."""
    folder = source if source.is_dir() else source.parent
    files = filter(
        is_volume_file, files_under(source) if source.is_dir() else sorted(folder.iterdir())
    )
    found: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in files:
        match = _MODALITY.fullmatch(stem_of(path))
        name, tag = match.groups() if match and folded(match[2]) in tags else (stem_of(path), "")
        own = found[path.relative_to(folder).with_name(name)]
        if (twin := own.setdefault(folded(tag), path)) != path:
            own[folded(tag)] = source if source == path else twin
            if source.is_dir():
                raise UserError(f"{twin} and {path} have the same name. Remove one.")
    cases = {
        name: Case(tuple(own[tag] for tag in sorted(own)))
        for name, own in found.items()
        if source.is_dir() or source in own.values()
    }
    if not cases:
        raise UserError(f"input: {source} holds no NIfTI file or TIFF stack. Check the path.")
    return cases
