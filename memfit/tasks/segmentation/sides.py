"""Keeps classes such as a left and a right lung true when an image is mirrored."""

import numpy as np
from torch import Tensor

from memfit.errors import UserError


def sides_note(mirrored: list[int]) -> str:
    if -1 in mirrored:
        return "nothing is mirrored, as a class has a side and no twin on the other"
    return "a mirror image swaps the left and the right classes"


def swapped(labels: np.ndarray, mirrored: list[int]) -> np.ndarray:
    return np.where(labels < 0, labels, np.take(mirrored, labels.clip(0))).astype(labels.dtype)


def swapped_logits(logits: Tensor, mirrored: list[int] | None) -> Tensor:
    """The classes are on the first axis."""
    return logits[mirrored] if mirrored else logits


def require_twins(mirrored: list[int] | None, flips: bool) -> None:
    if flips and mirrored and -1 in mirrored:
        raise UserError(
            "validation.flip cannot be used, as a class has a side and no twin on the other. Set "
            "validation.flip=false"
        )
