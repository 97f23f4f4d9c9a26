"""What is learnt from the data, and is needed to resume a run or to use its weights."""

from dataclasses import asdict, dataclass
from typing import Any

from memfit.data.geometry import Size
from memfit.data.preprocessing import Preprocessing
from memfit.segmentation.classes import Classes
from memfit.segmentation.settings import DataSettings


@dataclass(frozen=True)
class Facts:
    classes: Classes
    class_pixels: list[int]
    """In the training masks."""
    channels: int
    window: list[list[float]] | None
    crop: Size
    training_digest: str
    """Of the training images' names, in their order."""
    held_out: list[str] | None
    """The validation images, if memfit chose them."""

    def preprocessing(self, data: DataSettings) -> Preprocessing:
        return Preprocessing(
            self.channels, data.channels, self.window, data.mean, data.std, data.bgr
        )

    def plain(self) -> dict[str, Any]:
        """In the types that JSON has."""
        classes = self.classes
        rest = {key: value for key, value in asdict(self).items() if key != "classes"}
        return rest | {
            "crop": list(self.crop),
            "class_names": classes.names,
            "colours": [list(colour) for colour in classes.colours],
            "class_gap": classes.gap,
            "classes_of_values": [list(pair) for pair in classes.of_values.items()],
        }

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Facts":
        colours = [(red, green, blue) for red, green, blue in plain["colours"]]
        table = dict(plain["classes_of_values"])
        classes = Classes(plain["class_names"], colours, table, plain.get("class_gap"))
        keys = ("class_pixels", "channels", "window", "training_digest", "held_out")
        return cls(classes, crop=tuple(plain["crop"]), **{key: plain[key] for key in keys})
