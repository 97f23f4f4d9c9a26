"""Writes the masks of unlabelled images, and of maps with their place on Earth."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from memfit.data import maps
from memfit.data.decoding import read_raster
from memfit.data.destinations import is_somebodys
from memfit.data.geometry import Size
from memfit.data.preprocessing import as_rgb
from memfit.data.raster import Raster
from memfit.errors import UserError
from memfit.files import CREATOR, replacing, replacing_path
from memfit.progress_bars import progress_bar
from memfit.tasks.segmentation.classes import Classes
from memfit.tasks.segmentation.pictures import overlay
from memfit.tasks.segmentation.readers import cityscapes
from memfit.tasks.segmentation.segmenter import Segmenter
from memfit.tasks.segmentation.settings import PredictSettings

_MOST_PIXELS_WHOLE = 1 << 26
_TILE, _CONTEXT = 1024, 128
_NO_CLASS = -1


@dataclass
class MaskWriter:
    segmenter: Segmenter
    classes: Classes
    settings: PredictSettings

    def __post_init__(self) -> None:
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
        labels, shares = self._labelled(raster, raster.void(), source)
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
            values, names = self._values, self.classes.names
            mask = files.enter_context(scene.twin(target, 1, values.dtype, int(values[-1])))
            if self._palette is not None:
                mask.write_colormap(1, dict(enumerate(map(tuple, self._palette.tolist()))))
            if extra:
                odds = files.enter_context(scene.twin(extra, len(names), np.float32, np.nan))
                odds.descriptions = tuple(names)
            tiles = list(self._tiles(scene.size))
            if len(tiles) > 1:
                rows, columns = (max(t[1][i].stop - t[1][i].start for t in tiles) for i in (0, 1))
                self.segmenter = self.segmenter.frugal((rows, columns), bool(extra))
                yield f"{source} is labelled in {len(tiles):,} tiles. predict.tile sets their side."
            for tile, seen, inner in progress_bar(tiles, source.name):
                raster = scene.read(seen, self._channels())
                voids = [each for each in (raster.void(), scene.masked(seen)) if each is not None]
                labels, shares = self._labelled(raster, np.any(voids, 0) if voids else None, source)
                window = tuple((side.start, side.stop) for side in tile)
                mask.write(values[labels[inner]], 1, window=window)
                if extra:
                    odds.write(shares[:, inner[0], inner[1]], window=window)
            if len(tiles) == 1:
                self._draw(raster, labels, target)

    def _channels(self) -> int:
        """Return how many of a file's bands may be wanted."""
        preprocessing = self.segmenter.preprocessing
        return max(preprocessing.chosen) + 1 if preprocessing.chosen else preprocessing.channels

    def _tiles(self, size: Size) -> Iterator[tuple[maps.Part, maps.Part, maps.Part]]:
        """Yield each tile, the part that the network sees for it, and the tile's place in that."""
        is_small = size[0] * size[1] <= _MOST_PIXELS_WHOLE
        scaled_alike = self.segmenter.scale_of(size) == self.segmenter.scale_of((1, 1))
        step = self.settings.tile or (max(size) if is_small else _TILE)
        if not scaled_alike:
            step = max(size)
        sides = []
        for length in size:
            own = []
            for start in range(0, length, step):
                stop = min(start + step, length)
                low, high = max(0, start - _CONTEXT), min(length, stop + _CONTEXT)
                own.append((slice(start, stop), slice(low, high), slice(start - low, stop - low)))
            sides.append(own)
        for rows, columns in product(*sides):
            yield (rows[0], columns[0]), (rows[1], columns[1]), (rows[2], columns[2])

    def _labelled(
        self, raster: Raster, void: np.ndarray | None, source: Path
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels, and if they are wanted the probabilities."""
        image, segmenter, wanted = raster.shades(), self.segmenter, self.settings.probabilities
        size, preprocessing = image.shape[:2], segmenter.preprocessing
        if fault := preprocessing.fault(source, image.shape[2], image.dtype.name):
            raise UserError(fault)
        self._was_scaled_down |= image.dtype != np.uint8 and preprocessing.window is None
        if self._prepared != (largest := segmenter.largest_of([self._prepared or size, size])):
            segmenter.prepare(size, wanted)
            self._prepared = largest
        if wanted:
            labels, shares = segmenter.probabilities(image)
        else:
            labels, shares = segmenter.labels(image), np.empty((0, *size), np.float32)
        self._non_finite += int((labels < 0).sum())
        if void is not None:
            labels[void], shares[:, void] = _NO_CLASS, np.nan
        return labels, shares

    def _draw(self, raster: Raster, labels: np.ndarray, target: Path) -> None:
        if self.settings.overlays:
            shown = as_rgb(self.segmenter.preprocessing.levels(raster.shades()))
            with replacing(target.parent / "overlays" / f"{target.stem}.jpg", "output") as file:
                picture = Image.fromarray(overlay(shown, labels, self.classes.colours))
                picture.save(file, "JPEG", quality=90)
