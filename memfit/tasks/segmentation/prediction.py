"""Writes the masks of unlabelled images, and of maps with their place on Earth."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from memfit.data import maps
from memfit.data.decoding import read_raster
from memfit.data.destinations import is_somebodys
from memfit.data.preprocessing import as_rgb
from memfit.data.raster import Raster
from memfit.errors import UserError
from memfit.files import CREATOR, replacing, replacing_path
from memfit.task.pictures import write_overlay
from memfit.tasks.segmentation.labelling import MOST_PIXELS_WHOLE, MaskLabeller
from memfit.tasks.segmentation.pictures import overlay


@dataclass
class MaskWriter:
    labeller: MaskLabeller

    def write(self, source: Path, target: Path) -> Iterator[str]:
        wanted = self.labeller.settings.probabilities
        extra = target.with_suffix(".probabilities.tif") if wanted else None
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
        yield from self.labeller.warnings(source)

    def _write_image(self, source: Path, target: Path, extra: Path | None) -> None:
        raster = read_raster(source)
        labels, shares = self.labeller.labelled(raster, source)
        picture = Image.fromarray(self.labeller.values[labels])
        if self.labeller.palette is not None:
            picture.putpalette(self.labeller.palette.tobytes())
        signature = PngInfo()
        signature.add_text("Software", "memfit")
        with replacing(target, "output") as file:
            kind = "PNG" if target.suffix.lower() == ".png" else "TIFF"
            picture.save(file, kind, pnginfo=signature, software=CREATOR)
        if extra:
            layout = dict(photometric="minisblack", planarconfig="separate", compression="zlib")
            with replacing_path(extra, "output") as path:
                tifffile.imwrite(path, shares, software=CREATOR, **layout)  # type: ignore[arg-type]
        self._draw(raster, labels, source, target)

    def _write_map(self, source: Path, target: Path, extra: Path | None) -> Iterator[str]:
        labeller, count = self.labeller, 0
        with maps.Map(source) as scene, ExitStack() as files:
            values, names, size = labeller.values, labeller.classes.names, scene.size
            mask = files.enter_context(scene.twin(target, 1, values.dtype, int(values[-1])))
            if labeller.palette is not None:
                mask.write_colormap(1, dict(enumerate(map(tuple, labeller.palette.tolist()))))
            if extra:
                odds = files.enter_context(scene.twin(extra, len(names), np.float32, np.nan))
                odds.descriptions = tuple(names)
            is_drawn = labeller.settings.overlays and size[0] * size[1] <= MOST_PIXELS_WHOLE
            drawn = np.empty(size, np.int16) if is_drawn else None
            for tile, labels, shares in labeller.tiles(scene, source):
                window, count = tuple((span.start, span.stop) for span in tile), count + 1
                mask.write(values[labels], 1, window=window)
                if extra:
                    odds.write(shares, window=window)
                if drawn is not None:
                    drawn[tile] = labels
            if drawn is not None:
                whole = scene.read((slice(0, size[0]), slice(0, size[1])), labeller.channels())
                self._draw(whole, drawn, source, target)
        if count > 1:
            yield f"{source} is labelled in {count:,} tiles. predict.tile sets their side."

    def _draw(self, raster: Raster, labels: np.ndarray, source: Path, target: Path) -> None:
        if self.labeller.settings.overlays:
            shown = as_rgb(self.labeller.segmenter.preprocessing.levels(raster.shades()))
            picture = overlay(shown, labels, self.labeller.classes.colours)
            write_overlay(picture, source, target.parent, target.stem)
