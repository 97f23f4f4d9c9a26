"""Finds every fault in a set before training does, and learns what training needs of it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from memfit.data.geometry import automatic_crop, scaled
from memfit.data.preprocessing import common_window
from memfit.data.splitting import digest_of_names, group_of, held_out
from memfit.segmentation.class_inference import infer_classes, mask_format, unknown_values
from memfit.segmentation.classes import Classes
from memfit.segmentation.corpus import Corpus, Sample
from memfit.segmentation.facts import Facts
from memfit.segmentation.masks import MaskFormat
from memfit.segmentation.settings import DataSettings
from memfit.segmentation.survey import Findings, survey

Split = list[tuple[Sample, Findings]]

_FEW_SAMPLES = 10


@dataclass
class Checked:
    corpus: Corpus
    splits: dict[str, Split]
    masks: MaskFormat
    facts: Facts = field(init=False)

    @property
    def errors(self) -> list[str]:
        return self.corpus.errors

    @property
    def warnings(self) -> list[str]:
        return self.corpus.warnings

    def record(self) -> dict[str, Any]:
        return self.facts.plain() | {"training_digest": _training_digest(self)}

    def count(self, split: str) -> int:
        return len(self.split(split))

    def overview(self) -> list[str]:
        names, pixels = self.facts.classes.names, self.report()["class_pixels"]
        width = max(map(len, names))
        return [f"Crop: {self.facts.crop[0]} × {self.facts.crop[1]}"] + [
            f"  {name:<{width}}  {count:>15,}  {count / sum(pixels):>7.2%}"
            for name, count in zip(names, pixels, strict=True)
            if count
        ]

    def split(self, name: str) -> Split:
        """A set too small to part is validated on its training images."""
        return self.splits[name] or (self.splits["train"] if name == "val" else [])

    def report(self) -> dict[str, Any]:
        """What `check.json` holds."""
        classes = self.facts.classes
        pixels = {name: _pixels(split, classes) for name, split in self.splits.items()}
        sizes = Counter(f.size for split in self.splits.values() for _, f in split if f.channels)
        return {
            "layout": self.corpus.layout,
            "samples": sum(map(len, self.splits.values())),
            "class_names": classes.names,
            "class_pixels": np.sum(list(pixels.values()), axis=0).tolist(),
            "splits": {
                name: {"samples": len(split), "class_pixels": pixels[name].tolist()}
                for name, split in self.splits.items()
                if split
            },
            "sizes": {f"{width}x{height}": n for (height, width), n in sizes.most_common()},
            **{key: self.facts.plain()[key] for key in ("channels", "window", "crop", "held_out")},
        }


def check(corpus: Corpus, data: DataSettings, stride: int, known: Facts | None = None) -> Checked:
    """Faults go into the corpus's errors and warnings. `known` holds an earlier run's facts."""
    (corpus.warnings if data.skip_unlabelled else corpus.errors).extend(corpus.unlabelled)
    masks = mask_format(corpus.legend, data)
    findings = survey(corpus.samples, masks)
    classes = known.classes if known else infer_classes(corpus, findings, data)
    remaining = iter(findings)
    splits = {name: [(s, next(remaining)) for s in split] for name, split in corpus.splits.items()}
    checked = Checked(corpus, splits, masks)
    chosen = _part(checked, data, known)
    checked.facts = known or _learn(checked, classes, chosen, data, stride)

    preprocessing = checked.facts.preprocessing(data)
    for sample, found in zip(corpus.samples, findings, strict=True):
        unfit = found.channels and preprocessing.fault(
            sample.image_name, found.channels, found.dtype
        )
        faults = found.error, unfit, unknown_values(sample, found, classes)
        corpus.errors += [fault for fault in faults if isinstance(fault, str)]
    _note_oddities(checked)
    if not corpus.errors and not known:
        _note_balance(checked)
    return checked


def _training_digest(checked: Checked) -> str:
    return digest_of_names(checked.corpus.name_of(sample) for sample, _ in checked.splits["train"])


def _pixels(split: Split, classes: Classes) -> np.ndarray:
    return sum((classes.pixels(found.values) for _, found in split), classes.pixels({}))


def _part(checked: Checked, data: DataSettings, known: Facts | None) -> list[str] | None:
    """Makes a validation split where there is none, and returns its names."""
    corpus, splits = checked.corpus, checked.splits
    if not splits["train"]:
        only = "val" if splits["val"] else "test"
        splits["train"], splits[only] = splits[only], []
    if splits["val"]:
        if data.group_by and not known:
            corpus.warnings.append("data.group_by has no effect, as the set has its own splits.")
        return None
    everything = splits["train"]
    names = [corpus.name_of(sample) for sample, _ in everything]
    if known:
        chosen = set(known.held_out or ())
    else:
        digests = [found.digest for _, found in everything]
        keys = [group_of(name, data.group_by) for name in names]
        chosen = held_out(names, keys, digests, data.val_share, data.split_seed)
    splits["train"], splits["val"] = (
        [pair for pair, name in zip(everything, names, strict=True) if (name in chosen) == side]
        for side in (False, True)
    )
    if names and not chosen and not known:
        corpus.warnings.append(
            "No image can be set aside, so validation uses the training images and flatters the "
            "model. Add more images, or more groups for data.group_by."
        )
    return sorted(chosen)


def _learn(
    checked: Checked, classes: Classes, chosen: list[str] | None, data: DataSettings, stride: int
) -> Facts:
    readable = [found for _, found in checked.splits["train"] if found.channels]
    counts = Counter(3 if found.channels == 1 else found.channels for found in readable)
    channels = len(data.channels or ()) or next(iter(counts.most_common(1)), (3,))[0]
    deep = [found for split in checked.splits.values() for _, found in split if found.intensities]
    ranges = [
        [own[c] for c in data.channels or range(len(own))]
        for found in [f for f in readable if f.intensities] or deep
        if (own := found.intensities) and max(data.channels or [0]) < len(own)
    ]
    ranges = [own for own in ranges if len(own) in (1, channels)]
    window = [data.window] if data.window else common_window(ranges) if ranges else None
    if data.window and not deep and readable:
        checked.corpus.errors.append("data.window has no effect on 8-bit images. Leave it out.")
    crop = data.crop_size or automatic_crop([scaled(f.size, data.scale) for f in readable], stride)
    pixels = _pixels(checked.splits["train"], classes).tolist()
    return Facts(classes, pixels, channels, window, crop, _training_digest(checked), chosen)


def _note_oddities(checked: Checked) -> None:
    everything = [pair for split in checked.splits.values() for pair in split]
    warnings = checked.corpus.warnings
    deep = [sample.image_name for sample, found in everything if found.intensities]
    notes = {
        "masks with lossy compression, which are cut at 128 into black and white": [
            sample.mask_name for sample, found in everything if found.lossy
        ],
        "images with NaN or infinite pixels, which are read as the ends of the window": [
            sample.image_name for sample, found in everything if not found.finite
        ],
        "deep images among 8-bit ones, of which only the former get the intensity window": (
            deep if any(found.dtype == "uint8" for _, found in everything) else []
        ),
    }
    warnings += [f"{len(names)} {text}: {names[0]}" for text, names in notes.items() if names]

    first: dict[str, tuple[str, Sample]] = {}
    for name, split in checked.splits.items():
        for sample, found in split:
            where, twin = first.setdefault(found.digest, (name, sample))
            if found.digest and (where, twin) != (name, sample):
                effect = f" It is in both {where} and {name}, which flatters the score."
                warnings.append(
                    f"{sample.image_name} is a duplicate of {twin.image_name}."
                    f"{effect * (where != name)} Remove one."
                )


def _note_balance(checked: Checked) -> None:
    corpus, classes = checked.corpus, checked.facts.classes
    if not checked.splits["train"]:
        corpus.errors.append(f"{corpus.root} holds no labelled image. Add some.")
    elif len(checked.splits["train"]) < _FEW_SAMPLES:
        corpus.warnings.append(f"There are only {len(checked.splits['train'])} training images.")
    for name in ("train", "val"):
        split, pixels = checked.splits[name], _pixels(checked.splits[name], classes)
        missing = [text for text, count in zip(classes.names, pixels, strict=True) if not count]
        if split and not pixels.any():
            (corpus.errors if name == "train" else corpus.warnings).append(
                f"Every pixel of the {name} masks is ignored. Check data.ignore_index."
            )
        elif split and missing:
            shown = ", ".join(missing[:12]) + f" and {len(missing) - 12} more" * (len(missing) > 12)
            corpus.warnings.append(f"The {name} masks have no pixel of: {shown}.")
