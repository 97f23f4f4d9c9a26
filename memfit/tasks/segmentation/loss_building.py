"""Builds the loss that the `loss.*` keys describe."""

import inspect
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from memfit.errors import require
from memfit.importing import call_target, import_target, takes
from memfit.tasks.segmentation import IGNORE, losses
from memfit.tasks.segmentation.settings import LossSettings


def build_loss(settings: LossSettings, class_pixels: Sequence[int]) -> nn.Module:
    target = settings._target_
    loss = _own(settings, target, len(class_pixels)) if target else _sum(settings, class_pixels)
    if not settings.aux_weights:
        return loss
    return losses.WithAuxiliary(
        loss, None if settings.aux_weights == "halving" else settings.aux_weights
    )


def _own(settings: LossSettings, target: str, classes: int) -> nn.Module:
    """A class is built with the arguments. A function gets them at each call."""
    found = import_target("loss", target)
    offered = dict(ignore_index=IGNORE, num_classes=classes)
    if inspect.isclass(found):
        return losses.Own(call_target("loss", found, settings.args, offered))
    taken = {name: value for name, value in offered.items() if takes(found, name)}
    return losses.Own(partial(found, **taken | settings.args))


def _sum(settings: LossSettings, class_pixels: Sequence[int]) -> nn.Module:
    weights = settings.class_weights
    if weights == "balanced":  # Median frequency balancing.
        pixels = torch.tensor(class_pixels, dtype=torch.float64)
        weights = torch.where(pixels > 0, pixels[pixels > 0].median() / pixels, 0).tolist()
    count = len(class_pixels)
    fits = weights is None or len(weights) == count
    require(fits, "loss.class_weights", weights, f"{count} numbers long, one a class")
    terms = {
        "cross_entropy": losses.CrossEntropy(weights),
        "focal": losses.Focal(settings.gamma, weights),
        "bootstrapped": losses.BootstrappedCrossEntropy(
            settings.top_k, settings.threshold, weights
        ),
        "ohem": losses.HardExamples(settings.ohem_threshold, settings.ohem_min_kept, weights),
        "dice": losses.Dice(settings.dice_weight, weights),
        "lovasz": losses.Lovasz(weights),
    }
    return losses.Sum([terms[term] for term in settings.terms])
