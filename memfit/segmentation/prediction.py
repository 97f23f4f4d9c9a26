"""Writes the masks of unlabelled images."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from memfit.data.decoding import read_raster
from memfit.data.destinations import for_each_image
from memfit.data.preprocessing import as_rgb
from memfit.errors import UserError, require_choice
from memfit.files import replacing
from memfit.segmentation.classes import Classes
from memfit.segmentation.pictures import overlay
from memfit.segmentation.readers import cityscapes
from memfit.segmentation.segmenter import Segmenter

_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF"}
_SIGNATURE = b"Software\0memfit"


@dataclass
class PredictSettings:
    overlays: bool = False
    ids: str = "classes"

    def __post_init__(self) -> None:
        require_choice("predict.ids", self.ids, ("classes", "cityscapes"))


@dataclass
class MaskWriter:
    segmenter: Segmenter
    classes: Classes
    settings: PredictSettings

    def __post_init__(self) -> None:
        self._prepared = 0
        official = [name for name, _, _ in cityscapes.CLASSES]
        if self.settings.ids == "cityscapes" and len(self.classes.names) != len(official):
            raise UserError(
                f"predict.ids=cityscapes needs its {len(official)} classes, and this run has "
                f"{len(self.classes.names)}. Leave it out."
            )

    def write_all(self, source: Path, output: Path) -> Iterator[str]:
        return for_each_image(source, output, list(_FORMATS), _SIGNATURE, self._write)

    def _write(self, source: Path, target: Path) -> Iterator[str]:
        raster = read_raster(source)
        image, preprocessing = raster.shades(), self.segmenter.preprocessing
        height, width, channels = image.shape
        if fault := preprocessing.fault(source, channels, image.dtype.name):
            raise UserError(fault)
        if image.dtype != np.uint8 and preprocessing.window is None:
            yield f"{source} has 16 bits and the training images had 8, so it is scaled down."
        if height * width > self._prepared:
            self.segmenter.prepare((height, width))
            self._prepared = height * width
        labels = self.segmenter.labels(image)
        if unknown := int((labels < 0).sum()):
            yield f"{source}: {unknown:,} pixels had non-finite logits, and have no class."
        if (void := raster.void()) is not None:
            labels[void] = -1
        _save(self._picture(labels), target)
        if self.settings.overlays:
            drawn = overlay(as_rgb(preprocessing.levels(image)), labels, self.classes.colours)
            _save(Image.fromarray(drawn), target.parent / "overlays" / f"{target.stem}.jpg")

    def _picture(self, labels: np.ndarray) -> Image.Image:
        """A pixel without a class gets the highest value, or for Cityscapes 0."""
        if self.settings.ids == "cityscapes":
            ids = np.array([*(label_id for _, label_id, _ in cityscapes.CLASSES), 0], np.uint8)
            return Image.fromarray(ids[labels])
        numbers = self.classes.numbers
        if numbers[-1] >= 255:
            return Image.fromarray(np.array([*numbers, 65535], np.uint16)[labels])
        picture = Image.fromarray(np.array([*numbers, 255], np.uint8)[labels])
        palette = np.zeros((256, 3), np.uint8)
        palette[numbers] = self.classes.colours
        picture.putpalette(palette.tobytes())
        return picture


def _save(picture: Image.Image, path: Path) -> None:
    signature = PngInfo()
    signature.add_text("Software", "memfit")
    options = {"quality": 90} if path.suffix == ".jpg" else {}
    kind = _FORMATS.get(path.suffix.lower(), "JPEG")
    with replacing(path, "output") as file:
        picture.save(file, kind, pnginfo=signature, software=_SIGNATURE.decode(), **options)
