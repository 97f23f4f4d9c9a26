"""Scores a model on a split, at the size at which it sees the pages."""

from functools import partial

import numpy as np

from memfit.autoscale.plan import Plan
from memfit.task.validation import Drawing, Validation
from memfit.tasks.pages.check import Page
from memfit.tasks.pages.datasets import Rendering
from memfit.tasks.pages.pictures import drawn
from memfit.tasks.pages.scores import Scores
from memfit.tasks.pages.segmenter import Segmenter
from memfit.tasks.pages.targets import positive_cells

Loaded = tuple[np.ndarray, np.ndarray]

_HEIGHT = 900


def _load(rendering: Rendering, page: Page) -> Loaded:
    pixels = rendering.pixels(page)
    return pixels, positive_cells(rendering.counts(rendering.layout(page), pixels.shape[:2]))


class PageValidation(Validation[Loaded, Scores]):
    def __init__(self, pages: list[Page], segmenter: Segmenter) -> None:
        self._pages, self._segmenter, self._rendering = pages, segmenter, segmenter.rendering
        super().__init__(pages, partial(_load, self._rendering))

    def prepare(self) -> Plan:
        widest = max(self._pages, key=lambda page: page.size[1] / page.size[0])
        return self._segmenter.prepare(widest.size)

    def empty_scores(self) -> Scores:
        return Scores(self._rendering.view.metadata.class_names)

    def score(self, scores: Scores, index: int, loaded: Loaded) -> Drawing:
        pixels, positive = loaded
        maps = self._segmenter.maps(pixels)
        found = self._segmenter.layout(maps, pixels.shape[:2])
        truth = self._rendering.layout(self._pages[index])
        scores.add_maps(maps > 0.5, positive)
        scores.add_lines(found.lines, truth.lines, len(pixels))
        scores.non_finite += bool(np.isnan(maps).any())
        return lambda: np.hstack([drawn(pixels, layout, _HEIGHT) for layout in (truth, found)])
