"""Finds every fault in a set of volumes before training does, and learns what training needs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from memfit.data.naming import mirrored_classes
from memfit.data.surveying import Found, Survey, pixel_digest
from memfit.errors import UserError
from memfit.files import Record
from memfit.tasks.segmentation import check as images
from memfit.tasks.segmentation.class_inference import infer_classes
from memfit.tasks.segmentation.corpus import Legend
from memfit.tasks.segmentation.masks import MaskFormat
from memfit.tasks.segmentation.survey import Findings
from memfit.tasks.volumes import shapes
from memfit.tasks.volumes.cases import Case, VolumeSet, find_cases
from memfit.tasks.volumes.metadata import SCHEMES, Metadata
from memfit.tasks.volumes.settings import Sides, VolumeDataSettings
from memfit.tasks.volumes.spacing import UNCALIBRATED, Spacing

_SURVEY = Survey("volumes", version=2)
_SAMPLED_VOXELS = 400
_AIR = -900
"""This is in Hounsfield units."""


@dataclass
class Labelled(images.Labelled):
    sample: Case  # type: ignore[assignment]
    spacing: Spacing
    lowest: list[float]
    foreground: np.ndarray
    """These are some of the labelled voxels' intensities, by channel."""


class Checked(images.Checked):
    noun = "volume"
    metadata: Metadata
    found_set: VolumeSet

    def size_name(self, size: Sequence[int]) -> str:
        return "x".join(map(str, size))

    def details(self) -> Record:
        return super().details() | {
            "spacing": self.metadata.spacing,
            "windows": self.metadata.windows,
        }

    def volumes(self, split: str) -> list[Labelled]:
        return [entry for entry in self.split(split) if isinstance(entry, Labelled)]


def read(data: VolumeDataSettings) -> Checked:
    found_set, threshold = find_cases(data.root), data.binary_threshold
    corpus, cases = found_set.corpus, list[Any](found_set.corpus.samples)
    if threshold:
        corpus.legend = Legend()
    checked = Checked(corpus, MaskFormat(threshold=threshold), data.skip_unlabelled)
    checked.found_set = found_set
    surveyed = _SURVEY.over(
        cases,
        lambda case: (stamp := case.stamp()) and f"{stamp} {threshold}",
        lambda case: _inspect(case, threshold),
        parallel=False,
    )
    splits = [name for name, own in corpus.splits.items() for _ in own]
    for split, case, found in zip(splits, cases, surveyed, strict=True):
        if "error" in found:
            corpus.errors.append(found["error"])
        else:
            checked.splits[split].append(_entry(corpus.name_of(case), case, found))
    corpus.splits = {name: [e.sample for e in own] for name, own in checked.splits.items()}
    checked.findings = [entry.found for entry in checked.entries]
    return checked


def inspect_volumes(checked: Checked) -> None:
    for entry in (entry for entry in checked.entries if isinstance(entry, Labelled)):
        try:
            checked.metadata.resampled(entry.size, entry.spacing, entry.location)
        except UserError as error:
            checked.errors.append(str(error))
        if entry.found.channels != checked.metadata.channels:
            checked.errors.append(
                f"{entry.location} has {entry.found.channels} modalities, where "
                f"{checked.metadata.channels} are expected. Add or remove one."
            )
        if not entry.found.finite:
            checked.warnings.append(
                f"{entry.location} has voxels that are not finite, which are read as its mean."
            )


