"""Holds the classes of a set, and how its masks' stored values map to them."""

import colorsys
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.masks import Colour


@dataclass(frozen=True)
class Classes:
    names: list[str]
    colours: list[Colour]
    of_values: dict[int, int]
    """This gives the class, or `IGNORE`, of each value that a mask may store."""
    gap: int | None = None
    """This value is ignored among the classes' own, which count from one less above it."""
    regions: list[list[int]] | None = None
    """Where regions overlap, each class is scored as the union of these classes."""

    def closed_up(self, ignored: int) -> "Classes":
        """Return the classes without the one that is ignored."""
        kept = [label for label in range(len(self.names)) if label != ignored]
        new = {old: label for label, old in enumerate(kept)}
        table = {value: new.get(label, IGNORE) for value, label in self.of_values.items()}
        names, colours = [self.names[k] for k in kept], [self.colours[k] for k in kept]
        return Classes(names, colours, table, ignored)

    @property
    def numbers(self) -> list[int]:
        """Return the classes' numbers in the set's own masks or legend."""
        labels = range(len(self.names))
        return [label + (self.gap is not None and label >= self.gap) for label in labels]

    @property
    def stored_values(self) -> list[int]:
        """Return the lowest value that the masks have for each class."""
        values = {label: value for value, label in sorted(self.of_values.items(), reverse=True)}
        return [values.get(label, label) for label in range(len(self.names))]

    @property
    def impossible(self) -> set[int]:
        """Return the classes that no mask can hold."""
        return set(range(len(self.names))) - set(self.of_values.values())

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Return the class of each stored value, in int16."""
        if values.dtype == np.uint8:
            return cv2.LUT(values, self._of_bytes) if values.ndim == 2 else self._of_bytes[values]
        known, labels = np.array(sorted(self.of_values.items())).T
        at = np.searchsorted(known, values).clip(max=len(known) - 1)
        return np.where(known[at] == values, labels[at], IGNORE).astype(np.int16)

    def pixels(self, values: dict[int, int]) -> np.ndarray:
        """Return how many pixels each class has, given how many each stored value has."""
        counts = np.zeros(len(self.names), np.int64)
        for value, count in values.items():
            if (label := self.of_values.get(value, IGNORE)) != IGNORE:
                counts[label] += count
        return counts

    @cached_property
    def _of_bytes(self) -> np.ndarray:
        return np.array([self.of_values.get(value, IGNORE) for value in range(256)], np.int16)


def distinct_colours(count: int) -> list[Colour]:
    golden = (5**0.5 - 1) / 2
    shades = (
        colorsys.hsv_to_rgb((0.58 + i * golden) % 1, 0.85, 1 - 0.25 * (i // 5 % 3))
        for i in range(count)
    )
    return [(round(255 * r), round(255 * g), round(255 * b)) for r, g, b in shades]
