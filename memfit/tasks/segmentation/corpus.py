"""Holds a labelled set as a reader finds it, before anything is decoded."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from memfit.data.cache import stamp_of
from memfit.data.decoding import read_raster
from memfit.data.splitting import SPLITS
from memfit.errors import UserError
from memfit.tasks.segmentation.masks import Colour, Mask, MaskFormat


class Sample(Protocol):
    @property
    def image_name(self) -> str: ...

    @property
    def mask_name(self) -> str: ...

    def stamp(self) -> str | None:
        """It changes whenever `load` would give something else. None if that cannot be known."""

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        """The image has height, width and channels."""


@dataclass(frozen=True, slots=True)
class FilePair:
    image_name: str
    mask_name: str

    def stamp(self) -> str | None:
        return stamp_of(Path(self.image_name), Path(self.mask_name))

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        try:
            image = read_raster(Path(self.image_name))
        except UserError as first:
            try:
                masks.read(Path(self.mask_name))
            except UserError as second:
                raise UserError(f"{first} {second}") from None
            raise
        return masks.read(Path(self.mask_name)).under(image)


@dataclass
class Legend:
    """This holds what a set says of its own classes."""

    source: str = "this data set"
    names: list[str] | None = None
    colours: list[Colour] | None = None
    of_values: dict[int, int] | None = None
    """A format may have its own table from stored values to classes. Colours are then for show."""
    regions: list[list[int]] | None = None
    """Each class may name a region, which is made up of these classes."""


@dataclass
class Corpus:
    layout: str
    root: Path | None = None
    splits: dict[str, list[Sample]] = field(default_factory=lambda: {s: [] for s in SPLITS})
    legend: Legend = field(default_factory=Legend)
    unlabelled: list[str] = field(default_factory=list)
    """This holds A message for each image that ought to have a mask and has none."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def samples(self) -> list[Sample]:
        return [sample for split in self.splits.values() for sample in split]

    def name_of(self, sample: Sample) -> str:
        """Return a name that stays the same wherever the set is moved to."""
        path = Path(sample.image_name)
        inside = self.root is not None and path.is_relative_to(self.root)
        return path.relative_to(self.root or "").as_posix() if inside else sample.image_name
