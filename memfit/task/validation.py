"""Runs the loop that scores a model on a split."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from memfit.autoscale.plan import Plan
from memfit.files import Record

T = TypeVar("T")
Drawing = Callable[[], np.ndarray]

_PICTURES = 4


@dataclass
class Confusion:
    """Each row is something true, and each column something predicted."""

    rows: list[str]
    columns: list[str]
    counts: np.ndarray
    totals: np.ndarray
    """A row's counts are shares of its total."""
    caption: str


class Scored(NamedTuple):
    """This is how one sample has fared."""

    place: int
    name: str
    score: float | None
    row: Record


@dataclass
class Evaluation:
    score: float | None
    """Higher is better."""
    metrics: Record
    table: str
    non_finite: str | None
    """This is a warning, if any output was not finite."""
    by_class: tuple[str, dict[str, float | None]] | None = None
    """This is a score's name, and its value for each class or node."""
    confusion: Confusion | None = None
    row: Record | None = None
    """For one sample, these go into `scores.csv` in place of all the metrics."""
    pictures: list[np.ndarray] = field(default_factory=list)
    samples: list[Scored] = field(default_factory=list)
    drawn: dict[int, np.ndarray] = field(default_factory=dict)
    """These are the pictures of the worst and the best samples, by their places."""

    def extremes(self) -> tuple[list[Scored], list[Scored]]:
        """Return the worst samples and the best, each from the extreme inwards."""
        ranked = sorted((each for each in self.samples if each.place in self.drawn), key=_rank)
        count = min(_PICTURES, math.ceil(len(ranked) / 2))
        return ranked[:count], ranked[count:][::-1][:_PICTURES]


def _rank(sample: Scored) -> tuple[float, int]:
    return sample.score or 0, sample.place


class Scores(Protocol):
    """This holds what one process has counted so far."""

    def merge(self, other: Self) -> None: ...

    def evaluation(self) -> Evaluation: ...


class Pass(Protocol):
    """Goes once over a set, of which each process takes a part."""

    def items(self, load: Callable[[int], T], count: int) -> Iterator[T]:
        """This process's part of `load(0)` to `load(count - 1)`. Workers may call `load`."""

    def gathered(self, result: T) -> list[T]:
        """Return every process's result."""


L = TypeVar("L")
S = TypeVar("S", bound=Scores)


class Validation(ABC, Generic[L, S]):
    """A task says how one sample is loaded and scored."""

    def __init__(self, entries: Sequence[Any], load: Callable[[Any], L]) -> None:
        """Each entry has a `name`. `load` goes to workers, so it must not hold the model."""
        self._names = [entry.name for entry in entries]
        self._load = partial(_numbered, entries, load)

    @abstractmethod
    def prepare(self) -> Plan:
        """Plan for the largest input, or raise a `UserError` with the remedies."""

    @abstractmethod
    def empty_scores(self) -> S: ...

    @abstractmethod
    def score(self, scores: S, index: int, loaded: L) -> Drawing:
        """Add a sample to the scores, and return how to draw it beside its labels."""

    def run(self, over: Pass) -> Evaluation:
        scores, count = self.empty_scores(), len(self._names)
        samples, extremes = list[Scored](), list[Scored]()
        pictures: dict[int, np.ndarray] = {}
        spread = range(0, count, math.ceil(count / _PICTURES))
        for index, loaded in over.items(self._load, count):
            draw = self.score(own := self.empty_scores(), index, loaded)
            alone = own.evaluation()
            scores.merge(own)
            sample = Scored(index, self._names[index], alone.score, alone.row or alone.metrics)
            samples.append(sample)
            if alone.score is not None:
                extremes = sorted([*extremes, sample], key=_rank)
            del extremes[_PICTURES:-_PICTURES]
            wanted = {*spread, *(each.place for each in extremes)}
            pictures = {place: picture for place, picture in pictures.items() if place in wanted}
            if index in wanted:
                pictures[index] = draw()
            del draw  # It holds the sample's prediction.

        parts = over.gathered((samples, scores, pictures))
        if not any(own for own, _, _ in parts):  # The pass was cut short.
            return Evaluation(None, {}, "", None)
        total = self.empty_scores()
        for _, own_scores, own_pictures in parts:
            total.merge(own_scores)
            pictures |= own_pictures
        evaluation = total.evaluation()
        evaluation.samples = sorted(sample for own, _, _ in parts for sample in own)
        evaluation.pictures = [pictures[index] for index in spread if index in pictures]
        scored = (each.place for each in evaluation.samples if each.score is not None)
        evaluation.drawn = {place: pictures[place] for place in scored if place in pictures}
        return evaluation


def _numbered(entries: Sequence[T], load: Callable[[T], L], index: int) -> tuple[int, L]:
    return index, load(entries[index])
