"""Losses without branches, so that they trace and never need the whole batch's logits at once.

Each is 0, with a zero gradient, for a batch in which every pixel is ignored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.errors import require
from memfit.segmentation import IGNORE

_TERMS = ("cross_entropy", "focal", "bootstrapped", "dice")
_TINY = 1e-12


@dataclass
class LossSettings:
    name: str = "cross_entropy"
    class_weights: Any = None
    gamma: float = 2.0
    top_k: int = 4096
    threshold: float = 0.3
    dice_weight: float = 1.0

    def __post_init__(self) -> None:
        expected = f"one of {', '.join(_TERMS)}, or several joined by +"
        require(set(self.terms) <= set(_TERMS), "loss.name", self.name, expected)
        require(self.top_k >= 1, "loss.top_k", self.top_k, "at least 1")
        for key in ("gamma", "threshold", "dice_weight"):
            value = getattr(self, key)
            require(0 <= value < math.inf, f"loss.{key}", value, "at least 0")
        weights = self.class_weights
        numbers = isinstance(weights, list) and all(
            isinstance(weight, int | float) and 0 <= weight < math.inf for weight in weights
        )
        valid = weights in (None, "balanced") or (numbers and any(weights))
        require(valid, "loss.class_weights", weights, "balanced, or a number from 0 up a class")

    @property
    def terms(self) -> list[str]:
        return [term.strip() for term in self.name.split("+")]

    def unused(self) -> set[str]:
        owners = dict(gamma="focal", top_k="bootstrapped", threshold="bootstrapped")
        owners |= dict(dice_weight="dice")
        return {key for key, term in owners.items() if term not in self.terms}

    def build(self, class_pixels: Sequence[int]) -> nn.Module:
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
            "dice": Dice(self.dice_weight, weights),
        }
        return Sum([terms[term] for term in self.terms])


class Sum(nn.ModuleList):
    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        return torch.stack([term(logits, masks) for term in self]).sum()


class _PixelLoss(nn.Module):
    weights: Tensor | None

    def __init__(self, weights: Sequence[float] | None = None, ignore_index: int = IGNORE) -> None:
        super().__init__()
        self.register_buffer("weights", None if weights is None else torch.tensor(weights).float())
        self.ignore_index = ignore_index

    def cross_entropies(self, logits: Tensor, masks: Tensor) -> Tensor:
        return F.cross_entropy(
            logits, masks.long(), ignore_index=self.ignore_index, reduction="none"
        )

    def pixel_weights(self, masks: Tensor) -> Tensor:
        counted = masks != self.ignore_index
        return counted if self.weights is None else self.weights[(masks * counted).long()] * counted

    def per_weight(self, total: Tensor, masks: Tensor) -> Tensor:
        weight = self.pixel_weights(masks).sum()
        return total / torch.where(weight > 0, weight, 1)


class CrossEntropy(_PixelLoss):
    """The weighted mean over the batch's labelled pixels."""

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        total = F.cross_entropy(
            logits, masks.long(), self.weights, ignore_index=self.ignore_index, reduction="sum"
        )
        return self.per_weight(total, masks)


class Focal(_PixelLoss):
    """Cross-entropy, with each pixel's scaled by (1 - the true class's probability) ** gamma."""

    def __init__(self, gamma: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gamma = gamma

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        losses = self.cross_entropies(logits, masks)
        doubt = (-(-losses).expm1()).clamp(min=_TINY)
        return self.per_weight(
            (doubt**self.gamma * losses * self.pixel_weights(masks)).sum(), masks
        )


class BootstrappedCrossEntropy(_PixelLoss):
    """Per image, the mean of the pixel losses above `threshold`, or else of the `top_k` highest.

    The threshold applies where more than `top_k` pixels exceed it. Ignored pixels count as losses
    of 0. The batch's loss is the mean over its images.
    """

    def __init__(self, top_k: int, threshold: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.top_k, self.threshold = top_k, threshold

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        losses = self.cross_entropies(logits, masks)
        losses = (losses if self.weights is None else losses * self.pixel_weights(masks)).flatten(1)
        hard = losses > self.threshold
        count = hard.sum(1)
        above_threshold = (losses * hard).sum(1) / count.clamp(min=1)
        highest = losses.topk(min(self.top_k, losses.shape[1]), sorted=False).values.mean(1)
        return torch.where(count > self.top_k, above_threshold, highest).mean()


class Dice(_PixelLoss):
    """One minus the soft Dice score over the whole batch, averaged over the classes it holds."""

    def __init__(self, factor: float = 1.0, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.factor = factor

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        classes = torch.arange(logits.shape[1], device=masks.device).view(1, -1, 1, 1)
        truth, axes = masks[:, None] == classes, (0, 2, 3)
        probabilities = logits.softmax(1) * (masks[:, None] != self.ignore_index)
        overlap, true = (probabilities * truth).sum(axes), truth.sum(axes)
        scores = 2 * overlap / (probabilities.sum(axes) + true).clamp(min=1)
        weights = (true > 0).to(scores.dtype) * (1 if self.weights is None else self.weights)
        return self.factor * ((1 - scores) * weights).sum() / weights.sum().clamp(min=_TINY)
