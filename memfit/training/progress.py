"""Counts how far a run has come. Resuming needs only this, the weights and the optimiser."""

import math
from dataclasses import dataclass, field
from typing import Any

from memfit.task.validation import Evaluation


@dataclass
class Progress:
    step: int = 0
    loss: float = math.nan
    seconds: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0

    validated_step: int = 0
    metrics: dict[str, Any] | None = None
    table: str = ""
    best_step: int | None = None
    best_score: float | None = None

    score_to_beat: float | None = None
    """This is the score of the last gain of more than `train.min_delta`."""
    validations_without_gain: int = 0
    plateaus: int = 0
    cooling: int = 0
    """So many more validations do not count towards a plateau."""
    uncounted: int = 0
    """So many of the validations without a gain fell in a cooldown."""

    losses: list[float] = field(default_factory=list)
    """These are the latest steps' losses, and `scores` the validations' steps and scores."""
    scores: list[list[float]] = field(default_factory=list)

    def stepped(self, loss: float, skipped: bool) -> None:
        self.step, self.loss = self.step + 1, loss
        self.losses.append(loss)
        self.skipped_steps += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0

    def validated(
        self, evaluation: Evaluation, min_delta: float, plateau: int, cooldown: int
    ) -> None:
        """A plateau is `plateau` validations without a gain, not counting a cooldown after one."""
        score = None if evaluation.non_finite else evaluation.score
        self.validated_step, self.metrics = self.step, evaluation.metrics
        self.table = evaluation.table
        self.scores += [] if score is None else [[self.step, score]]
        if score is not None and (self.best_score is None or score > self.best_score):
            self.best_step, self.best_score = self.step, score
        if score is not None and (
            self.score_to_beat is None or score > self.score_to_beat + min_delta
        ):
            self.score_to_beat, self.validations_without_gain, self.uncounted = score, 0, 0
        else:
            self.validations_without_gain += 1
            self.uncounted += self.cooling > 0
        waited = self.validations_without_gain - self.uncounted
        if self.cooling:
            self.cooling -= 1
        elif waited and waited % plateau == 0:
            self.plateaus, self.cooling = self.plateaus + 1, cooldown
