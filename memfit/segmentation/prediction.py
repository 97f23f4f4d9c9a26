"""Writes the masks of unlabelled images."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from memfit.data.destinations import for_each_image
from memfit.data.images import read_image
from memfit.data.preprocessing import as_rgb
from memfit.errors import UserError, require_choice
from memfit.files import replacing
from memfit.segmentation.classes import Classes
from memfit.segmentation.pictures import overlay
from memfit.segmentation.readers import cityscapes
from memfit.segmentation.segmenter import Segmenter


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
        return for_each_image(source, output, ".png", b"Software\0memfit", self._write)

    def _write(self, source: Path, target: Path) -> Iterator[str]:
        image, preprocessing = read_image(source), self.segmenter.preprocessing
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
        _save(self._picture(labels), target)
        if self.settings.overlays:
            drawn = overlay(as_rgb(preprocessing.levels(image)), labels, self.classes.colours)
            _save(Image.fromarray(drawn), target.parent / "overlays" / f"{target.stem}.jpg")

    def _picture(self, labels: np.ndarray) -> Image.Image:
        """A pixel without a class gets the highest value, or for Cityscapes 0."""
        if self.settings.ids == "cityscapes":
            ids = np.array([*(label_id for _, label_id, _ in cityscapes.CLASSES), 0], np.uint8)
            return Image.fromarray(ids[labels])
        if len(self.classes.names) > 255:
            return Image.fromarray(labels.astype(np.uint16))
        picture, palette = Image.fromarray(labels.astype(np.uint8)), np.zeros((256, 3), np.uint8)
        palette[: len(self.classes.colours)] = self.classes.colours
        picture.putpalette(palette.tobytes())
        return picture


def _save(picture: Image.Image, path: Path) -> None:
    signature = PngInfo()
    signature.add_text("Software", "memfit")
    with replacing(path, "output") as file:
        picture.save(
            file, "JPEG" if path.suffix == ".jpg" else "PNG", pnginfo=signature, quality=90
        )
