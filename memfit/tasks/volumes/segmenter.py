"""Turns a volume into its labels, on its own grid and inside the memory budget."""

from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np
import torch
from torch import Tensor

from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import Plan
from memfit.task.remedies import over_budget
from memfit.task.workload import Predictor
from memfit.tasks.segmentation.metrics import IoU
from memfit.tasks.segmentation.sides import require_twins, swapped_logits
from memfit.tasks.volumes.files import Volume
from memfit.tasks.volumes.metadata import Metadata, monai, resized
from memfit.tasks.volumes.settings import WindowSettings


@dataclass
class Segmenter:
    predictor: Predictor
    dtype: torch.dtype
    metadata: Metadata
    settings: WindowSettings

    def prepare(self) -> Plan:
        require_twins(self.metadata.mirrored, self.settings.flip)
        window = torch.empty(1, self.metadata.channels, *self.metadata.crop, dtype=self.dtype)
        try:
            return self.predictor.prepare_predict(window)
        except BudgetError as error:
            raise over_budget("memory.budget is too small for one window.", error) from None

    def labels(self, volume: Volume, kept: list[np.ndarray] | None = None) -> np.ndarray:
        """Return int16, with `IoU.NON_FINITE` where the logits were not finite.

        Each class's logits are added to `kept`, if that is given.
        """
        image = torch.from_numpy(self.metadata.prepared(volume)).to(self.dtype)[None]
        logits = monai("inferers").sliding_window_inference(
            image, self.metadata.crop, 1, self._logits, self.settings.overlap, "gaussian"
        )[0]
        del image
        # A class at a time, as the volume's own grid may be much the finer.
        labels, best = np.zeros(volume.size, np.int16), np.full(volume.size, -np.inf, np.float32)
        is_finite = np.ones(volume.size, bool)
        for label, plane in enumerate(logits):
            own = resized(plane.float().numpy(), volume.size)
            labels[own > best] = label
            is_finite &= np.isfinite(own)
            np.fmax(best, own, out=best)
            if kept is not None:
                kept.append(own)
        labels[~is_finite] = IoU.NON_FINITE
        return labels

    def _logits(self, window: Tensor) -> Tensor:
        counts = range(4 if self.settings.flip else 1)
        mirrors = list(chain.from_iterable(combinations((2, 3, 4), count) for count in counts))
        order = self.metadata.mirrored
        views = (
            swapped_logits(logits[0], order if len(axes) % 2 else None)[None].flip(axes)
            for axes in mirrors
            for logits in [self.predictor.predict(window.flip(axes)).to(self.dtype)]
        )
        total: Tensor = sum(views, torch.zeros(()))
        return total / len(mirrors)
