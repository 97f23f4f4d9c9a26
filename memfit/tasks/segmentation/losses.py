"""The losses have no branches, so they trace and never need the whole batch's logits at once.

Each is 0, with a zero gradient, for a batch in which every pixel is ignored.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.errors import UserError
from memfit.tasks.segmentation import IGNORE

_TINY = 1e-12


class Sum(nn.ModuleList):
    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        return torch.stack([term(logits, masks) for term in self]).sum()


class WithAuxiliary(nn.Module):
    """Without weights, each output counts half as much as the one before, and all sum to 1."""

    def __init__(self, loss: nn.Module, weights: Sequence[float] | None) -> None:
        super().__init__()
        self.loss, self.weights = loss, weights

    def forward(self, outputs: list[Tensor], masks: Tensor) -> Tensor:
        halves = [0.5**depth for depth in range(len(outputs))]
        weights = [1, *self.weights] if self.weights else [half / sum(halves) for half in halves]
        if len(weights) != len(outputs):
            fitting = [*weights[1:], *[0.4] * len(outputs)][: len(outputs) - 1]
            raise UserError(
                f"loss.aux_weights has {len(weights) - 1} numbers, and the model {len(fitting)} "
                f"auxiliary outputs. Set 'loss.aux_weights=[{','.join(map(str, fitting))}]'"
            )
        pairs = zip(weights, outputs, strict=True)
        return torch.stack([weight * self.loss(logits, masks) for weight, logits in pairs]).sum()


class Own(nn.Module):
    """Gives the user's loss the masks in the type that torch's own losses take."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, logits: Tensor, masks: Tensor) -> Any:
        return self.loss(logits, masks.long())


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
    """This computes the weighted mean over the batch's labelled pixels."""

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        total = F.cross_entropy(
            logits, masks.long(), self.weights, ignore_index=self.ignore_index, reduction="sum"
        )
        return self.per_weight(total, masks)


class Focal(_PixelLoss):
    """Scales each pixel's cross-entropy by (1 - the true class's probability) ** gamma."""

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
    """Averages each image's pixel losses above `threshold`, or else its `top_k` highest.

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


class HardExamples(_PixelLoss):
    """This computes the mean over the pixels whose true class has a probability below `threshold`.

    If fewer than `least` for each image are, it is over that many of the batch's hardest.
    """

    def __init__(self, threshold: float, least: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.threshold, self.least = threshold, least

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        losses = self.cross_entropies(logits, masks)
        rank = max(1, losses.numel() - self.least * len(losses))
        first_left_out = losses.detach().flatten().kthvalue(rank).values
        is_hard = losses > first_left_out.clamp(max=-math.log(self.threshold))
        return _weighted_mean(losses, self.pixel_weights(masks) * is_hard)


class Lovasz(_PixelLoss):
    """Averages the Lovász extension of one minus the whole batch's IoU over its classes."""

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        counted, losses, present = masks != self.ignore_index, [], []
        for label, probabilities in enumerate(logits.softmax(1).unbind(1)):
            truth = masks == label
            errors = torch.where(truth, 1 - probabilities, probabilities) * counted
            losses.append((errors * _lovasz_weights(errors.detach(), truth)).sum())
            present.append(truth.sum() > 0)
        weights = torch.stack(present) * (1 if self.weights is None else self.weights)
        return _weighted_mean(torch.stack(losses), weights)


def _weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum()
    return (losses * weights).sum() / torch.where(total > 0, total, 1)


def _lovasz_weights(errors: Tensor, truth: Tensor) -> Tensor:
    """Return how much IoU falls as each pixel turns wrong, from the largest error down."""
    order = errors.flatten().sort(descending=True, stable=True).indices
    is_true = truth.flatten().gather(0, order)
    # Differences of the IoUs themselves would vanish in float32, over millions of pixels.
    dtype = torch.promote_types(errors.dtype, torch.float32)
    overlap = (is_true.sum() - is_true.cumsum(0)).to(dtype)
    union = (is_true.sum() + (~is_true).cumsum(0)).to(dtype)
    steps = torch.where(is_true, 1, overlap / (union - 1).clamp(min=1)) / union
    return torch.zeros_like(steps).scatter(0, order, steps).view_as(errors)


class Dice(_PixelLoss):
    """Averages one minus the whole batch's soft Dice score over the classes that it holds."""

    def __init__(self, factor: float = 1.0, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.factor = factor

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        per_class = -1, *[1] * (masks.ndim - 1)
        classes = torch.arange(logits.shape[1], device=masks.device).view(per_class)
        truth, axes = masks[:, None] == classes, (0, *range(2, logits.ndim))
        probabilities = logits.softmax(1) * (masks[:, None] != self.ignore_index)
        overlap, true = (probabilities * truth).sum(axes), truth.sum(axes)
        scores = 2 * overlap / (probabilities.sum(axes) + true).clamp(min=1)
        weights = (true > 0).to(scores.dtype) * (1 if self.weights is None else self.weights)
        return self.factor * ((1 - scores) * weights).sum() / weights.sum().clamp(min=_TINY)
