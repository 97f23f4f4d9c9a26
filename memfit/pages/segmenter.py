"""From a page to its layout inside the memory budget, and its scores on a split."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from memfit.autoscale import BudgetError, Plan
from memfit.data.geometry import Size
from memfit.errors import UserError
from memfit.pages.check import Page
from memfit.pages.datasets import Rendering
from memfit.pages.decoding import decoded
from memfit.pages.facts import inverted
from memfit.pages.layout import Layout
from memfit.pages.pictures import drawn
from memfit.pages.scores import Scores, table
from memfit.pages.targets import positive_cells
from memfit.task import Evaluation, Pass, Predictor

_PICTURES, _HEIGHT = 4, 900


@dataclass
class Segmenter:
    predictor: Predictor
    dtype: torch.dtype
    rendering: Rendering
    threshold: float
    right_to_left: bool

    def prepare(self, original: Size) -> Plan:
        view = self.rendering.view
        shape = 1, view.facts.channels, *view.size(original)
        try:
            return self.predictor.prepare_predict(torch.empty(shape, dtype=self.dtype))
        except BudgetError as error:
            raise UserError(
                f"memory.budget is too small for a page of {original[1]}x{original[0]}. {error} "
                f"Set memory.budget={math.ceil(error.minimum_bytes / 1e6)}MB, or lower data.scale."
            ) from None

    def maps(self, pixels: np.ndarray) -> np.ndarray:
        """Probabilities, which are NaN where the logits were not finite."""
        logits = self.predictor.predict(inverted(pixels)[None].to(self.dtype))[0].float()
        maps: np.ndarray = logits.sigmoid().where(logits.isfinite(), torch.nan).numpy()
        return maps

    def layout(self, maps: np.ndarray, size: Size) -> Layout:
        names, width = self.rendering.view.facts.class_names, self.rendering.line_width
        return decoded(np.nan_to_num(maps), names, size, width, self.threshold, self.right_to_left)


@dataclass(frozen=True)
class _Loader:
    pages: list[Page]
    rendering: Rendering

    def __call__(self, index: int) -> tuple[int, np.ndarray, np.ndarray]:
        pixels, layout = (
            self.rendering.pixels(self.pages[index]),
            self.rendering.layout(self.pages[index]),
        )
        return index, pixels, positive_cells(self.rendering.counts(layout, pixels.shape[:2]))


@dataclass
class Validation:
    pages: list[Page]
    segmenter: Segmenter

    def prepare(self) -> Plan:
        return self.segmenter.prepare(max((p.size for p in self.pages), key=lambda s: s[1] / s[0]))

    def run(self, over: Pass) -> Evaluation:
        rendering, count = self.segmenter.rendering, len(self.pages)
        scores, pictures, faults = Scores(rendering.view.facts.class_names), {}, 0
        for index, pixels, positive in over.items(_Loader(self.pages, rendering), count):
            maps, truth = self.segmenter.maps(pixels), rendering.layout(self.pages[index])
            found = self.segmenter.layout(maps, pixels.shape[:2])
            scores.add_maps(maps > 0.5, positive)
            scores.add_lines(found.lines, truth.lines, len(pixels))
            faults += bool(np.isnan(maps).any())
            if index % -(-count // _PICTURES) == 0:
                pictures[index] = np.hstack(
                    [drawn(pixels, each, _HEIGHT) for each in (truth, found)]
                )

        parts: list[Any] = over.gathered((scores.cells, scores.lines, faults, pictures))
        scores.cells, scores.lines, faults = (np.sum([p[i] for p in parts], 0) for i in range(3))
        pictures = {index: picture for part in parts for index, picture in part[3].items()}
        metrics, warning = scores.metrics(), f"{faults} pages gave maps that were not finite."
        in_order = [pictures[index] for index in sorted(pictures)]
        return Evaluation(
            metrics["miou"], metrics, table(metrics), in_order, warning if faults else None
        )