def _inspect(case: Case, threshold: int | None) -> Found:
    try:
        image = case.image()
        values = case.values(image, threshold)
    except UserError as error:
        return {"error": str(error)}
    kinds, counts = np.unique(values, return_counts=True)
    finite = np.isfinite(image.voxels).all(0)
    labelled = image.voxels[:, (values != 0) & finite]
    return {
        "size": image.size,
        "spacing": asdict(image.spacing),
        "digest": pixel_digest(image.voxels),
        "values": np.column_stack([kinds, counts]).astype(np.int64).tolist(),
        "finite": bool(finite.all()),
        "lowest": image.voxels.min((1, 2, 3), initial=np.inf, where=finite).clip(max=0).tolist(),
        "foreground": labelled[:, :: max(1, labelled.shape[1] // _SAMPLED_VOXELS)].tolist(),
    }


def _entry(name: str, case: Any, found: Found) -> Labelled:
    size: Any = tuple(found["size"])
    findings = Findings(size, len(found["lowest"]), "float32", found["digest"])
    findings.values, findings.finite = dict(found["values"]), found["finite"]
    identity = name, case.image_name, size, found["digest"], case, findings
    return Labelled(
        *identity,
        Spacing(**found["spacing"]),
        found["lowest"],
        np.array(found["foreground"], np.float32),
    )


def fit_metadata(checked: Checked, data: VolumeDataSettings, stride: int | None) -> Metadata:
    """`stride` is that of a network that is not made to suit the data."""
    classes, found = infer_classes(checked.corpus, checked.findings, data), checked.found_set
    entries = checked.volumes("train")
    channels = next(iter(Counter(e.found.channels for e in entries).most_common(1)), (1,))[0]
    entries = [entry for entry in entries if entry.found.channels == channels]
    units = Counter(entry.spacing.unit for entry in entries if entry.spacing.unit != UNCALIBRATED)
    unit = max(units, key=units.__getitem__, default=UNCALIBRATED)
    known = [entry for entry in entries if not units or entry.spacing.unit != UNCALIBRATED]
    steps = [entry.spacing.measured_in(unit, entry.location) for entry in known]
    own_spacing = data.spacing or shapes.common_spacing(steps or [[1.0] * 3])
    spacing = [step / data.scale for step in own_spacing]
    sizes = [
        shapes.resampled_size(e.size, own, spacing) for e, own in zip(known, steps, strict=True)
    ]
    wanted = data.crop_size or shapes.automatic_patch(sizes or [(32, 32, 32)], spacing)
    names = [*found.modalities, *[""] * channels]
    windows = [_window(entries, channel, names[channel], data) for channel in range(channels)]
    pixels = images.pixels_by_class(entries, classes)
    crop, kernels, strides = patch_and_levels(wanted, spacing, stride, bool(data.crop_size))
    shared = classes, pixels.tolist(), channels, None, crop
    sides = mirrored_classes(classes.names)
    return Metadata(*shared, spacing, windows, found.tags, kernels, strides, unit, mirrored=sides)


def patch_and_levels(
    wanted: Sides, spacing: list[float], stride: int | None, is_given: bool
) -> tuple[Any, list[list[int]], list[list[int]]]:
    kernels, strides = ([], [[stride] * 3]) if stride else shapes.levels_for(wanted, spacing)
    return shapes.fitted(wanted, shapes.total_strides(strides), is_given), kernels, strides


def _window(
    entries: list[Labelled], channel: int, modality: str, data: VolumeDataSettings
) -> list[float] | str | None:
    """Without a name, a modality is taken for CT if every volume has air at its usual value."""
    if data.normalisation == "none":
        return "nonorm"
    if data.normalisation == "auto" and not data.window and modality.lower() in SCHEMES:
        return modality.lower()
    has_air = bool(entries) and all(entry.lowest[channel] < _AIR for entry in entries)
    is_ct = modality.lower() == "ct" if modality else has_air
    if data.normalisation == "zscore" or not (is_ct or data.window or data.normalisation == "ct"):
        return None
    labelled = np.concatenate([[], *(entry.foreground[channel] for entry in entries)])
    labelled = labelled if labelled.size else np.zeros(1)
    low, high = data.window or np.percentile(labelled, (0.5, 99.5)).tolist()
    inside = labelled.clip(low, high)
    return [low, high, float(inside.mean()), float(inside.std()) or high - low or 1.0]
