"""Makes training samples as tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from memfit.data.geometry import Size, Window
from memfit.data.maps import Map, Part, has_rasterio, reads_by_windows
from memfit.data.preprocessing import as_rgb
from memfit.task.samples import Samples
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.check import Checked, Labelled
from memfit.tasks.segmentation.pictures import side_by_side
from memfit.tasks.segmentation.settings import AugmentSettings, DataSettings
from memfit.tasks.segmentation.sides import swapped

_Crop = tuple[np.ndarray, np.ndarray]
"""These are the image's levels and the labels."""

_WHOLE = slice(None), slice(None)
_MOST_DRAWS = 11
_MOST_DECODED_WHOLE = 1 << 22


class Crops(Samples[_Crop]):
    sheet_shape = 4, 3

    def __init__(
        self, checked: Checked, data: DataSettings, augment: AugmentSettings, seed: int
    ) -> None:
        from memfit.data.augmentation import Augmentation  # Albumentations is slow to load.

        metadata, split = checked.metadata, checked.splits["train"]
        super().__init__(len(split), seed)
        self._samples = [entry.sample for entry in split]
        self._masks, self._classes, self._crop = checked.masks, metadata.classes, metadata.crop
        self._sizes = [entry.size for entry in split]
        self._channels = [entry.found.channels for entry in split]
        self._by_windows = list(map(_is_large_map, split))
        self._preprocessing, self._scale_of = metadata.preprocessing(data), data.scale_of
        self._settings, self._mirrored = augment, metadata.mirrored
        self._augment = Augmentation(
            augment.steps, (augment.horizontal_flip, augment.vertical_flip), IGNORE
        )
        if augment.rare_class_share:
            present = np.array([metadata.classes.pixels(entry.found.values) > 0 for entry in split])
            self._holders = [np.flatnonzero(column) for column in present.T]
            pixels = np.maximum(metadata.class_pixels, 1)
            rarity = present.any(axis=0) / np.sqrt(pixels)
            self._odds = rarity / rarity.sum()
        if augment.steps:
            self._augment.try_on(*self._cropped(0, np.random.default_rng(0), None))

    def encode(self, sample: _Crop) -> tuple[Tensor, Tensor]:
        levels, labels = sample
        return self._preprocessing.tensor(levels), torch.from_numpy(np.array(labels, np.int16))

    def draw(self, sample: _Crop) -> np.ndarray:
        return side_by_side(as_rgb(sample[0]), [sample[1]], self._classes.colours, 256)

    def sample(self, index: int, rng: np.random.Generator) -> _Crop:
        wanted = None
        if self._settings.rare_class_share and rng.random() < self._settings.rare_class_share:
            wanted = int(rng.choice(len(self._odds), p=self._odds))
            index = int(rng.choice(self._holders[wanted]))
        crop = self._cropped(index, rng, wanted)
        if not self._mirrored:
            return self._augment(*crop, rng)
        levels, labels, is_mirrored = self._augment.with_handedness(*crop, rng)
        if is_mirrored and -1 in self._mirrored:
            return levels[:, ::-1].copy(), labels[:, ::-1].copy()
        return levels, swapped(labels, self._mirrored) if is_mirrored else labels

    def _cropped(self, index: int, rng: np.random.Generator, wanted: int | None) -> _Crop:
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
        """Give a part of the image and of its mask. Of a large map, only that part is read."""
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
    """Return images or volumes, and masks in which some pixels are ignored."""
    masks = torch.randint(classes + 1, (batch, *size), dtype=torch.int16)
    return torch.randn(batch, channels, *size), masks.masked_fill_(masks == classes, IGNORE)
