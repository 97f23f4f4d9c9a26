"""Finds every fault in a set before training does, and learns what training needs of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memfit.data.geometry import automatic_crop, scaled, shown
from memfit.data.preprocessing import common_window
from memfit.data.splitting import group_of
from memfit.errors import first_of
from memfit.files import Record
from memfit.segmentation.class_inference import infer_classes, mask_format, unknown_values
from memfit.segmentation.classes import Classes
from memfit.segmentation.corpus import Corpus, Sample
from memfit.segmentation.facts import Facts
from memfit.segmentation.masks import MaskFormat
from memfit.segmentation.settings import DataSettings
from memfit.segmentation.survey import Findings, survey
from memfit.tables import table
from memfit.task.checking import CheckedSet, Entry


@dataclass
class Labelled(Entry):
    sample: Sample
    found: Findings


class Checked(CheckedSet[Labelled, Facts]):
    noun = "image"

    def __init__(self, corpus: Corpus, masks: MaskFormat) -> None:
        super().__init__(corpus.layout, corpus.errors, corpus.warnings)
        self.corpus, self.masks = corpus, masks

    def overview(self) -> list[str]:
        pixels = pixels_by_class(self.entries, self.facts.classes)
        rows = [
            (name, f"{count:,}", f"{count / pixels.sum():.2%}")
            for name, count in zip(self.facts.classes.names, pixels, strict=True)
            if count
        ]
        return [f"Crop: {shown(self.facts.crop)}", table(rows, "<>>")]

    def counts(self, entries: list[Labelled]) -> Record:
        return {"class_pixels": pixels_by_class(entries, self.facts.classes).tolist()}

    def details(self) -> Record:
        facts = self.facts.plain()
        return {key: facts[key] for key in ("class_names", "channels", "window", "crop")}


def check(
    corpus: Corpus, data: DataSettings, stride: int, known: Facts | None, foreign: bool
) -> Checked:
    """Faults go into the corpus's errors and warnings. `known` holds an earlier run's facts."""
    (corpus.warnings if data.skip_unlabelled else corpus.errors).extend(corpus.unlabelled)
    checked = Checked(corpus, mask_format(corpus.legend, data))
    findings = survey(corpus.samples, checked.masks)
    classes = known.classes if known else infer_classes(corpus, findings, data)
    splits = [name for name, samples in corpus.splits.items() for _ in samples]
    for split, sample, found in zip(splits, corpus.samples, findings, strict=True):
        name, location = corpus.name_of(sample), sample.image_name
        checked.splits[split].append(
            Labelled(name, location, found.size, found.digest, sample, found)
        )
    part(checked, data, known, foreign)
    checked.facts = known or _learn(checked, classes, data, stride)

    preprocessing = checked.facts.preprocessing(data)
    for sample, found in zip(corpus.samples, findings, strict=True):
        unfit = found.channels and preprocessing.fault(
            sample.image_name, found.channels, found.dtype
        )
        faults = found.error, unfit, unknown_values(sample, found, classes)
        corpus.errors += [fault for fault in faults if isinstance(fault, str)]
    _require_same_units(checked)
    _note_oddities(checked)
    checked.note_duplicates()
    if not corpus.errors and not known:
        note_balance(checked)
    return checked


def pixels_by_class(entries: Iterable[Labelled], classes: Classes) -> np.ndarray:
    return sum((classes.pixels(entry.found.values) for entry in entries), classes.pixels({}))


def part(checked: CheckedSet[Any, Any], data: DataSettings, known: Any, foreign: bool) -> None:
    def choose(entries: list[Entry]) -> set[str]:
        names = [entry.name for entry in entries]
        groups = [group_of(name, data.group_by) for name in names]
        digests = [entry.digest for entry in entries]
        return data.held_out(names, groups, digests)

    splits = checked.splits
    if not splits["train"]:
        only = "val" if splits["val"] else "test"
        splits["train"], splits[only] = splits[only], []
    if data.fold is not None and not foreign:
        checked.pool()
    if not splits["val"]:
        checked.set_aside(choose, known, foreign, "Add more, or more groups for data.group_by.")
    elif data.group_by and not known:
        checked.warnings.append("data.group_by has no effect, as the set has its own splits.")


def _learn(checked: Checked, classes: Classes, data: DataSettings, stride: int) -> Facts:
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
    digest = checked.training_digest()
    return Facts(classes, pixels, channels, window, crop, digest, checked.held_out)


def _require_same_units(checked: Checked) -> None:
    """Stored values are what the network gets. One window suits them only if they are alike."""
    examples = {e.found.units or "none": e.location for e in checked.entries if e.digest}
    if len(examples) > 1:
        two = first_of((f"{location} ({units})" for units, location in examples.items()), 2)
        checked.errors.append(
            f"The images declare different scales or offsets for their values: {two}. Apply "
            "them with: gdal_translate -unscale -ot Float32 OLD.tif NEW.tif"
        )


def _note_oddities(checked: Checked) -> None:
    entries = checked.entries
    deep = [entry.location for entry in entries if entry.found.intensities]
    notes = {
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


def note_balance(checked: Checked) -> None:
    classes = checked.facts.classes
    if not checked.splits["train"]:
        checked.errors.append(f"{checked.corpus.root} holds no labelled image. Add some.")
    checked.note_if_few()
    for name in ("train", "val"):
        split, pixels = checked.splits[name], pixels_by_class(checked.splits[name], classes)
        missing = [text for text, count in zip(classes.names, pixels, strict=True) if not count]
        if split and not pixels.any():
            (checked.errors if name == "train" else checked.warnings).append(
                f"Every pixel of the {name} masks is ignored. Check data.ignore_index."
            )
        elif split and missing:
            checked.warnings.append(f"The {name} masks have no pixel of: {first_of(missing, 12)}.")
