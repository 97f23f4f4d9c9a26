"""Works out the classes from the settings, the set's legend and the values in its masks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memfit.data import limits
from memfit.data.text import folded
from memfit.errors import first_of
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.classes import Classes, distinct_colours
from memfit.tasks.segmentation.corpus import Corpus, Legend, Sample
from memfit.tasks.segmentation.masks import COLOURED, Colour, MaskFormat, packed, unpacked
from memfit.tasks.segmentation.settings import LabelSettings
from memfit.tasks.segmentation.survey import Findings

_VOC_BORDER = packed((224, 224, 192))
_BINARY = "To make everything but 0 one foreground class, set data.binary_threshold=1."
_MOST_LISTED = 256
_FAR = 32
"""Class indices that skip this many numbers are more likely grey levels."""


def mask_format(legend: Legend, settings: LabelSettings) -> MaskFormat:
    return MaskFormat(tuple(_colours(legend, settings)), settings.binary_threshold)


def _colours(legend: Legend, settings: LabelSettings) -> list[Colour]:
    """Return the colours that stand for classes in the masks."""
    colours = settings.listed.get("colours") or (None if legend.of_values else legend.colours)
    return [(red, green, blue) for red, green, blue in colours or ()]


def infer_classes(corpus: Corpus, findings: Sequence[Findings], settings: LabelSettings) -> Classes:
    """Add what is wrong or doubtful to the corpus's errors and warnings."""
    return _Inference(corpus, list(zip(corpus.samples, findings, strict=True)), settings).run()


def matched_by_name(
    run: Classes, corpus: Corpus, findings: Sequence[Findings], settings: LabelSettings
) -> Classes:
    """Return a run's classes, with the values that they have in this set's masks.

    Numbers decide only where the set or the run has no names, or the settings give the values.
    """
    labels = {folded(name): label for label, name in enumerate(run.names)}
    is_named = not all(re.fullmatch(r"class \d+|background", name) for name in labels)
    has_given_values = settings.listed.keys() - {"class_names"} or settings.binary_threshold
    if has_given_values or not (is_named and corpus.legend.names):
        return run
    scratch, unset = (
        replace(corpus, errors=[], warnings=[]),
        dict(num_classes=None, class_names=None),
    )
    own = infer_classes(scratch, findings, replace(settings, **unset))  # type: ignore[arg-type]
    if settings.class_names and labels.keys() & map(folded, own.names) <= {"background"}:
        return run  # The user has renamed them.
    corpus.errors += scratch.errors
    pixels = sum((own.pixels(found.values) for found in findings), own.pixels({}))
    present = (name for name, count in zip(own.names, pixels, strict=True) if count)
    if unknown := [name for name in present if folded(name) not in labels]:
        corpus.errors.append(
            f"{corpus.legend.source} has the classes {first_of(unknown)}, which the run lacks. Its "
            f"own are {first_of(run.names)}. Give them those names, or remove them."
        )
    new = {label: labels.get(folded(name), IGNORE) for label, name in enumerate(own.names)}
    return replace(run, of_values={v: new.get(label, IGNORE) for v, label in own.of_values.items()})


def unknown_values(sample: Sample, found: Findings, classes: Classes) -> str | None:
    unknown = sorted(found.values.keys() - classes.of_values.keys())
    if not unknown:
        return None
    if unknown[-1] >= COLOURED:
        unknown = [v for v in unknown if classes.of_values.get(packed(unpacked(v))) is None]
        return (
            f"{sample.mask_name} holds the colour {first_of(map(unpacked, unknown))}, which stands "
            "for no class. Mend the mask, or list every class's colour in data.colours."
        )
    count = len(classes.names)
    allowed = sorted(v for v, label in classes.of_values.items() if label != IGNORE)
    expected = f"0 to {count - 1}" if allowed == list(range(count)) else first_of(allowed)
    hint = f" {_BINARY}" if count == 2 else ""
    return (
        f"{sample.mask_name} holds the value {first_of(unknown)}, but the classes are {expected}. "
        f"Mend the mask, or set data.num_classes or data.ignore_index.{hint}"
    )


