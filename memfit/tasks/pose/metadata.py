"""What is learnt from the labels, and is needed to resume a run or to use its weights."""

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
    """One of "single", "centroid", "instance" and "bottomup"."""
    skeleton: Skeleton
    limbs: list[Pair]
    """The edges of the part affinity fields, from the root outwards."""
    anchor: int | None
    channels: int
    window: list[list[float]] | None
    crop: Size
    most_instances: int
    reach: float
    """How far, in the frames' pixels, nearly every instance's points lie from its anchor."""
    has_unlabelled: bool = False
    """Whether the targets come with the regions that get no loss."""

    @property
    def class_names(self) -> list[str]:
        return ["centroid"] if self.stage == "centroid" else self.skeleton.nodes

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.unnormalised(self.channels, self.window)

    def levels(self, image: np.ndarray, name: object) -> np.ndarray:
        """With the channels that the network takes, in 8 bits or from 0 to 1."""
        if (image.shape[2], self.channels) == (3, 1):
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
        if fault := self.preprocessing.fault(name, image.shape[2], image.dtype.name):
            raise UserError(fault)
        return self.preprocessing.levels(image)

    @classmethod
    def of(cls, record: Record) -> Self:
        typed = {"skeleton": Skeleton(**record["skeleton"]), "crop": tuple(record["crop"])}
        return super().of(record | typed)
