"""Finds every fault in a set before training does, and learns what training needs of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from memfit.data.geometry import automatic_crop, scaled, shown
from memfit.data.maps import has_rasterio, is_map
from memfit.data.naming import mirrored_classes
from memfit.data.preprocessing import common_window
from memfit.data.raster import described
from memfit.errors import first_of
from memfit.files import Record
from memfit.tables import table
from memfit.task.checking import CheckedSet, Entry
from memfit.tasks.segmentation.class_inference import (
    infer_classes,
    mask_format,
    matched_by_name,
    unknown_values,
)
from memfit.tasks.segmentation.classes import Classes
from memfit.tasks.segmentation.corpus import Corpus, Sample
from memfit.tasks.segmentation.masks import MaskFormat
from memfit.tasks.segmentation.metadata import Metadata
from memfit.tasks.segmentation.settings import DataSettings, LabelSettings
from memfit.tasks.segmentation.survey import Findings, survey


@dataclass
class Labelled(Entry):
    sample: Sample
    found: Findings


class Checked(CheckedSet[Labelled, Metadata]):
    noun = "image"

    def __init__(self, corpus: Corpus, masks: MaskFormat, skip_unlabelled: bool) -> None:
        super().__init__(corpus.layout, corpus.errors, corpus.warnings)
        (self.warnings if skip_unlabelled else self.errors).extend(corpus.unlabelled)
        self.corpus, self.masks = corpus, masks
        self.findings: list[Findings] = []
        """These are in the order of the corpus's samples."""

    def overview(self) -> list[str]:
        pixels = pixels_by_class(self.entries, self.metadata.classes)
        rows = [
            (name, f"{count:,}", f"{count / pixels.sum():.2%}")
            for name, count in zip(self.metadata.classes.names, pixels, strict=True)
            if count
        ]
        return [f"Crop: {shown(self.metadata.crop)}", table(rows, "<>>")]

    def counts(self, entries: list[Labelled]) -> Record:
        return {"class_pixels": pixels_by_class(entries, self.metadata.classes).tolist()}

    def details(self) -> Record:
        metadata = self.metadata.plain()
        return {key: metadata[key] for key in ("class_names", "channels", "window", "crop")}


def read(corpus: Corpus, data: DataSettings) -> Checked:
    checked = Checked(corpus, mask_format(corpus.legend, data), data.skip_unlabelled)
    checked.noun = "generated scene" if data.generated else checked.noun
    checked.findings = survey(corpus.samples, checked.masks)
    splits = [name for name, samples in corpus.splits.items() for _ in samples]
    for split, sample, found in zip(splits, corpus.samples, checked.findings, strict=True):
        identity = corpus.name_of(sample), sample.image_name, found.size, found.digest
        checked.splits[split].append(Labelled(*identity, sample, found))
    return checked


def pixels_by_class(entries: Iterable[Labelled], classes: Classes) -> np.ndarray:
    return sum((classes.pixels(entry.found.values) for entry in entries), classes.pixels({}))


def fit_metadata(checked: Checked, data: DataSettings, stride: int) -> Metadata:
    classes = infer_classes(checked.corpus, checked.findings, _for_ade20k(checked, data))
    readable = [entry.found for entry in checked.splits["train"] if entry.found.channels]
    counts = Counter(3 if found.channels == 1 else found.channels for found in readable)
    channels = len(data.channels or ()) or next(iter(counts.most_common(1)), (3,))[0]
    deep = [entry.found for entry in checked.entries if entry.found.intensities]
    ranges = [
        [own[c] for c in data.channels or range(len(own))]
        for found in [f for f in readable if f.intensities] or deep
        if (own := found.intensities) and max(data.channels or [0]) < len(own)
    ]
    ranges = [own for own in ranges if len(own) in (1, channels)]
    window = [data.window] if data.window else common_window(ranges) if ranges else None
    if data.window and not deep and readable:
        checked.errors.append("data.window has no effect on 8-bit images. Leave it out.")
    crop = data.crop_size or automatic_crop(
        [scaled(f.size, data.scale_of(f.size)) for f in readable], stride
    )
    pixels = pixels_by_class(checked.splits["train"], classes).tolist()
    mirrored, scaling = mirrored_classes(classes.names), readable[0].scaling if readable else None
    return Metadata(classes, pixels, channels, window, crop, mirrored=mirrored, scaling=scaling)


