"""Runs the loop that scores a model on a split."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from memfit.autoscale.plan import Plan
from memfit.files import Record

T = TypeVar("T")
Drawing = Callable[[], np.ndarray]

_PICTURES = 4


@dataclass
class Evaluation:
    score: float | None
    """Higher is better."""
    metrics: Record
    table: str
    non_finite: str | None
    """This is a warning, if any output was not finite."""
    pictures: list[np.ndarray] = field(default_factory=list)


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

    def __init__(self, entries: Sequence[T], load: Callable[[T], L]) -> None:
        """`load` goes to worker processes, so it must not hold the model."""
        self._count = len(entries)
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
        scores = self.empty_scores()
        pictures = {}
        scored = 0
        for index, loaded in over.items(self._load, self._count):
            draw = self.score(scores, index, loaded)
            if index % math.ceil(self._count / _PICTURES) == 0:
                pictures[index] = draw()
            del draw  # It holds the sample's prediction.
            scored += 1

        parts = over.gathered((scored, scores, pictures))
        if not any(count for count, _, _ in parts):  # The pass was cut short.
            return Evaluation(None, {}, "", None)
        total = self.empty_scores()
        for _, own_scores, own_pictures in parts:
            total.merge(own_scores)
            pictures |= own_pictures
        evaluation = total.evaluation()
        evaluation.pictures = [pictures[index] for index in sorted(pictures)]
        return evaluation


def _numbered(entries: Sequence[T], load: Callable[[T], L], index: int) -> tuple[int, L]:
    return index, load(entries[index])
