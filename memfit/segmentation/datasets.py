"""Training samples as tensors."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from memfit.data.augmentation import Augmentation, AugmentSettings
from memfit.data.geometry import Size, Window
from memfit.data.order import sample_generator
from memfit.segmentation import IGNORE
from memfit.segmentation.check import Checked
from memfit.segmentation.settings import DataSettings


class TrainingSet(Dataset[tuple[Tensor, Tensor]]):
    """Indexed by `(epoch, index)`, which with the seed decide everything that is drawn."""

    def __init__(
        self, checked: Checked, data: DataSettings, augment: AugmentSettings, seed: int
    ) -> None:
        facts, split = checked.facts, checked.splits["train"]
        self._samples = [entry.sample for entry in split]
        self._masks, self._classes, self._crop = checked.masks, facts.classes, facts.crop
        self._preprocessing, self._scale = facts.preprocessing(data), data.scale
        self._settings, self._seed = augment, seed
        self._augment = Augmentation(augment, IGNORE)
        if augment.rare_class_share:
            present = np.array([facts.classes.pixels(entry.found.values) > 0 for entry in split])
            self._holders = [np.flatnonzero(column) for column in present.T]
            pixels = np.maximum(facts.class_pixels, 1)
            rarity = present.any(axis=0) / np.sqrt(pixels)
            self._odds = rarity / rarity.sum()
        if augment.steps:
            self._augment.try_on(*self._cropped(0, np.random.default_rng(0), None))

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
        levels, labels = self.augmented(*key)
        return self._preprocessing.tensor(levels), torch.from_numpy(np.array(labels, np.int16))

    def augmented(self, epoch: int, index: int) -> tuple[np.ndarray, np.ndarray]:
        rng, wanted = sample_generator(self._seed, epoch, index), None
        if self._settings.rare_class_share and rng.random() < self._settings.rare_class_share:
            wanted = int(rng.choice(len(self._odds), p=self._odds))
            index = int(rng.choice(self._holders[wanted]))
        return self._augment(*self._cropped(index, rng, wanted), rng)

    def _cropped(
        self, index: int, rng: np.random.Generator, wanted: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        image, mask = self._samples[index].load(self._masks)
        values = mask.values
        showing = None if wanted is None else _pixel_of(self._classes.decode(values) == wanted, rng)
        low, high = self._settings.scale_range
        factor = self._scale * rng.uniform(low, high)
        window = Window.draw(values.shape, factor, self._crop, rng, showing)
        levels = self._preprocessing.levels(image[window.source])
        labels = self._classes.decode(values[window.source])
        smooth = self._scale < 1 or self._settings.antialias
        return window.image(levels, smooth), window.mask(labels, IGNORE)


def _pixel_of(region: np.ndarray, rng: np.random.Generator) -> Size | None:
    places = np.flatnonzero(region)
    return divmod(int(rng.choice(places)), region.shape[1]) if len(places) else None