@dataclass
class _Inference:
    corpus: Corpus
    masks: list[tuple[Sample, Findings]]
    settings: LabelSettings

    def run(self) -> Classes:
        legend, settings = self.corpus.legend, self.settings
        self.values = {value for _, found in self.masks for value in found.values}
        self.count = 2 if settings.binary_threshold else settings.class_count
        ignore = settings.ignore_index
        has_gap = ignore is not None and 0 <= ignore < 255 and not settings.class_values
        if has_gap and self.count and not self._counts_without_the_gap():
            has_gap = False
        names = self._names(has_gap)
        self.count = len(names) if names else self.count and self.count + has_gap
        colours = _colours(legend, settings)
        table = legend.of_values or self._table(colours)
        count = self.count or max(2, max(table.values(), default=0) + 1)
        if count > 2 and (lossy := [s.mask_name for s, found in self.masks if found.lossy]):
            self.corpus.errors.append(
                f"{first_of(lossy)}: lossy compression cannot hold {count} classes. Export as PNG."
            )
        shown = next((c for c in (colours, legend.colours) if c and len(c) == count), None)
        names = names or [f"class {label}" for label in range(count)]
        classes = Classes(names, shown or distinct_colours(count), table, regions=legend.regions)
        if has_gap and ignore is not None and ignore < count > 2:
            return classes.closed_up(ignore)
        return classes

    def _counts_without_the_gap(self) -> bool:
        """Say whether the count is of the classes that remain, as 150 is of ADE20K's 0 to 150."""
        assert self.count is not None
        settings, names = self.settings, self.corpus.legend.names or ()
        if (
            settings.listed.get("colours")
            or settings.binary_threshold
            or (settings.ignore_index or 0) > self.count
        ):
            return False
        return len(names) == self.count + 1 or self.count in self.values - {settings.ignore_index}

    def _names(self, has_gap: bool) -> list[str] | None:
        """Return the names, with one for the ignored class if that leaves a gap."""
        legend, given = self.corpus.legend, self.settings.class_names
        count, gap = len(legend.names or ()), self.settings.ignore_index or 0
        if given and has_gap:
            given = [*given[:gap], "", *given[gap:]]
        if legend.names and has_gap and not legend.colours and gap < count and count in self.values:
            own = [*legend.names[:gap], "", *legend.names[gap:]]  # It names only the others.
            legend = replace(legend, names=own)
        if legend.names is None or self.count in (None, len(legend.names) - has_gap):
            return given or legend.names
        conflict = f"{legend.source} has {len(legend.names)} classes, and data.* gives {self.count}"
        if legend.of_values:
            self.corpus.errors.append(f"{conflict}. Leave data.num_classes and its kin unset.")
            self.count = None
            return legend.names
        self.corpus.warnings.append(f"{conflict}, so its names are not used.")
        return given

    def _table(self, colours: list[Colour]) -> dict[int, int]:
        settings, ignore = self.settings, self.settings.ignore_index
        ignored = {} if ignore is None else {ignore: IGNORE}
        if settings.binary_threshold:
            return {0: 0, 1: 1}
        if settings.class_values:
            return ignored | {value: label for label, value in enumerate(settings.class_values)}
        greys = {c[0]: label for label, c in enumerate(colours) if len(set(c)) == 1}
        coloured = any(value >= COLOURED for value in self.values)
        if colours and (coloured or self.values <= greys.keys()):
            table = greys | {packed(colour): label for label, colour in enumerate(colours)}
            voids = ignored | {_VOC_BORDER: IGNORE}
            return voids | {v: IGNORE if label == ignore else label for v, label in table.items()}
        if coloured:
            return self._without_colour_table()
        if (white := self._white()) is not None:
            self.corpus.warnings.append(
                f"The masks hold only 0 and {white}, which are read as classes 0 and 1."
            )
            return {0: 0, white: 1}
        labels = sorted(v for v in self.values if v not in ignored and v >= 0)
        if self.count is None and (doubt := self._doubt(labels)):
            return self._refused(doubt)
        self._note_lost_foreground()
        count = self.count or max(2, max(labels, default=0) + 1)
        return {label: label for label in range(count)} | ignored

    def _refused(self, message: str) -> dict[int, int]:
        """Record one message for the set, in place of one for each of its masks."""
        self.corpus.errors.append(message)
        return dict.fromkeys(self.values, IGNORE)

    def _with(self, value: int) -> str:
        return next(sample.mask_name for sample, found in self.masks if value in found.values)

    def _without_colour_table(self) -> dict[int, int]:
        rare = [v for v in self.values if v >= COLOURED and len(set(unpacked(v))) > 1]
        first = min(rare, default=max(self.values))
        colours = sorted({unpacked(value) for value in self.values - {_VOC_BORDER}})
        remedy = "That many suggest blurred edges. Export the masks again, without smoothing."
        if len(colours) <= _MOST_LISTED:
            listed = ",".join(f"[{r},{g},{b}]" for r, g, b in colours)
            remedy = f"List those of the classes, in order: 'data.colours=[{listed}]'"
        return self._refused(
            f"{self._with(first)} holds the colour {unpacked(first)}, and nothing says which class "
            f"that is. The masks hold {len(colours)} colours. {remedy}"
        )

    def _white(self) -> int | None:
        """Return the foreground of masks in black and white, whatever `data.ignore_index` says."""
        others = self.values - {0}
        white = max(others, default=0)
        is_white = white in (255, 65535) and len(others) == 1
        return white if is_white and self.count in (None, 2) else None

    def _doubt(self, labels: list[int]) -> str | None:
        """Return why the highest value cannot be taken for the last class."""
        highest = max(labels, default=0)
        if self._numbers_instances():
            name = max(self.masks, key=lambda mask: len(mask[1].values))[0].mask_name
            text = f"{name} gives each object a number of its own, as instance masks do. {_BINARY}"
            if highest < limits.CLASSES:
                text += f" If the numbers are classes, set data.num_classes={highest + 1}."
            return text
        if highest >= limits.CLASSES or (highest >= _FAR and len(labels) <= highest / 8):
            # Among grey levels, 255 is white unless the user has said otherwise.
            values = sorted(self.values) if self.settings.ignore_index == 255 else labels
            listed = ",".join(map(str, values))
            each = f" If each is a class, set 'data.class_values=[{listed}]'."
            if len(values) > _MOST_LISTED:
                each = ""
            return (
                f"{self._with(highest)} holds the value {highest}, but the masks have only "
                f"{len(labels)} other than ignored ones.{each}"
                " If they are indices, set data.num_classes, and data.ignore_index for a void "
                f"value. {_BINARY}"
            )
        if len(labels) > 100 and 255 in self.values and self._mostly_black_and_white():
            return (
                f"{self._with(labels[len(labels) // 2])} is black and white with soft edges. Set "
                "data.binary_threshold=128."
            )
        return None

    def _numbers_instances(self) -> bool:
        objects = [found for _, found in self.masks if len(found.values) > 1]
        numbered = [len(f.values) - 1 for f in objects if f.blobs]
        if len(numbered) <= len(objects) / 2:
            return False
        in_turn = all(max(found.values) == len(found.values) - 1 for found in objects)
        return max(numbered) >= 16 or (in_turn and len(set(numbered)) >= 4 and max(numbered) >= 5)

    def _mostly_black_and_white(self) -> bool:
        counts = [(v, n) for _, found in self.masks for v, n in found.values.items()]
        return sum(n for v, n in counts if v in (0, 255)) > 0.8 * sum(n for _, n in counts)

    def _note_lost_foreground(self) -> None:
        white = [s.mask_name for s, found in self.masks if found.values.keys() == {0, 255}]
        both = any({1, 255} <= found.values.keys() for _, found in self.masks)
        if white and not both and self.values <= {0, 1, 255} and self.settings.ignore_index == 255:
            doubtful = self.count is not None and 1 in self.values
            (self.corpus.warnings if doubtful else self.corpus.errors).append(
                f"{first_of(white)}: only 0 and 255, and 255 is ignored. If it is the foreground, "
                "set data.binary_threshold=1, with two classes. If not, set data.num_classes."
            )
