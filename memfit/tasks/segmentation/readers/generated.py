"""Draws scenes on demand, to try a recipe without any download."""

import colorsys
from dataclasses import dataclass

import cv2
import numpy as np

from memfit.data.geometry import Size
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.corpus import Corpus, Legend
from memfit.tasks.segmentation.masks import Mask, MaskFormat

_TRAINING_SCENES, _VALIDATION_SCENES = 128, 12
_VOID = 65535


@dataclass(frozen=True)
class Scene:
    """Draws sky over ground, with noisy shapes whose hue and outline tell their class."""

    number: int
    classes: int
    size: Size

    @property
    def image_name(self) -> str:
        return f"generated scene {self.number}"

    mask_name = image_name

    def stamp(self) -> None:
        return None

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        mask = self._shapes()
        image = self._painted(mask)
        mask[-max(1, self.size[0] // 32) :] = _VOID  # The camera car's bonnet.
        return image, Mask(mask)

    def _painted(self, mask: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng([1, self.number])
        hues = (
            0.6 + (np.arange(self.classes) + rng.uniform(-0.2, 0.2, self.classes)) / self.classes
        ) % 1
        colours = [colorsys.hsv_to_rgb(hue, *rng.uniform((0.4, 0.5), (0.9, 1.0))) for hue in hues]
        image: np.ndarray = (np.array(colours) * 190).astype(np.uint8).take(mask, axis=0)
        image += rng.integers(64, size=image.shape, dtype=np.uint8)
        return image

    def _shapes(self) -> np.ndarray:
        rng = np.random.default_rng([0, self.number])
        height, width = self.size
        mask = np.zeros(self.size, np.uint16)
        mask[int(height * rng.uniform(0.3, 0.6)) :] = 1
        for label in rng.integers(min(2, self.classes - 1), self.classes, size=8):
            corners = 3 + label % 4
            angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
            outline = (
                np.stack([np.cos(angles), np.sin(angles)], 1) * height * rng.uniform(0.1, 0.25)
            )
            centre = rng.uniform(0, (width, height))
            cv2.fillConvexPoly(mask, (centre + outline).astype(np.int32), (int(label),))
        return mask


def read(classes: int, size: Size) -> Corpus:
    scenes = [
        Scene(number, classes, size) for number in range(_TRAINING_SCENES + _VALIDATION_SCENES)
    ]
    names = ["sky", "ground", *(f"shape {label}" for label in range(2, classes))]
    table = {label: label for label in range(classes)} | {_VOID: IGNORE}
    corpus = Corpus("generated", legend=Legend("The generator", names, None, table))
    corpus.splits["train"] += scenes[:_TRAINING_SCENES]
    corpus.splits["val"] += scenes[_TRAINING_SCENES:]
    return corpus
