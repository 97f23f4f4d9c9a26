"""Makes training patches as tensors."""

import math
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from memfit.data.cache import cache_folder
from memfit.progress_bars import progress_bar
from memfit.task.samples import Samples
from memfit.tasks.segmentation.sides import swapped
from memfit.tasks.volumes.check import Checked
from memfit.tasks.volumes.pictures import three_planes
from memfit.tasks.volumes.settings import VolumeAugmentSettings, VolumeDataSettings
from memfit.tasks.volumes.shapes import coarse_axis
from memfit.tasks.volumes.store import Prepared

_Patch = tuple[np.ndarray, np.ndarray]
"""These are the voxels and the labels."""

_WARPED_SHARE = 0.3
"""Resampling blurs, so most patches are left as they are."""


class Patches(Samples[_Patch]):
    sheet_shape = 6, 1

    def __init__(
        self, checked: Checked, data: VolumeDataSettings, augment: VolumeAugmentSettings, seed: int
    ) -> None:
        metadata = checked.metadata
        folder = (
            Path(data.cache_dir).expanduser() if data.cache_dir else cache_folder() / "prepared"
        )
        self._volumes = [
            Prepared.of(entry.sample, metadata, data.binary_threshold, folder.absolute())
            for entry in progress_bar(checked.volumes("train"), "Preparing the volumes")
        ]
        self._crop, self._spacing = np.array(metadata.crop), np.array(metadata.spacing)
        self._settings, self._colours = augment, metadata.classes.colours
        self._mirrored = metadata.mirrored
        super().__init__(len(self._volumes), seed)

    def encode(self, sample: _Patch) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(sample[0]), torch.from_numpy(sample[1])

    def draw(self, sample: _Patch) -> np.ndarray:
        return three_planes(sample[0][0], [sample[1]], self._spacing.tolist(), self._colours)

    def sample(self, index: int, rng: np.random.Generator) -> _Patch:
        volume = self._volumes[index]
        corner, settings = self._corner(volume, rng), self._settings
        warps = settings.rotation or settings.scale_range != [1, 1]
        if warps and rng.random() < _WARPED_SHARE:
            image, labels = self._warped(volume, corner, self._linear(rng))
        else:
            image, labels = volume.patch(tuple(corner), tuple(self._crop))
        axes = np.flatnonzero(rng.random(3) < settings.flip)
        if self._mirrored and len(axes) % 2:
            lacks_a_twin = -1 in self._mirrored
            axes, labels = (
                (axes[1:], labels) if lacks_a_twin else (axes, swapped(labels, self._mirrored))
            )
        image, labels = np.flip(image, tuple(axes + 1)), np.flip(labels, tuple(axes))
        return self._shaded(image.copy(), rng), labels.copy()

    def _corner(self, volume: Prepared, rng: np.random.Generator) -> np.ndarray:
        """Draw a corner that keeps the patch inside the volume, or the volume inside the patch."""
        room = np.subtract(volume.size(), self._crop)
        first, last = np.minimum(room, 0), np.maximum(room, 0)
        corner = rng.integers(first, last + 1)
        if rng.random() < self._settings.foreground_share and len(places := volume.places()):
            own = places[places[:, 0] == rng.choice(np.unique(places[:, 0]))]
            corner = (rng.choice(own)[1:] - self._crop // 2).clip(first, last)
        return np.asarray(corner)

    def _linear(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a map from the patch's voxels to the volume's. Thick planes stay in their place."""
        angles = np.radians(rng.uniform(-1, 1, 3) * self._settings.rotation)
        low, high = self._settings.scale_range
        zoom = np.full(3, rng.uniform(low, high))
        if (axis := coarse_axis(self._spacing.tolist())) is not None:
            angles, zoom[axis] = angles * (np.arange(3) == axis), 1
        turn = Rotation.from_euler("XYZ", angles).as_matrix()
        return np.asarray(turn * self._spacing / self._spacing[:, None] / zoom)

    def _warped(self, volume: Prepared, corner: np.ndarray, linear: np.ndarray) -> _Patch:
        reach = np.abs(linear) @ self._crop
        margin = np.array([max(0, math.ceil(extra / 2) + 1) for extra in reach - self._crop])
        image, labels = volume.patch(tuple(corner - margin), tuple(self._crop + 2 * margin))
        offset = (np.array(labels.shape) - 1 - linear @ (self._crop - 1)) / 2

        def warp(voxels: np.ndarray, order: int) -> np.ndarray:
            shape = tuple(self._crop)
            warped = ndimage.affine_transform(voxels, linear, offset, shape, None, order, "reflect")
            return np.asarray(warped)

        return np.stack([warp(modality, 1) for modality in image]), warp(labels, 0)

    def _shaded(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw noise, a gain and a gamma. The last keeps the mean and the deviation."""
        has_noise, has_gain, has_gamma = rng.random(3) < self._settings.intensity
        if has_noise:
            image = image + rng.uniform(0, 0.1) * rng.standard_normal(image.shape, np.float32)
        if has_gain:
            image = image * rng.uniform(0.75, 1.25)
        if has_gamma and (span := np.ptp(image)):
            bent = ((image - image.min()) / span) ** rng.uniform(0.7, 1.5)
            image = (bent - bent.mean()) / bent.std() * image.std() + image.mean()
        return image.astype(np.float32, copy=False)
