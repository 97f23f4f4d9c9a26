"""Training samples as tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from memfit.data.augmentation import Augmentation, AugmentSettings
from memfit.data.geometry import Size, Window
from memfit.data.maps import Map, Part, has_rasterio, reads_by_windows
from memfit.data.order import sample_generator
from memfit.segmentation import IGNORE
from memfit.segmentation.check import Checked, Labelled
from memfit.segmentation.settings import DataSettings

_WHOLE = slice(None), slice(None)
_MOST_DRAWS = 11
_MOST_DECODED_WHOLE = 1 << 22


class TrainingSet(Dataset[tuple[Tensor, Tensor]]):
    """Indexed by `(epoch, index)`, which with the seed decide everything that is drawn."""

    def __init__(
        self, checked: Checked, data: DataSettings, augment: AugmentSettings, seed: int
    ) -> None:
        facts, split = checked.facts, checked.splits["train"]
        self._samples = [entry.sample for entry in split]
        self._masks, self._classes, self._crop = checked.masks, facts.classes, facts.crop
        self._sizes = [entry.size for entry in split]
        self._channels = [entry.found.channels for entry in split]
        self._by_windows = list(map(_is_large_map, split))
        self._preprocessing, self._scale_of = facts.preprocessing(data), data.scale_of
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
        load = self._loader(index, whole=wanted is not None)
        size, showing = self._sizes[index], None
        if wanted is not None:
            showing = _pixel_of(self._classes.decode(load(_WHOLE)[1]) == wanted, rng)
        low, high = self._settings.scale_range
        scale = self._scale_of(size)
        factor = scale * rng.uniform(low, high)
        for _ in range(_MOST_DRAWS):
            window = Window.draw(size, factor, self._crop, rng, showing)
            image, values = load(window.source)
            labels = self._classes.decode(values)
            if _is_mixed(labels, self._settings.max_class_share):
                break
        smooth = scale < 1 or self._settings.antialias
        return window.image(self._preprocessing.levels(image), smooth), window.mask(labels, IGNORE)

    def _loader(self, index: int, whole: bool) -> Callable[[Part], tuple[np.ndarray, np.ndarray]]:
        """Gives a part of the image and of its mask. Of a large map, only that part is read."""
        sample = self._samples[index]
        if not whole and self._by_windows[index]:
            return partial(self._read_part, index)
        image, mask = sample.load(self._masks)
        return lambda part: (image[part], mask.values[part])

    def _read_part(self, index: int, part: Part) -> tuple[np.ndarray, np.ndarray]:
        sample, channels = self._samples[index], self._channels[index]
        with Map(Path(sample.image_name)) as scene, Map(Path(sample.mask_name)) as labels:
            mask = self._masks.decode(labels.read(part), sample.mask_name)
            image, mask = mask.under(scene.read(part, channels))
        return image, mask.values


def _is_large_map(entry: Labelled) -> bool:
    files = entry.sample.image_name, entry.sample.mask_name
    is_large = entry.size[0] * entry.size[1] > _MOST_DECODED_WHOLE and not entry.found.lossy
    return is_large and has_rasterio() and all(reads_by_windows(Path(file)) for file in files)


def _is_mixed(labels: np.ndarray, largest_share: float) -> bool:
    if largest_share == 1:
        return True
    counts = np.bincount(labels[labels != IGNORE], minlength=1)
    return bool(counts.max() < largest_share * counts.sum())


def _pixel_of(region: np.ndarray, rng: np.random.Generator) -> Size | None:
    places = np.flatnonzero(region)
    return divmod(int(rng.choice(places)), region.shape[1]) if len(places) else None


def random_batch(
    classes: int, channels: int, batch: int, size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Images or volumes, and masks in which some pixels are ignored."""
    masks = torch.randint(classes + 1, (batch, *size), dtype=torch.int16)
    return torch.randn(batch, channels, *size), masks.masked_fill_(masks == classes, IGNORE)
