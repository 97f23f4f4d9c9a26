"""Computes intersection over union that is never NaN."""

import torch
from torch import Tensor


class IoU:
    """Counts pixels in one integer confusion matrix, so batching cannot change a score.

    A class that is neither true nor predicted anywhere is absent: its score is None and it is left
    out of the mean. A pixel whose logits are not finite counts as a miss of its true class.

    Args:
        num_classes: Labels run from 0 to one less than this.
        ignore_index: Pixels with this true label count nowhere.
    """

    NON_FINITE = -1
    """This is the label that stands for a pixel with non-finite logits."""

    def __init__(self, num_classes: int, ignore_index: int | None = 255) -> None:
        if num_classes < 1:
            raise ValueError(f"num_classes must be at least 1, not {num_classes}")
        self.num_classes, self.ignore_index = num_classes, ignore_index
        self.reset()

    def reset(self) -> None:
        # The first column is for non-finite predictions.
        self._counts = torch.zeros(self.num_classes, self.num_classes + 1, dtype=torch.int64)

    def update(self, prediction: Tensor, target: Tensor) -> None:
        """`prediction` holds labels shaped like `target`, or logits with the classes on axis 1."""
        classes = self.num_classes
        if prediction.ndim == target.ndim + 1 > 1 and prediction.shape[1] == classes:
            prediction = labels_from(prediction.detach())
        if prediction.shape != target.shape or prediction.is_floating_point():
            raise ValueError(
                f"For targets of shape {tuple(target.shape)}, give integer labels of that shape or "
                f"logits with {classes} classes on axis 1, not {prediction.dtype} of shape "
                f"{tuple(prediction.shape)}"
            )
        true, predicted = target.to(prediction.device).long().flatten(), prediction.flatten()
        if self.ignore_index is not None:
            counted = true != self.ignore_index
            true, predicted = true[counted], predicted[counted]
        for name, labels, least in (
            ("target", true, 0),
            ("prediction", predicted, self.NON_FINITE),
        ):
            for label in map(int, labels.aminmax() if len(labels) else ()):
                if not least <= label < classes:
                    raise ValueError(
                        f"The {name} holds the label {label}, outside 0 to {classes - 1}. "
                        "Check num_classes and ignore_index."
                    )
        cells = true * (classes + 1) + predicted + 1
        self._counts += cells.bincount(minlength=self._counts.numel()).view_as(self._counts).cpu()

    def merge(self, other: "IoU") -> None:
        """Add the pixels that another has counted, say in another process."""
        self._counts += other._counts

    @property
    def confusion(self) -> Tensor:
        """Return pixels by true class (rows) and predicted class (columns)."""
        return self._counts[:, 1:].clone()

    @property
    def non_finite(self) -> int:
        """Return how many of the counted pixels had non-finite logits."""
        return int(self._counts[:, 0].sum())

    def per_class(self) -> list[float | None]:
        hits = self.confusion.diagonal()
        unions = self._counts.sum(1) + self.confusion.sum(0) - hits
        return [
            hit / union if union else None
            for hit, union in zip(hits.tolist(), unions.tolist(), strict=True)
        ]

    def of_union(self, labels: list[int]) -> float | None:
        """Return the IoU of these classes taken as one."""
        confusion = self.confusion
        hits = int(confusion[labels][:, labels].sum())
        union = int(self._counts[labels].sum() + confusion[:, labels].sum()) - hits
        return hits / union if union else None

    def compute(self) -> float | None:
        """Return the mean over the classes that are present, or None if no pixel was counted."""
        return mean_of_present(self.per_class())


def mean_of_present(scores: list[float | None]) -> float | None:
    present = [score for score in scores if score is not None]
    return sum(present) / len(present) if present else None


def labels_from(logits: Tensor) -> Tensor:
    """Return the best class along axis 1, or `IoU.NON_FINITE`."""
    highest, labels = logits.max(dim=1)
    finite = highest.isfinite() & logits.amin(dim=1).isfinite()
    return labels.masked_fill(~finite, IoU.NON_FINITE)
