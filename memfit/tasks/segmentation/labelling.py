"""Labels an image or a map of any size, in the values that a mask stores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from memfit.config.data import sides_of
from memfit.data import limits, maps
from memfit.data.geometry import Size
from memfit.data.images import raster_of
from memfit.data.raster import Raster, converted
from memfit.errors import UserError
from memfit.progress_bars import progress_bar
from memfit.tasks.segmentation.metadata import Metadata
from memfit.tasks.segmentation.metrics import labels_from
from memfit.tasks.segmentation.readers import cityscapes
from memfit.tasks.segmentation.segmenter import Segmenter
from memfit.tasks.segmentation.settings import PredictSettings
from memfit.tasks.segmentation.tiling import Tiling, halo_of

MOST_PIXELS_WHOLE = 1 << 26
_TILE = 1024
_NO_CLASS = -1
_NOT_LOCAL = (
    "This network's logits depend on all of a map, so tiles cannot give them. To label it in "
    "overlapping windows, set validation.window=1024"
)


@dataclass
class MaskLabeller:
    segmenter: Segmenter
    metadata: Metadata
    settings: PredictSettings
    stride: int

    def __post_init__(self) -> None:
        self.classes = self.metadata.classes
        self._prepared: Size | None = None
        self._non_finite, self._was_scaled_down = 0, False
        numbers, self.palette = self.classes.numbers, None
        # By label. The last is for a pixel without a class.
        self.values = np.array([*numbers, 65535], np.uint16)
        if self.settings.ids == "cityscapes":
            if len(numbers) != len(cityscapes.CLASSES):
                raise UserError(
                    f"predict.ids=cityscapes needs its {len(cityscapes.CLASSES)} classes, and this "
                    f"run has {len(numbers)}. Leave it out."
                )
            self.values = np.array([*(each for _, each, _ in cityscapes.CLASSES), 0], np.uint8)
        elif numbers[-1] < 255:
            self.values, self.palette = np.array([*numbers, 255], "u1"), np.zeros((256, 3), "u1")
            self.palette[numbers] = self.classes.colours

    def __call__(self, image: Any) -> np.ndarray:
        if not (isinstance(image, Path) and maps.is_map(image) and maps.has_rasterio()):
            name = image if isinstance(image, Path) else "The array"
            return np.take(self.values, self.labelled(raster_of(image), name)[0])
        with maps.Map(image) as scene:
            mask = np.empty(scene.size, self.values.dtype)
            for tile, labels, _ in self.tiles(scene, image):
                mask[tile] = self.values[labels]
        return mask

    def tiles(
        self, scene: maps.Map, source: Path
    ) -> Iterator[tuple[maps.Part, np.ndarray, np.ndarray]]:
        """Yield each tile of a map, with what `labelled` gives for it."""
        tiling, size = self._tiling(scene, source), scene.size
        side = (self.settings.tile or _TILE) if tiling else max(size)
        rows, columns = ([slice(at, min(at + side, n)) for at in range(0, n, side)] for n in size)
        for tile in progress_bar(list(product(rows, columns)), source.name):
            logits = tiling.logits(tile) if tiling else None
            yield tile, *self.labelled(scene.read(tile, self.channels()), source, logits)

    def warnings(self, source: Path) -> Iterator[str]:
        """Yield what was amiss since the last call."""
        if self._was_scaled_down:
            yield f"{source} has 16 bits and the training images had 8, so it is scaled down."
        if self._non_finite:
            yield f"{source}: {self._non_finite:,} pixels had non-finite logits, and have no class."
        self._non_finite, self._was_scaled_down = 0, False

    def channels(self) -> int:
        """Return how many of a file's bands may be wanted."""
        preprocessing = self.segmenter.preprocessing
        return max(preprocessing.chosen) + 1 if preprocessing.chosen else preprocessing.channels

    def _tiling(self, scene: maps.Map, source: Path) -> Tiling | None:
        """Return None for a map that is to be labelled whole, which the plan cuts into bands."""
        segmenter, size, tile = self.segmenter, scene.size, self.settings.tile
        is_small = max(size) <= tile if tile else size[0] * size[1] <= MOST_PIXELS_WHOLE
        if is_small and segmenter.scales(size) == [1]:
            return None
        window = sides_of(segmenter.settings.window)
        halo = max(window) if window else self._halo
        if halo is None:
            limits.require_within(source, size[0] * size[1], limits.PIXELS, "pixels", _NOT_LOCAL)
            return None

        def levels(part: maps.Part) -> np.ndarray:
            image = self._image(scene.read(part, self.channels()), source)
            return segmenter.preprocessing.levels(image)

        seen = (tile or _TILE) + math.ceil(2 * (halo + self.stride) / max(segmenter.scales(size)))
        largest = min(seen, size[0]), min(seen, size[1])
        return Tiling(segmenter.frugal(largest), levels, size, self.stride, halo)

    @cached_property
    def _halo(self) -> int | None:
        return halo_of(self.segmenter, self.stride)

    def _image(self, raster: Raster, source: object) -> np.ndarray:
        image, preprocessing = raster.shades(), self.segmenter.preprocessing
        if fault := preprocessing.fault(source, image.shape[2], image.dtype.name):
            raise UserError(fault)
        self._was_scaled_down |= image.dtype != np.uint8 and preprocessing.window is None
        return converted(image, raster.scaling, self.metadata.scaling)

    def labelled(
        self, raster: Raster, source: object, logits: Tensor | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels, and if they are wanted the probabilities. A tile brings its logits."""
        segmenter, wanted, size = (
            self.segmenter,
            self.settings.probabilities,
            raster.pixels.shape[:2],
        )
        shares = np.empty((0, *size), np.float32)
        if logits is not None:
            labels = labels_from(logits[None])[0].numpy()
            shares = logits.softmax(0).float().numpy() if wanted else shares
        else:
            image = self._image(raster, source)
            if self._prepared != (largest := segmenter.largest_of([self._prepared or size, size])):
                segmenter.prepare(size, wanted)
                self._prepared = largest
            labels, shares = (
                segmenter.probabilities(image) if wanted else (segmenter.labels(image), shares)
            )
        self._non_finite += int((labels < 0).sum())
        if (void := raster.void()) is not None:
            labels[void], shares[:, void] = _NO_CLASS, np.nan
        return labels, shares
