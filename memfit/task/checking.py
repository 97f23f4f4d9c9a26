"""Holds a set that has been read and checked: its splits, its faults and its report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from memfit.data.geometry import Size
from memfit.data.splitting import SPLITS, digest_of_names
from memfit.files import Record

_FEW_SAMPLES = 10


@dataclass(eq=False)
class Entry:
    """Describes a sample that has been decoded once. A task adds what it found."""

    name: str
    """This stays the same wherever the set is moved to."""
    location: str
    """Messages name the sample by this."""
    size: Size
    digest: str
    """This is a hash of its pixels, and is empty if they could not be read."""


E = TypeVar("E", bound=Entry)
F = TypeVar("F")


class CheckedSet(Generic[E, F]):
    noun: str
    """This is what the task calls a sample."""
    metadata: F
    """This is what was learnt from the data."""

    def __init__(self, layout: str, errors: list[str], warnings: list[str]) -> None:
        self.layout, self.errors, self.warnings = layout, errors, warnings
        self.splits: dict[str, list[E]] = {name: [] for name in SPLITS}
        self.held_out: list[str] | None = None
        """These are the validation samples' names, if memfit chose them."""

    def overview(self) -> list[str]:
        """Return the task's part of what `check` prints."""
        return []

    def details(self) -> Record:
        """Return the task's part of the report on the whole set."""
        return {}

    def counts(self, entries: list[E]) -> Record:
        """Return the task's part of the report on each split, and on all of them."""
        return {}

    def size_name(self, size: Sequence[int]) -> str:
        return f"{size[1]}x{size[0]}"

    @property
    def entries(self) -> list[E]:
        return [entry for split in self.splits.values() for entry in split]

    def split(self, name: str) -> list[E]:
        """A set too small to part is validated on its training samples."""
        if name == "val" and not self.splits["val"]:
            return self.splits["train"]
        return self.splits[name]

    def count(self, split: str) -> int:
        return len(self.split(split))

    def record(self) -> Record:
        """Return what a run stores: the metadata, and what tells its samples."""
        digest = digest_of_names(entry.name for entry in self.splits["train"])
        record: Record = self.metadata.plain()  # type: ignore[attr-defined]
        pixels = sorted({entry.digest for entry in self.splits["train"]})
        samples = {"training_digest": digest, "held_out": self.held_out, "training_pixels": pixels}
        return record | samples

    def unseen(self, training_pixels: list[str]) -> set[str]:
        """Return the names to score: all, unless the set is a run's training samples and more."""
        entries, seen = self.splits["train"], set(training_pixels)
        is_the_runs = seen < {entry.digest for entry in entries}
        return {entry.name for entry in entries if not (is_the_runs and entry.digest in seen)}

    def summary(self) -> str:
        return f"{self.count('train')} training and {self.count('val')} validation {self.noun}s"

    def report(self) -> Record:
        """Return what `check.json` holds."""
        entries = self.entries
        sizes = Counter(entry.size for entry in entries if entry.digest)
        return {
            "layout": self.layout,
            "samples": len(entries),
            **self.counts(entries),
            "splits": {
                name: {"samples": len(split), **self.counts(split)}
                for name, split in self.splits.items()
                if split
            },
            "sizes": {self.size_name(size): count for size, count in sizes.most_common()},
            "held_out": self.held_out,
            **self.details(),
        }

    def set_aside(self, names: set[str]) -> None:
        """Make a validation split of the training samples with these names."""
        entries = self.splits["train"]
        self.splits["train"] = [entry for entry in entries if entry.name not in names]
        self.splits["val"] = [entry for entry in entries if entry.name in names]
        self.held_out = sorted(names)
        if entries and names and not self.splits["val"]:
            self.errors.append(
                f"The set has none of the run's validation {self.noun}s, such as {min(names)}. "
                "Restore them, or score another set with input=."
            )
        elif entries and not names:
            self.warnings.append(
                f"No {self.noun} can be set aside, so validation uses the training {self.noun}s "
                "and flatters the model. Add more, or with data.group_by more groups."
            )

    def note_duplicates(self) -> None:
        """An entry that equals its twin was listed twice, which gives it twice the weight."""
        first: dict[str, tuple[str, E]] = {}
        for split, entries in self.splits.items():
            for entry in entries:
                twin_split, twin = first.setdefault(entry.digest, (split, entry))
                if not entry.digest or (twin_split, twin) == (split, entry):
                    continue
                text = f"{entry.location} is a duplicate of {twin.location}."
                if twin_split != split:
                    text += f" It is in both {twin_split} and {split}, which flatters the score."
                self.warnings.append(f"{text} Remove one.")

    def note_if_few(self) -> None:
        if 0 < self.count("train") < _FEW_SAMPLES:
            self.warnings.append(f"There are only {self.count('train')} training {self.noun}s.")
