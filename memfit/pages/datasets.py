"""Whole pages as tensors, with their targets at the network's output size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from memfit.data.augmentation import Augmentation, AugmentSettings
from memfit.data.geometry import Size
from memfit.data.order import sample_generator
from memfit.pages.check import Page
from memfit.pages.facts import View, inverted, read_page
from memfit.pages.layout import Layout
from memfit.pages.settings import PageAugmentSettings
from memfit.pages.targets import cell_counts

_CACHED_BYTES = 256 * 10**6


@dataclass(frozen=True)
class Rendering:
    view: View
    line_width: float
    cells: Callable[[Size], Size]
    """The size of the network's output."""

    def pixels(self, page: Page) -> np.ndarray:
        assert page.document.image is not None
        return self.view.pixels(read_page(page.document.image))

    def layout(self, page: Page) -> Layout:
        return page.layout.moved(partial(self.view.inward, original=page.size))

    def counts(self, layout: Layout, size: Size) -> np.ndarray:
        return cell_counts(
            layout, self.view.facts.class_names, size, self.cells(size), self.line_width
        )


class TrainingSet(Dataset[tuple[Tensor, Tensor]]):
    """Indexed by `(epoch, index)`. With `one_width`, every page is padded to the widest."""

    def __init__(
        self,
        pages: list[Page],
        rendering: Rendering,
        augment: PageAugmentSettings,
        one_width: bool,
        seed: int,
    ) -> None:
        self._pages, self._rendering, self._settings, self._seed = pages, rendering, augment, seed
        self._width = max(rendering.view.size(page.size)[1] for page in pages) if one_width else 0
        self._steps = Augmentation(AugmentSettings(horizontal_flip=0, steps=augment.steps), 0)
        self._cache: dict[int, np.ndarray] = {}
        if augment.steps:
            pixels = self._pixels(0)
            self._steps.try_on(pixels, np.zeros(pixels.shape[:2], np.uint8))

    def __len__(self) -> int:
        return len(self._pages)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
        pixels, layout = self.augmented(*key)
        return inverted(pixels), torch.from_numpy(self._rendering.counts(layout, pixels.shape[:2]))

    def augmented(self, epoch: int, index: int) -> tuple[np.ndarray, Layout]:
        rng, settings = sample_generator(self._seed, epoch, index), self._settings
        pixels, layout = self._pixels(index), self._rendering.layout(self._pages[index])
        (height, width), (low, high) = pixels.shape[:2], settings.scale_range
        angle, zoom = rng.uniform(-settings.rotation, settings.rotation), rng.uniform(low, high)
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, zoom)
        size = max(width, self._width), height
        pixels = np.atleast_3d(cv2.warpAffine(pixels, matrix, size, borderValue=(255, 255, 255)))
        if settings.steps:
            pixels = self._steps(pixels, np.zeros(pixels.shape[:2], np.uint8), rng)[0]
        return pixels, layout.moved(lambda points: points @ matrix[:, :2].T + matrix[:, 2])

    def _pixels(self, index: int) -> np.ndarray:
        """A scan takes longer to decode than a small step does to run."""
        if index in self._cache:
            return self._cache[index]
        pixels = self._rendering.pixels(self._pages[index])
        if (len(self._cache) + 1) * pixels.nbytes <= _CACHED_BYTES:
            self._cache[index] = pixels
        return pixels
