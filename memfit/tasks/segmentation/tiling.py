"""Computes a tile of a map's logits just as the whole map would give them.

Each resize is a sparse matrix for each axis, so a part of its result can be had from a part of its
input. The network sees a halo round that part, as wide as it has been found to look.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from memfit.config.data import sides_of
from memfit.data.geometry import Size, scaled
from memfit.data.maps import Part
from memfit.tasks.segmentation.segmenter import Segmenter
from memfit.tasks.segmentation.sides import swapped_logits
from memfit.tasks.segmentation.windows import SlidingLogits, window_starts

Reader = Callable[[Part], np.ndarray]
"""It gives a part of a picture, by height, width and channel."""
_WIDEST_HALO = 1024


def halo_of(segmenter: Segmenter, stride: int) -> int | None:
    """Return how far the network looks, or None if a tile cannot give the whole map's logits.

    A NaN shows which outputs a pixel reaches. A shifted strip shows whether they depend on the
    place or the size, as they do under aligned corners, GroupNorm and attention.
    """
    middle = -(-_WIDEST_HALO // stride) * stride + 2 * stride
    shape = 2 * stride, 2 * middle + stride, segmenter.preprocessing.channels
    strip, halo = np.random.default_rng(0).random(shape, np.float32), 0

    def logits(pixels: np.ndarray, turned: bool) -> np.ndarray:
        own = segmenter.plain_logits(pixels.swapaxes(0, 1) if turned else pixels).numpy()
        return own.swapaxes(1, 2) if turned else own

    for turned in (False, True):
        marked = strip.copy()
        marked[:, middle : middle + stride] = np.nan
        reached = np.flatnonzero(np.isnan(logits(marked, turned)).any(axis=(0, 1))) - middle
        if not reached.size or (reach := max(-reached[0], reached[-1] + 1 - stride)) > _WIDEST_HALO:
            return None
        halo = max(halo, -(-int(reach) // stride) * stride)
        whole = logits(strip, turned)[..., stride + halo :]
        shifted = logits(strip[:, stride:], turned)[..., halo:]
        if np.abs(whole - shifted).max() > 1e-4 * np.abs(whole).max():
            return None
    return halo


@dataclass(frozen=True)
class Tiling:
    segmenter: Segmenter
    levels: Reader
    size: Size
    stride: int
    halo: int

    def logits(self, tile: Part) -> torch.Tensor:
        """Return the mean over the scales, with the classes first."""
        views = (scaled(self.size, scale) for scale in self.segmenter.scales(self.size))
        each = [
            resized(partial(self._of_view, view), view, self.size, False, tile) for view in views
        ]
        return torch.from_numpy(np.mean(each, axis=0) if each[1:] else each[0]).permute(2, 0, 1)

    def _of_view(self, view: Size, part: Part) -> np.ndarray:
        """Return a part of the logits of the map as the network sees it, at that size."""
        segmenter, width = self.segmenter, view[1]
        read = partial(resized, self.levels, self.size, view, view[0] < self.size[0])
        if window := sides_of(segmenter.settings.window):
            return self._in_windows(read, view, part, window).permute(1, 2, 0).numpy()

        def mirror(own: Part) -> Part:
            return own[0], slice(width - own[1].stop, width - own[1].start)

        logits = self._with_halo(read, view, part)
        if segmenter.settings.flip:
            other = self._with_halo(lambda own: read(mirror(own))[:, ::-1], view, mirror(part))
            logits = (logits + swapped_logits(other, segmenter.mirrored).flip(-1)) / 2
        return logits.permute(1, 2, 0).numpy()

    def _with_halo(self, read: Reader, view: Size, part: Part) -> torch.Tensor:
        stride, spans = self.stride, []
        for own, length in zip(part, view, strict=True):
            start = max(0, (own.start - self.halo) // stride * stride)
            spans.append(slice(start, min(length, -(-(own.stop + self.halo) // stride) * stride)))
        seen = spans[0], spans[1]
        return _inner(self.segmenter.plain_logits(read(seen)), seen, part)

    def _in_windows(self, read: Reader, view: Size, part: Part, window: Size) -> torch.Tensor:
        """Take all the whole view's windows that touch the part."""
        overlap, spans = self.segmenter.settings.overlap, []
        for own, length, side in zip(part, view, map(min, window, view), strict=True):
            starts = window_starts(length, side, overlap)
            touching = [start for start in starts if own.start - side < start < own.stop]
            spans.append(slice(touching[0], touching[-1] + side))
        levels = read(seen := (spans[0], spans[1]))
        sliding = SlidingLogits(levels, window, overlap, self.segmenter.logits)
        return _inner(sliding.resized_rows(0, len(levels), levels.shape[:2]), seen, part)


def _inner(logits: torch.Tensor, seen: Part, part: Part) -> torch.Tensor:
    rows, columns = (
        slice(p.start - s.start, p.stop - s.start) for p, s in zip(part, seen, strict=True)
    )
    return logits[:, rows, columns]


def resized(read: Reader, old: Size, new: Size, averages: bool, part: Part) -> np.ndarray:
    """Return a part of a picture after its resize, which is bilinear unless it `averages`."""
    if old == new:
        return read(part)
    (down, rows), (across, columns) = map(partial(_weights, averages), old, new, part)
    source = read((rows, columns))
    result = source
    for weights in (down, across):
        shorter = weights @ result.reshape(len(result), -1)
        result = shorter.reshape(-1, *result.shape[1:]).swapaxes(0, 1)
    return (np.rint(result) if source.dtype == np.uint8 else result).astype(source.dtype)


def _weights(averages: bool, old: int, new: int, span: slice) -> tuple[Any, slice]:
    """Return the matrix for these of the new pixels, and the old pixels that it takes."""
    from scipy.sparse import csr_array  # SciPy is slow to load.

    places, ratio = np.arange(span.start, span.stop)[:, None], old / new
    if averages:
        taps = np.floor(places * ratio) + np.arange(math.ceil(ratio) + 1)
        covered = np.minimum(taps + 1, (places + 1) * ratio) - np.maximum(taps, places * ratio)
        shares = covered.clip(0) / ratio
    else:
        centres = (places + 0.5) * ratio - 0.5
        taps = np.floor(centres) + np.arange(2)
        shares = 1 - np.abs(taps - centres)
    taps = taps.clip(0, old - 1).astype(int)
    cells = np.broadcast_to(places - span.start, taps.shape).ravel(), taps.ravel() - taps.min()
    return csr_array((shares.ravel().astype(np.float32), cells)), slice(taps.min(), taps.max() + 1)
