"""Computes logits from sliding windows, a band of rows at a time, to spare host memory."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from memfit.data.geometry import Size


def window_starts(length: int, window: int, overlap: float) -> list[int]:
    """The last window is moved back to end at the border."""
    return [*range(0, length - window, max(1, round(window * (1 - overlap)))), length - window]


def _coverage(length: int, window: int, starts: list[int]) -> Tensor:
    counts = torch.zeros(length)
    for start in starts:
        counts[start : start + window] += 1
    return counts


class SlidingLogits:
    """Averages the windows that cover each pixel. Rows must be asked for from the top down."""

    def __init__(
        self, image: np.ndarray, window: Size, overlap: float, infer: Callable[[np.ndarray], Tensor]
    ) -> None:
        self._image, self._infer = image, infer
        height, width = image.shape[:2]
        self._window = min(window[0], height), min(window[1], width)
        tops, self._lefts = (
            window_starts(image.shape[i], self._window[i], overlap) for i in (0, 1)
        )
        self._tops = deque(tops)
        self._down = _coverage(height, self._window[0], tops)[:, None]
        self._across = _coverage(width, self._window[1], self._lefts)
        self._first = 0
        self._sums: Tensor | None = None
        """Its axes are the classes, the rows from `_first` on, and the columns."""

    def resized_rows(self, start: int, stop: int, size: Size) -> Tensor:
        """Return rows of the logits as they would be after bilinear resizing to `size`."""
        height = self._image.shape[0]
        if self._image.shape[:2] == size:
            return self._rows(start, stop)
        centres = (torch.arange(start, stop, dtype=torch.float64) + 0.5) * height / size[0] - 0.5
        centres = centres.clamp(0, height - 1)
        above, below = centres.floor().long(), centres.ceil().long()
        first = int(above[0])
        rows = self._rows(first, int(below[-1]) + 1)
        share = (centres - above).to(rows.dtype)[:, None]
        between = torch.lerp(rows[:, above - first], rows[:, below - first], share)
        resized: Tensor = F.interpolate(between[None], (stop - start, size[1]), mode="bilinear")[0]
        return resized

    def _rows(self, start: int, stop: int) -> Tensor:
        while self._tops and self._tops[0] < stop:
            self._add_band(self._tops.popleft(), start)
        assert self._sums is not None
        sums = self._sums[:, start - self._first : stop - self._first]
        return sums / (self._down[start:stop] * self._across)

    def _add_band(self, top: int, needed_from: int) -> None:
        (height, width), first = self._window, min(top, needed_from)
        earlier = None if self._sums is None else self._sums[:, first - self._first :].clone()
        self._sums, self._first = None, first
        for left in self._lefts:
            logits = self._infer(self._image[top : top + height, left : left + width])
            if self._window == self._image.shape[:2]:
                self._sums = logits
                return
            if self._sums is None:
                self._sums = logits.new_zeros(len(logits), top + height - first, len(self._across))
                if earlier is not None:
                    self._sums[:, : earlier.shape[1]], earlier = earlier, None
            self._sums[:, top - first :, left : left + width] += logits
