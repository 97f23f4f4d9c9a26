"""Turns a page into its layout inside the memory budget."""

from dataclasses import dataclass

import numpy as np
import torch

from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import Plan
from memfit.data.geometry import Size
from memfit.task.remedies import too_large
from memfit.task.workload import Predictor
from memfit.tasks.pages.datasets import Rendering
from memfit.tasks.pages.decoding import decoded
from memfit.tasks.pages.layout import Layout
from memfit.tasks.pages.metadata import inverted


@dataclass
class Segmenter:
    predictor: Predictor
    dtype: torch.dtype
    rendering: Rendering
    threshold: float
    right_to_left: bool

    def prepare(self, original: Size) -> Plan:
        view = self.rendering.view
        shape = 1, view.metadata.channels, *view.size(original)
        try:
            return self.predictor.prepare_predict(torch.empty(shape, dtype=self.dtype))
        except BudgetError as error:
            raise too_large("a page", original, error) from None

    def maps(self, pixels: np.ndarray) -> np.ndarray:
        """Return probabilities, which are NaN where the logits were not finite."""
        logits = self.predictor.predict(inverted(pixels)[None].to(self.dtype))[0].float()
        maps: np.ndarray = logits.sigmoid().where(logits.isfinite(), torch.nan).numpy()
        return maps

    def layout(self, maps: np.ndarray, size: Size) -> Layout:
        names, width = self.rendering.view.metadata.class_names, self.rendering.line_width
        return decoded(np.nan_to_num(maps), names, size, width, self.threshold, self.right_to_left)
