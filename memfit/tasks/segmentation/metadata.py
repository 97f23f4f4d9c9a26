"""Holds what is learnt from the data, which a run needs to resume or to predict."""

from dataclasses import dataclass
from typing import Self

from memfit.data.geometry import Size
from memfit.data.preprocessing import Preprocessing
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

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    def preprocessing(self, data: DataSettings) -> Preprocessing:
        return Preprocessing(
            self.channels, data.channels, self.window, data.mean, data.std, data.bgr
        )

    def plain(self) -> Record:
        record, classes = super().plain(), self.classes
        del record["classes"]
        return record | {
            "crop": list(self.crop),
            "colours": [list(colour) for colour in classes.colours],
            "class_gap": classes.gap,
            "classes_of_values": [list(pair) for pair in classes.of_values.items()],
        }

    @classmethod
    def of(cls, record: Record) -> Self:
        colours = [(red, green, blue) for red, green, blue in record["colours"]]
        table = dict(record["classes_of_values"])
        classes = Classes(record["class_names"], colours, table, record["class_gap"])
        return super().of(record | {"classes": classes, "crop": tuple(record["crop"])})


def unnamed_classes(data: LabelSettings) -> tuple[Classes, list[str]]:
    """Return as many as the settings say, or else two, and what has been assumed."""
    count = 2 if data.binary_threshold else data.class_count
    return Classes([""] * (count or 2), [], {}), [] if count else ["data.num_classes=2"]
