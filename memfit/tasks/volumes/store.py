"""Prepares volumes once on disk, and reads them from there by patches."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memfit.files import OUTPUT_FORMAT, replacing
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.volumes.cases import Case
from memfit.tasks.volumes.metadata import Metadata, resized
from memfit.tasks.volumes.settings import Sides

_PLACES_A_CLASS = 2000


@dataclass(frozen=True)
class Prepared:
    stem: Path

    @classmethod
    def of(cls, case: Case, metadata: Metadata, threshold: int | None, folder: Path) -> "Prepared":
        """Its name changes with the files, and with all that is done to them."""
        recipe = (
            case.stamp(),
            metadata.spacing,
            metadata.unit,
            metadata.windows,
            sorted(metadata.classes.of_values.items()),
        )
        name = hashlib.sha256(ascii((recipe, threshold)).encode()).hexdigest()[:24]
        prepared = cls(folder / f"{name}-format-{OUTPUT_FORMAT}")
        if not prepared._is_whole():
            prepared._write(case, metadata, threshold)
        return prepared

    def patch(self, corner: Sides, size: Sides) -> tuple[np.ndarray, np.ndarray]:
        """Outside the volume the image is 0, its mean, and the labels are ignored."""
        image, labels = self._mapped("image"), self._mapped("labels")
        low = np.clip(corner, 0, labels.shape)
        high = np.clip(np.add(corner, size), low, labels.shape)
        inside = tuple(map(slice, low, high))
        place = tuple(map(slice, low - corner, high - corner))
        own_image = np.zeros((len(image), *size), np.float32)
        own_labels = np.full(size, IGNORE, np.int16)
        own_image[(slice(None), *place)], own_labels[place] = (
            image[(slice(None), *inside)],
            labels[inside],
        )
        return own_image, own_labels

    def size(self) -> Sides:
        return tuple(self._mapped("labels").shape)

    def places(self) -> np.ndarray:
        """Return rows of a class other than the first, and a voxel that has it."""
        return np.array(self._mapped("places"))

    def _mapped(self, part: str) -> np.ndarray:
        """Map the file anew each time, so that no page of it stays with the process."""
        mapped: np.ndarray = np.load(self._path(part), mmap_mode="r")
        return mapped

    def _path(self, part: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{part}.npy")

    def _is_whole(self) -> bool:
        try:
            return all(self._mapped(part).ndim for part in ("image", "labels", "places"))
        except (OSError, ValueError, EOFError):
            return False

    def _write(self, case: Case, metadata: Metadata, threshold: int | None) -> None:
        volume = case.image()
        image = metadata.prepared(volume)
        labels = metadata.classes.decode(case.values(volume, threshold))
        labels = resized(labels, image.shape[1:], "nearest-exact")
        places = [np.empty((0, 4), np.int64)]
        for label in np.unique(labels[labels > 0]):
            flat = np.flatnonzero(labels == label)
            flat = flat[:: -(-len(flat) // _PLACES_A_CLASS)]
            places.append(
                np.column_stack([[label] * len(flat), *np.unravel_index(flat, labels.shape)])
            )
        parts = {"image": image, "labels": labels, "places": np.concatenate(places)}
        for part, content in parts.items():
            # Other runs, and this one's other processes, may be at the same file.
            with replacing(self._path(f"{part}.{os.getpid()}"), "data.cache_dir") as file:
                np.save(file, content)
            self._path(f"{part}.{os.getpid()}").replace(self._path(part))
