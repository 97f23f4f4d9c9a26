"""The `loss.*` keys."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from memfit.errors import require
from memfit.importing import call_target, import_target, takes
from memfit.segmentation import IGNORE
from memfit.segmentation.losses import (
    BootstrappedCrossEntropy,
    CrossEntropy,
    Dice,
    Focal,
    HardExamples,
    Lovasz,
    Own,
    Sum,
    WithAuxiliary,
)

_TERMS = ("cross_entropy", "focal", "bootstrapped", "ohem", "dice", "lovasz")


@dataclass
class LossSettings:
    name: str = "cross_entropy"
    class_weights: Any = None
    gamma: float = 2.0
    top_k: int = 4096
    threshold: float = 0.3
    dice_weight: float = 1.0
    ohem_threshold: float = 0.7
    ohem_min_kept: int = 100_000
    aux_weights: Any = field(default_factory=list)
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        expected = f"one of {', '.join(_TERMS)}, or several joined by +"
        require(set(self.terms) <= set(_TERMS), "loss.name", self.name, expected)
        require(self.top_k >= 1, "loss.top_k", self.top_k, "at least 1")
        for key in ("gamma", "threshold", "dice_weight"):
            value = getattr(self, key)
            require(0 <= value < math.inf, f"loss.{key}", value, "at least 0")
        require(
            0 < self.ohem_threshold <= 1,
            "loss.ohem_threshold",
            self.ohem_threshold,
            "above 0, and at most 1",
        )
        require(self.ohem_min_kept >= 1, "loss.ohem_min_kept", self.ohem_min_kept, "at least 1")
        require(
            self._target_ or not self.args, "loss.args", self.args, "empty without loss._target_"
        )
        valid = self.aux_weights in (None, "halving") or _are_weights(self.aux_weights)
        require(valid, "loss.aux_weights", self.aux_weights, "halving, or a number an output")
        weights = self.class_weights
        valid = weights in (None, "balanced") or (_are_weights(weights) and any(weights))
        require(valid, "loss.class_weights", weights, "balanced, or a number from 0 up a class")

    @property
    def terms(self) -> list[str]:
        return [term.strip() for term in self.name.split("+")]

    def unused(self) -> set[str]:
        owners = dict(gamma="focal", top_k="bootstrapped", threshold="bootstrapped")
        owners |= dict(dice_weight="dice", ohem_threshold="ohem", ohem_min_kept="ohem")
        if self._target_:
            return {*owners, "name", "class_weights"}
        return {key for key, term in owners.items() if term not in self.terms}

    def build(self, class_pixels: Sequence[int]) -> nn.Module:
        target = self._target_
        loss = self._own(target, len(class_pixels)) if target else self._sum(class_pixels)
        if not self.aux_weights:
            return loss
        return WithAuxiliary(loss, None if self.aux_weights == "halving" else self.aux_weights)

    def _own(self, target: str, classes: int) -> nn.Module:
        """A class is built with the arguments. A function gets them at each call."""
        found = import_target("loss", target)
        offered = dict(ignore_index=IGNORE, num_classes=classes)
        if inspect.isclass(found):
            return Own(call_target("loss", found, self.args, offered))
        taken = {name: value for name, value in offered.items() if takes(found, name)}
        return Own(partial(found, **taken | self.args))

    def _sum(self, class_pixels: Sequence[int]) -> nn.Module:
        weights = self.class_weights
        if weights == "balanced":  # Median frequency balancing.
            pixels = torch.tensor(class_pixels, dtype=torch.float64)
            weights = torch.where(pixels > 0, pixels[pixels > 0].median() / pixels, 0).tolist()
        count = len(class_pixels)
        fits = weights is None or len(weights) == count
        require(fits, "loss.class_weights", weights, f"{count} numbers long, one a class")
        terms = {
            "cross_entropy": CrossEntropy(weights),
            "focal": Focal(self.gamma, weights),
            "bootstrapped": BootstrappedCrossEntropy(self.top_k, self.threshold, weights),
            "ohem": HardExamples(self.ohem_threshold, self.ohem_min_kept, weights),
            "dice": Dice(self.dice_weight, weights),
            "lovasz": Lovasz(weights),
        }
        return Sum([terms[term] for term in self.terms])


def _are_weights(given: Any) -> bool:
    return isinstance(given, list) and all(
        isinstance(weight, int | float) and 0 <= weight < math.inf for weight in given
    )
