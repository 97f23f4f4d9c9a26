"""Makes whole pages as tensors, with their targets at the network's output size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from memfit.data.geometry import Size
from memfit.task.samples import Samples
from memfit.tasks.pages.check import Page
from memfit.tasks.pages.layout import Layout
from memfit.tasks.pages.metadata import View, inverted, read_page
from memfit.tasks.pages.pictures import drawn
from memfit.tasks.pages.settings import Config
from memfit.tasks.pages.targets import cell_counts

_Sample = tuple[np.ndarray, Layout]


@dataclass(frozen=True)
class Rendering:
    view: View
    line_width: float
    cells: Callable[[Size], Size]
    """It gives the size of the network's output."""

    def pixels(self, page: Page) -> np.ndarray:
        assert page.document.image is not None
        return self.view.pixels(read_page(page.document.image))

    def layout(self, page: Page) -> Layout:
        return page.layout.moved(partial(self.view.inward, original=page.size))

    def counts(self, layout: Layout, size: Size) -> np.ndarray:
        return cell_counts(
            layout, self.view.metadata.class_names, size, self.cells(size), self.line_width
        )


class WholePages(Samples[_Sample]):
    """With a batch of several, every page is padded to the widest."""

    def __init__(self, pages: list[Page], rendering: Rendering, config: Config) -> None:
        super().__init__(len(pages), config.seed)
        self._pages, self._rendering, self._settings = pages, rendering, config.augment
        widths = (rendering.view.size(page.size)[1] for page in pages)
        self._width = max(widths) if config.train.batch_size > 1 else 0
        self.add_steps(config.augment.steps, lambda: rendering.pixels(pages[0]))

    def encode(self, sample: _Sample) -> tuple[Tensor, Tensor]:
        pixels, layout = sample
        return inverted(pixels), torch.from_numpy(self._rendering.counts(layout, pixels.shape[:2]))

    def draw(self, sample: _Sample) -> np.ndarray:
        return drawn(*sample, 600)

    def sample(self, index: int, rng: np.random.Generator) -> _Sample:
        page, settings = self._pages[index], self._settings
        pixels = self.cached(index, lambda: self._rendering.pixels(page))
        (height, width), (low, high) = pixels.shape[:2], settings.scale_range
        angle, zoom = rng.uniform(-settings.rotation, settings.rotation), rng.uniform(low, high)
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, zoom)
        size = max(width, self._width), height
        pixels = np.atleast_3d(cv2.warpAffine(pixels, matrix, size, borderValue=(255, 255, 255)))
        layout = self._rendering.layout(page).moved(lambda xy: xy @ matrix[:, :2].T + matrix[:, 2])
        return self.shaded(pixels, rng), layout
