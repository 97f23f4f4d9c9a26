"""Turns an image into its labels, inside the memory budget."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import Plan
from memfit.config.data import sides_of
from memfit.data import limits
from memfit.data.geometry import Size, resize_image, scaled
from memfit.data.preprocessing import Preprocessing
from memfit.errors import UserError
from memfit.task.remedies import too_large
from memfit.task.workload import Predictor, Predictors
from memfit.tasks.segmentation.metrics import labels_from
from memfit.tasks.segmentation.networks import FullSize, Labeller, padded
from memfit.tasks.segmentation.settings import ValidationSettings
from memfit.tasks.segmentation.sides import require_twins, swapped_logits
from memfit.tasks.segmentation.windows import SlidingLogits

_BAND_LOGITS = 1 << 19
_FRUGAL_BYTES = 400 * 10**6


@dataclass
class Segmenter:
    model: FullSize
    preprocessing: Preprocessing
    scale_of: Callable[[Sequence[int]], float]
    settings: ValidationSettings
    predictor_for: Predictors
    mirrored: list[int] | None = None

    def __post_init__(self) -> None:
        require_twins(self.mirrored, self.settings.flip)
        self._of_labels = self.predictor_for(Labeller(self.model))
        self._of_logits = self.predictor_for(self.model)
        self._dtype = next(self.model.parameters()).dtype

    def frugal(self, size: Size) -> "Segmenter":
        """Return one for tiles, which are there to save host memory, and so get little of it."""
        twin = replace(self, predictor_for=partial(self.predictor_for, on_host=_FRUGAL_BYTES))
        try:
            twin.prepare(size, logits=True)
        except UserError:
            return self
        return twin

    def scales(self, size: Sequence[int]) -> list[float]:
        return [self.scale_of(size) * factor for factor in self.settings.scales]

    def _is_direct(self, size: Sequence[int]) -> bool:
        return self.scales(size) == [1] and not self.settings.flip and not self.settings.window

    def largest_of(self, sizes: Iterable[Size]) -> Size:
        """Return the one that is largest as the network sees it."""
        return max(sizes, key=lambda size: size[0] * size[1] * self.scale_of(size) ** 2)

    def prepare(self, size: Size, logits: bool = False) -> Plan:
        """Plan for an image of this size, or say which windows would fit."""
        largest = scaled(size, max(self.scales(size)))
        limits.require_size("At this data.scale, an image", *largest, self.preprocessing.channels)
        window = sides_of(self.settings.window) or largest
        seen = min(window[0], largest[0]), min(window[1], largest[1])
        try:
            is_direct = self._is_direct(size) and not logits
            return self._plan(self._of_labels if is_direct else self._of_logits, seen)
        except BudgetError as error:
            side = self._window_that_fits(max(seen))
            changes = [f"validation.window={side}"] if side else []
            raise too_large("an image", size, error, changes) from None

    def labels(self, image: np.ndarray) -> np.ndarray:
        """Return int16 at the image's size, with `IoU.NON_FINITE` for logits that were that."""
        if self._is_direct(image.shape[:2]):
            return self._run(self._of_labels, self.preprocessing.levels(image)).numpy()
        labels = np.empty(image.shape[:2], np.int16)
        for rows, logits in self._bands(image):
            labels[rows] = labels_from(logits[None])[0].numpy()
        return labels

    def probabilities(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels, and each class's probabilities in float32."""
        labels = np.empty(image.shape[:2], np.int16)
        shares = np.empty((self.model.classes, *labels.shape), np.float32)
        for rows, logits in self._bands(image):
            labels[rows], shares[:, rows] = labels_from(logits[None])[0], logits.softmax(0)
        return labels, shares

    def _bands(self, image: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """Yield the mean logits of all views, from the top down."""
        levels, (height, width) = self.preprocessing.levels(image), image.shape[:2]
        views = []
        for scale in self.scales((height, width)):
            view = resize_image(levels, scaled((height, width), scale))
            window = sides_of(self.settings.window) or view.shape[:2]
            views.append(SlidingLogits(view, window, self.settings.overlap, self.logits))
        band = max(1, _BAND_LOGITS // (self.model.classes * width))
        for start in range(0, height, band):
            stop = min(start + band, height)
            logits = torch.stack([v.resized_rows(start, stop, (height, width)) for v in views])
            yield slice(start, stop), logits.mean(0)

    def plain_logits(self, levels: np.ndarray) -> Tensor:
        """Return the network's logits for these pixels, as they are."""
        return self._run(self._of_logits, levels).to(self._dtype)

    def logits(self, levels: np.ndarray) -> Tensor:
        logits = self.plain_logits(levels)
        if self.settings.flip:
            flipped = swapped_logits(self._run(self._of_logits, levels[:, ::-1]), self.mirrored)
            for own, mirrored in zip(logits, flipped, strict=True):
                own.add_(mirrored.flip(-1)).div_(2)
        return logits

    def _run(self, predictor: Predictor, levels: np.ndarray) -> Tensor:
        images = padded(self.preprocessing.tensor(levels)[None], self.model.fit)
        output: Tensor = predictor.predict(images.to(self._dtype))
        return output[0, ..., : levels.shape[0], : levels.shape[1]]

    def _plan(self, predictor: Predictor, size: Size) -> Plan:
        shape = 1, self.preprocessing.channels, *self.model.fit(size)
        return predictor.prepare_predict(torch.empty(shape, dtype=self._dtype))

    def _window_that_fits(self, longest: int) -> int | None:
        side = 1 << (longest - 1).bit_length()
        while (side := side // 2) >= max(self.model.fit((1, 1))):
            try:
                self._plan(self._of_logits, (side, side))
            except BudgetError:
                continue
            return side
        return None
