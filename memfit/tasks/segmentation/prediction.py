"""Writes the masks of unlabelled images, and of maps with their place on Earth."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from memfit.config.data import sides_of
from memfit.data import limits, maps
from memfit.data.decoding import read_raster
from memfit.data.destinations import is_somebodys
from memfit.data.geometry import Size
from memfit.data.preprocessing import as_rgb
from memfit.data.raster import Raster, converted
from memfit.errors import UserError
from memfit.files import CREATOR, replacing, replacing_path
from memfit.progress_bars import progress_bar
from memfit.tasks.segmentation.metadata import Metadata
from memfit.tasks.segmentation.metrics import labels_from
from memfit.tasks.segmentation.pictures import overlay
from memfit.tasks.segmentation.readers import cityscapes
from memfit.tasks.segmentation.segmenter import Segmenter
from memfit.tasks.segmentation.settings import PredictSettings
from memfit.tasks.segmentation.tiling import Tiling, halo_of

_MOST_PIXELS_WHOLE = 1 << 26
_TILE = 1024
_NO_CLASS = -1
_NOT_LOCAL = (
    "This network's logits depend on all of a map, so tiles cannot give them. To label it in "
    "overlapping windows, set validation.window=1024"
)


@dataclass
class MaskWriter:
    segmenter: Segmenter
    metadata: Metadata
    settings: PredictSettings
    stride: int

    def __post_init__(self) -> None:
        self.classes = self.metadata.classes
        self._prepared: Size | None = None
        numbers, self._palette = self.classes.numbers, None
        # By label. The last is for a pixel without a class.
        self._values = np.array([*numbers, 65535], np.uint16)
        if self.settings.ids == "cityscapes":
            if len(numbers) != len(cityscapes.CLASSES):
                raise UserError(
                    f"predict.ids=cityscapes needs its {len(cityscapes.CLASSES)} classes, and this "
                    f"run has {len(numbers)}. Leave it out."
                )
            self._values = np.array([*(each for _, each, _ in cityscapes.CLASSES), 0], np.uint8)
        elif numbers[-1] < 255:
            self._values, self._palette = np.array([*numbers, 255], "u1"), np.zeros((256, 3), "u1")
            self._palette[numbers] = self.classes.colours

    def write(self, source: Path, target: Path) -> Iterator[str]:
        self._non_finite, self._was_scaled_down = 0, False
        extra = target.with_suffix(".probabilities.tif") if self.settings.probabilities else None
        if extra and is_somebodys(extra):
            raise UserError(f"{extra} exists, and memfit did not write it. Choose another output.")
        geotiff = target.with_suffix(".tif") if target.suffix.lower() == ".png" else target
        if not maps.is_map(source):
            self._write_image(source, target, extra)
        elif not maps.has_rasterio():
            yield f'{source} is georeferenced. To keep that, run: pip install ".[geo]"'
            self._write_image(source, target, extra)
        elif is_somebodys(geotiff):
            yield f"{geotiff} is not memfit's, so no map is written. Choose another output."
            self._write_image(source, target, extra)
        else:
            yield from self._write_map(source, geotiff, extra)
            if geotiff != target:
                maps.copy_as_png(geotiff, target)
        if self._was_scaled_down:
            yield f"{source} has 16 bits and the training images had 8, so it is scaled down."
        if self._non_finite:
            yield f"{source}: {self._non_finite:,} pixels had non-finite logits, and have no class."

    def _write_image(self, source: Path, target: Path, extra: Path | None) -> None:
        raster = read_raster(source)
        labels, shares = self._labelled(raster, source)
        picture = Image.fromarray(self._values[labels])
        if self._palette is not None:
            picture.putpalette(self._palette.tobytes())
        signature = PngInfo()
        signature.add_text("Software", "memfit")
        with replacing(target, "output") as file:
            kind = "PNG" if target.suffix.lower() == ".png" else "TIFF"
            picture.save(file, kind, pnginfo=signature, software=CREATOR)
        if extra:
            layout = dict(photometric="minisblack", planarconfig="separate", compression="zlib")
            with replacing_path(extra, "output") as path:
                tifffile.imwrite(path, shares, software=CREATOR, **layout)  # type: ignore[arg-type]
        self._draw(raster, labels, target)

    def _write_map(self, source: Path, target: Path, extra: Path | None) -> Iterator[str]:
        with maps.Map(source) as scene, ExitStack() as files:
            values, names, size = self._values, self.classes.names, scene.size
            mask = files.enter_context(scene.twin(target, 1, values.dtype, int(values[-1])))
            if self._palette is not None:
                mask.write_colormap(1, dict(enumerate(map(tuple, self._palette.tolist()))))
            if extra:
                odds = files.enter_context(scene.twin(extra, len(names), np.float32, np.nan))
                odds.descriptions = tuple(names)
            tiling, whole = self._tiling(scene, source), (slice(0, size[0]), slice(0, size[1]))
            is_small = size[0] * size[1] <= _MOST_PIXELS_WHOLE
            side = (self.settings.tile or _TILE) if tiling else max(size)
            spans = ([slice(at, min(at + side, n)) for at in range(0, n, side)] for n in size)
            tiles = list(product(*spans))
            if len(tiles) > 1:
                yield f"{source} is labelled in {len(tiles):,} tiles. predict.tile sets their side."
            drawn = np.empty(size, np.int16) if is_small and self.settings.overlays else None
            for tile in progress_bar(tiles, source.name):
                raster = scene.read(tile, self._channels())
                labels, shares = self._labelled(
                    raster, source, tiling.logits(tile) if tiling else None
                )
                window = tuple((span.start, span.stop) for span in tile)
                mask.write(values[labels], 1, window=window)
                if extra:
                    odds.write(shares, window=window)
                if drawn is not None:
                    drawn[tile] = labels
            if drawn is not None:
                self._draw(scene.read(whole, self._channels()), drawn, target)

    def _channels(self) -> int:
        """Return how many of a file's bands may be wanted."""
        preprocessing = self.segmenter.preprocessing
        return max(preprocessing.chosen) + 1 if preprocessing.chosen else preprocessing.channels

    def _tiling(self, scene: maps.Map, source: Path) -> Tiling | None:
        """Return None for a map that is to be labelled whole, which the plan cuts into bands."""
        segmenter, size, tile = self.segmenter, scene.size, self.settings.tile
        is_small = max(size) <= tile if tile else size[0] * size[1] <= _MOST_PIXELS_WHOLE
        if is_small and segmenter.scales(size) == [1]:
            return None
        window = sides_of(segmenter.settings.window)
        halo = max(window) if window else self._halo
        if halo is None:
            limits.require_within(source, size[0] * size[1], limits.PIXELS, "pixels", _NOT_LOCAL)
            return None

        def levels(part: maps.Part) -> np.ndarray:
            image = self._image(scene.read(part, self._channels()), source)
            return segmenter.preprocessing.levels(image)

        seen = (tile or _TILE) + math.ceil(2 * (halo + self.stride) / max(segmenter.scales(size)))
        largest = min(seen, size[0]), min(seen, size[1])
        return Tiling(segmenter.frugal(largest), levels, size, self.stride, halo)

    @cached_property
    def _halo(self) -> int | None:
        return halo_of(self.segmenter, self.stride)

    def _image(self, raster: Raster, source: Path) -> np.ndarray:
        image, preprocessing = raster.shades(), self.segmenter.preprocessing
        if fault := preprocessing.fault(source, image.shape[2], image.dtype.name):
            raise UserError(fault)
        self._was_scaled_down |= image.dtype != np.uint8 and preprocessing.window is None
        return converted(image, raster.scaling, self.metadata.scaling)

    def _labelled(
        self, raster: Raster, source: Path, logits: Tensor | None = None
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

    def _draw(self, raster: Raster, labels: np.ndarray, target: Path) -> None:
        if self.settings.overlays:
            shown = as_rgb(self.segmenter.preprocessing.levels(raster.shades()))
            with replacing(target.parent / "overlays" / f"{target.stem}.jpg", "output") as file:
                picture = Image.fromarray(overlay(shown, labels, self.classes.colours))
                picture.save(file, "JPEG", quality=90)
