"""Holds what is learnt from the data, which a run needs to resume or to predict."""

from dataclasses import dataclass, field
from typing import Self

from memfit.data.geometry import Size
from memfit.data.preprocessing import Preprocessing
from memfit.data.raster import Scaling
from memfit.files import Record
from memfit.task.base import BaseMetadata
from memfit.tasks.segmentation.classes import Classes
from memfit.tasks.segmentation.settings import DataSettings, LabelSettings


@dataclass(frozen=True)
class Metadata(BaseMetadata):
    classes: Classes
    class_pixels: list[int]
    """They are counted in the training masks."""
    channels: int
    window: list[list[float]] | None
    crop: Size
    mirrored: list[int] | None = field(default=None, kw_only=True)
    """Where classes have sides, each becomes this one in a mirror. -1 means that it has no twin."""
    scaling: Scaling | None = field(default=None, kw_only=True)
    """This turns the training images' stored values into measurements."""

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    def preprocessing(self, data: DataSettings) -> Preprocessing:
        own = Preprocessing(
            self.channels, data.channels, self.window, data.mean, data.std, data.bgr
        )
        return own.following(self.normalisation)

    def plain(self) -> Record:
        record, classes = super().plain(), self.classes
        del record["classes"]
        return record | {
            "crop": list(self.crop),
            "colours": [list(colour) for colour in classes.colours],
            "class_gap": classes.gap,
            "class_regions": classes.regions,
            "classes_of_values": [list(pair) for pair in classes.of_values.items()],
        }

    @classmethod
    def of(cls, record: Record) -> Self:
        colours = [(red, green, blue) for red, green, blue in record["colours"]]
        table = dict(record["classes_of_values"])
        rest = record["class_gap"], record["class_regions"]
        classes = Classes(record["class_names"], colours, table, *rest)
        return super().of(record | {"classes": classes, "crop": tuple(record["crop"])})


def unnamed_classes(data: LabelSettings) -> tuple[Classes, list[str]]:
    """Return as many as the settings say, or else two, and what has been assumed."""
    count = 2 if data.binary_threshold else data.class_count
    return Classes([""] * (count or 2), [], {}), [] if count else ["data.num_classes=2"]
