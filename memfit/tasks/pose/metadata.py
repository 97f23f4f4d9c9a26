"""Holds what is learnt from the labels, which a run needs to resume or to predict."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from memfit.data.geometry import Size
from memfit.data.preprocessing import Preprocessing
from memfit.errors import UserError
from memfit.files import Record
from memfit.task.base import BaseMetadata
from memfit.tasks.pose.skeleton import Pair, Skeleton


@dataclass(frozen=True)
class Metadata(BaseMetadata):
    stage: str
    """This is one of "single", "centroid", "instance" and "bottomup"."""
    skeleton: Skeleton
    limbs: list[Pair]
    """These are the edges of the part affinity fields, from the root outwards."""
    anchor: int | None
    channels: int
    window: list[list[float]] | None
    crop: Size
    most_instances: int
    reach: float
    """Nearly every instance's points lie within so many of the frame's pixels from its anchor."""
    has_unlabelled: bool = False
    """This says whether the targets come with the regions that get no loss."""

    layout: str | None = None
    """This is the labels' format, which decides what they mean and how they are scored."""

    @property
    def class_names(self) -> list[str]:
        return ["centroid"] if self.stage == "centroid" else self.skeleton.nodes

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.unnormalised(self.channels, self.window).following(self.normalisation)

    def levels(self, image: np.ndarray, name: object) -> np.ndarray:
        """Return the channels that the network takes, in 8 bits or from 0 to 1."""
        if (image.shape[2], self.channels) == (3, 1):
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
        if fault := self.preprocessing.fault(name, image.shape[2], image.dtype.name):
            raise UserError(fault)
        return self.preprocessing.levels(image)

    @classmethod
    def of(cls, record: Record) -> Self:
        typed = {"skeleton": Skeleton(**record["skeleton"]), "crop": tuple(record["crop"])}
        return super().of(record | typed)