def _for_ade20k(checked: Checked, data: DataSettings) -> DataSettings:
    """ADE20K's value 0 means "not labelled". Other sets in its layout have two classes."""
    masks = [Path(entry.sample.mask_name) for entry in checked.splits["train"]]
    in_its_layout = any(mask.parts[-3:-1] == ("annotations", "training") for mask in masks)
    is_named = any(mask.name.startswith("ADE_") for mask in masks)
    has_many = any(1 < value < 255 for found in checked.findings for value in found.values)
    is_ade20k = in_its_layout and has_many and (data.ade20k or is_named)
    return replace(data, ignore_index=0) if is_ade20k and data.ignore_index == 255 else data


def inspect_images(checked: Checked, data: DataSettings, is_new: bool) -> None:
    preprocessing = checked.metadata.preprocessing(data)
    for entry in checked.entries:
        found = entry.found
        unfit = found.channels and preprocessing.fault(entry.location, found.channels, found.dtype)
        checked.errors += [fault for fault in (found.error, unfit) if isinstance(fault, str)]
    if is_new:
        _require_same_units(checked)
    _note_oddities(checked)


def inspect_labels(checked: Checked, data: LabelSettings, is_new: bool) -> None:
    if not is_new:
        classes = checked.metadata.classes
        own = data if classes.gap is None else replace(data, ignore_index=classes.gap)
        classes = matched_by_name(classes, checked.corpus, checked.findings, own)
        checked.metadata = replace(checked.metadata, classes=classes)
    faults = (unknown_values(e.sample, e.found, checked.metadata.classes) for e in checked.entries)
    checked.errors += filter(None, faults)
    if is_new and data.group_by and checked.held_out is None:
        checked.warnings.append("data.group_by has no effect, as the set has its own splits.")
    if is_new and not checked.errors:
        _note_balance(checked)


def _require_same_units(checked: Checked) -> None:
    """Stored values are what the network gets. One window suits them only if they are alike."""
    examples = {described(e.found.scaling): e.location for e in checked.entries if e.digest}
    if len(examples) > 1:
        two = first_of((f"{location} ({units})" for units, location in examples.items()), 2)
        checked.errors.append(
            f"The images declare different scales or offsets for their values: {two}. Apply "
            "them with: gdal_translate -unscale -ot Float32 OLD.tif NEW.tif"
        )


def _note_oddities(checked: Checked) -> None:
    entries = checked.entries
    deep = [entry.location for entry in entries if entry.found.intensities]
    masks = [] if has_rasterio() else [entry.sample.mask_name for entry in entries]
    notes = {
        'georeferenced masks, whose places are checked only after pip install ".[geo]"': [
            name for name in masks if is_map(Path(name))
        ],
        "masks with lossy compression, which are cut at 128 into black and white": [
            entry.sample.mask_name for entry in entries if entry.found.lossy
        ],
        "images with NaN or no-data pixels, which count nowhere": [
            entry.location for entry in entries if entry.found.no_data
        ],
        "images with infinite pixels, which are read as the ends of the window": [
            entry.location for entry in entries if not entry.found.finite
        ],
        "deep images among 8-bit ones, of which only the former get the intensity window": (
            deep if any(entry.found.dtype == "uint8" for entry in entries) else []
        ),
    }
    for text, names in notes.items():
        if names:
            checked.warnings.append(f"{len(names)} {text}: {names[0]}")


def _note_balance(checked: Checked) -> None:
    classes = checked.metadata.classes
    if not checked.splits["train"]:
        checked.errors.append(f"{checked.corpus.root} holds no labelled image. Add some.")
    for name in ("train", "val"):
        split, pixels = checked.splits[name], pixels_by_class(checked.splits[name], classes)
        missing = [text for text, count in zip(classes.names, pixels, strict=True) if not count]
        if split and not pixels.any():
            (checked.errors if name == "train" else checked.warnings).append(
                f"Every pixel of the {name} masks is ignored. Check data.ignore_index."
            )
        elif split and missing:
            checked.warnings.append(f"The {name} masks have no pixel of: {first_of(missing, 12)}.")
