"""From an image to its labels, inside the memory budget."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memfit.autoscale import BudgetError, Plan
from memfit.data.geometry import Size, resize_image, scaled
from memfit.data.preprocessing import Preprocessing
from memfit.segmentation.metrics import labels_from
from memfit.segmentation.networks import FullSize, Labeller, padded
from memfit.segmentation.settings import ValidationSettings
from memfit.segmentation.windows import SlidingLogits
from memfit.task.interface import Predictor, Predictors
from memfit.task.remedies import too_large

_BAND_LOGITS = 1 << 19


@dataclass
class Segmenter:
    model: FullSize
    preprocessing: Preprocessing
    scale: float
    settings: ValidationSettings
    predictor_for: Predictors

    def __post_init__(self) -> None:
        settings = self.settings
        self._scales = [self.scale * factor for factor in settings.scales]
        self._direct = self._scales == [1] and not settings.flip and not settings.window
        self._predictor = self.predictor_for(Labeller(self.model) if self._direct else self.model)
        self._dtype = next(self.model.parameters()).dtype

    def prepare(self, size: Size) -> Plan:
        """Plan for an image of this size, or say which windows would fit."""
        largest = scaled(size, max(self._scales))
        window = self.settings.window_size or largest
        seen = min(window[0], largest[0]), min(window[1], largest[1])
        try:
            return self._plan(self._predictor, seen)
        except BudgetError as error:
            side = self._window_that_fits(max(seen))
            changes = [f"validation.window={side}"] if side else []
            raise too_large("an image", size, error, changes) from None

    def labels(self, image: np.ndarray) -> np.ndarray:
        """In int16, at the image's own size. `IoU.NON_FINITE` stands where the logits were that."""
        levels, (height, width) = self.preprocessing.levels(image), image.shape[:2]
        if self._direct:
            return self._run(levels).numpy()
        views = []
        for scale in self._scales:
            view = resize_image(levels, scaled((height, width), scale))
            window = self.settings.window_size or view.shape[:2]
            views.append(SlidingLogits(view, window, self.settings.overlap, self._logits))
        labels = np.empty((height, width), np.int16)
        band = max(1, _BAND_LOGITS // (self.model.classes * width))
        for start in range(0, height, band):
            stop = min(start + band, height)
            logits = torch.stack([v.resized_rows(start, stop, (height, width)) for v in views])
            labels[start:stop] = labels_from(logits.mean(0, keepdim=True))[0].numpy()
        return labels

    def _logits(self, levels: np.ndarray) -> Tensor:
        logits = self._run(levels).to(self._dtype)
        if self.settings.flip:
            for own, mirrored in zip(logits, self._run(levels[:, ::-1]), strict=True):
                own.add_(mirrored.flip(-1)).div_(2)
        return logits

    def _run(self, levels: np.ndarray) -> Tensor:
        images = padded(self.preprocessing.tensor(levels)[None], self.model.fit)
        output: Tensor = self._predictor.predict(images.to(self._dtype))
        return output[0, ..., : levels.shape[0], : levels.shape[1]]

    def _plan(self, predictor: Predictor, size: Size) -> Plan:
        shape = 1, self.preprocessing.channels, *self.model.fit(size)
        return predictor.prepare_predict(torch.empty(shape, dtype=self._dtype))

    def _window_that_fits(self, longest: int) -> int | None:
        predictor, side = self.predictor_for(self.model), 1 << (longest - 1).bit_length()
        while (side := side // 2) >= max(self.model.fit((1, 1))):
            try:
                self._plan(predictor, (side, side))
            except BudgetError:
                continue
            return side
        return None
