"""Defines the keys of segmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from memfit.config import base, data
from memfit.config.data import SIZE, sides_of
from memfit.config.keys import (
    BELOW_ONE,
    FACTORS,
    PROBABILITY,
    RUNNING,
    UP_TO_ONE,
    Rule,
    Settings,
    at_least,
    key,
    like,
    one_of,
)
from memfit.data import limits
from memfit.data.augment_keys import SCALE_RANGE, require_valid_steps
from memfit.errors import require_pattern

_LONGEST_SIDE = 4
"""An image's longer side is at most so many times `data.short_side`."""
_FORMATS = one_of("auto", "folders", "list", "coco", "cityscapes", "labelme", "cvat", "yolo")
_CLASSES = Rule(
    f"from 2 to {limits.CLASSES}, the background included", lambda n: 2 <= n <= limits.CLASSES
)
_WINDOW = Rule("[low,high]", lambda w: len(w) == 2 and -math.inf < w[0] < w[1] < math.inf)
_COLOURS = Rule(
    "a list of [red,green,blue], each from 0 to 255",
    lambda colours: all(
        isinstance(c, list) and len(c) == 3 and all(v in range(256) for v in c) for c in colours
    ),
)
_INDICES = Rule("a list of indices from 0", lambda indices: min(indices or [-1]) >= 0)


@dataclass
class LabelSettings(data.DataSettings):
    """These mean the same for images and for volumes."""

    skip_unlabelled: bool = False
    """Leave out the samples without a mask, with a warning."""
    num_classes: int | None = key(None, _CLASSES)
    """By default it is inferred."""
    class_names: list[str] | None = None
    """By default they are the set's own."""
    class_values: list[int] | None = None
    """Each class's grey level in the masks."""
    ignore_index: int | None = 255
    """The stored value, or with colours the class, that counts nowhere."""
    binary_threshold: int | None = key(None, at_least(1))
    """Two classes: mask values from this up are foreground, and none is ignored."""
    group_by: str | None = key(None, text=True)
    """A regular expression. Paths in which it finds the same text stay on one side of a split."""
    window: list[float] | None = key(None, _WINDOW)
    """The intensities of deep images that become 0 and 1. By default they are inferred."""

    @property
    def listed(self) -> dict[str, list[Any]]:
        """Return the keys that list the classes, as far as they are given."""
        given = {n: vars(self).get(n) for n in ("class_names", "class_values", "colours")}
        return {name: items for name, items in given.items() if items is not None}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_pattern("data.group_by", self.group_by or "")
        for name, items in self.listed.items():
            limits.require_few_classes(f"data.{name}", len(items))
            are_distinct = len(set(map(repr, items))) == len(items) >= 2
            self.require(name, are_distinct, "two or more, all different")
            self.require(name, len(items) == self.class_count, f"{self.class_count} entries long")
        is_binary = self.class_count in (None, 2) and self.listed.keys() <= {"class_names"}
        expected = "unset with more classes, their values or colours"
        self.require("binary_threshold", is_binary or not self.binary_threshold, expected)

    @property
    def class_count(self) -> int | None:
        """Return the number of classes, if any key gives it."""
        return self.num_classes or next(map(len, self.listed.values()), None)


@dataclass
class DataSettings(LabelSettings):
    val_share: float = like(LabelSettings, "val_share", 0.15)
    format: str = key("auto", _FORMATS)
    """The set's layout."""
    generated: bool = False
    """Try the recipe on generated scenes."""
    _target_: str | None = None
    """Your own `Dataset`."""
    args: dict[str, Any] = key({})
    """That class's arguments."""
    colours: list[Any] | None = key(None, _COLOURS)
    """Each class's colour in the masks."""
    crop: Any = key("auto", SIZE.or_word("auto"))
    """The size of a training sample, after scaling."""
    short_side: int | None = key(None, at_least(16))
    """Also resize each image to this shorter side, or to a longer side of four times it if less."""
    channels: list[int] | None = key(None, _INDICES)
    """The channels to use, which are all by default."""
    mean: list[float] | None = None
    """Per channel, for pixels from 0 to 1. By default it is a pretrained network's own, or else
    ImageNet's for three channels, and 0.45 for others."""
    std: list[float] | None = key(None, FACTORS)
    """The deviations to match. Their default is found likewise, with 0.225 for others."""
    bgr: bool = False
    """The network takes the channels in reverse."""
    ade20k: bool = False
    """Take masks in `annotations/training` for ADE20K's, whose 0 is ignored, under any name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("args", self._target_ or not self.args, "empty unless data._target_ is set")

    @property
    def crop_size(self) -> Any:
        return sides_of(self.crop)

    def read_only(self, root: str) -> None:
        self.root, self.generated = root, False

    def scale_of(self, size: Sequence[int]) -> float:
        """Return the factor for an image of this height and width."""
        if self.short_side is None:
            return self.scale
        return self.scale * self.short_side / max(min(size), max(size) / _LONGEST_SIDE)


@dataclass
class AugmentSettings(Settings):
    section = "augment"
    scale_range: list[float] = key([1.0, 1.0], SCALE_RANGE)
    """Each crop is scaled by a factor drawn from it."""
    antialias: bool = False
    """Also smooth what that factor shrinks, which is closer to FC-HarDNet's own code."""
    horizontal_flip: float = key(0.5, PROBABILITY)
    """Swap left and right, and the classes whose names have those sides."""
    vertical_flip: float = key(0.0, PROBABILITY)
    """Swap top and bottom."""
    rare_class_share: float = key(0.0, PROBABILITY)
    """So many crops show a class that is chosen with odds of one over the root of its pixels."""
    max_class_share: float = key(1.0, PROBABILITY)
    """A crop is drawn again, up to ten times, while one class has this share of its labels."""
    steps: list[Any] = key([])
    """Albumentations transforms, by `name` and arguments. `OneOf` and its kin take `transforms`.
    New borders get the ignore label. A step must keep the crop's size and range."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid_steps(self.steps, moving=True)


def _are_weights(given: Any) -> bool:
    return isinstance(given, list) and all(
        isinstance(weight, int | float) and 0 <= weight < math.inf for weight in given
    )


_TERMS = one_of("cross_entropy", "focal", "bootstrapped", "ohem", "dice", "lovasz")
_SUM = Rule(
    f"{_TERMS.text}, or several joined by +",
    lambda name: {term.strip() for term in name.split("+")} <= set(_TERMS.words),
    _TERMS.words,
)
_CLASS_WEIGHTS = Rule("a number from 0 up a class", lambda each: _are_weights(each) and any(each))
_AUX_WEIGHTS = Rule("a number an output", lambda each: each is None or _are_weights(each))


@dataclass
class LossSettings(Settings):
    section = "loss"
    name: str = key("cross_entropy", _SUM)
    """Dice and Lovász are over the whole batch, and the classes in it."""
    class_weights: Any = key(None, _CLASS_WEIGHTS.or_word("balanced"))
    """`balanced` is the median class's pixel count over each one's."""
    gamma: float = key(2.0, at_least(0))
    """The exponent of `focal`."""
    top_k: int = key(4096, at_least(1))
    """`bootstrapped` averages at least so many of each image's highest losses."""
    threshold: float = key(0.3, at_least(0))
    """It averages all the losses above this, if those are more."""
    dice_weight: float = key(1.0, at_least(0))
    """The weight of `dice` in a sum."""
    ohem_threshold: float = key(0.7, UP_TO_ONE)
    """`ohem` averages over the batch's pixels whose true class is less probable than this."""
    ohem_min_kept: int = key(100_000, at_least(1))
    """It keeps at least so many pixels for each image."""
    aux_weights: Any = key([], _AUX_WEIGHTS.or_word("halving"))
    """The weights of further outputs, which are resized to the mask. With `halving` each is half
    the one before, and all sum to 1."""
    _target_: str | None = None
    """Your own class or function of logits and masks, which is not trained. It gets `ignore_index`
    (-100) and `num_classes` if it has those parameters."""
    args: dict[str, Any] = key({})
    """Its further arguments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("args", self._target_ or not self.args, "empty without loss._target_")

    @property
    def terms(self) -> list[str]:
        return [term.strip() for term in self.name.split("+")]

    def unused(self) -> set[str]:
        owners = dict(gamma="focal", top_k="bootstrapped", threshold="bootstrapped")
        owners |= dict(dice_weight="dice", ohem_threshold="ohem", ohem_min_kept="ohem")
        if self._target_:
            return {*owners, "name", "class_weights"}
        return {name for name, term in owners.items() if term not in self.terms}


@dataclass
class ValidationSettings(Settings):
    section = "validation"
    window: Any = key(None, SIZE)
    """Predict in sliding windows of this size."""
    overlap: float = key(1 / 3, BELOW_ONE)
    """The share by which they overlap."""
    flip: bool = False
    """Average with the mirror image's logits."""
    scales: list[float] = key([1.0], FACTORS)
    """Average the logits over these factors."""

    def unused(self) -> set[str]:
        return set() if self.window else {"overlap"}


@dataclass
class PredictSettings(Settings):
    section = "predict"
    overlays: bool = False
    """Also draw the results over the images, in `overlays/`."""
    ids: str = key("classes", one_of("classes", "cityscapes"))
    """`cityscapes` writes labelIds, for a submission."""
    probabilities: bool = False
    """Also write `STEM.probabilities.tif`, with a float32 band for each class."""
    tile: int | None = key(None, Rule("a multiple of 256", lambda side: side > 0 == side % 256))
    """The side of a map's tiles. By default a map past 8192² pixels has tiles of 1024."""


@dataclass
class Config(base.Config):
    implementation = "memfit.tasks.segmentation.task:Segmentation"
    data: DataSettings = key(DataSettings)
    augment: AugmentSettings = key(AugmentSettings)
    loss: LossSettings = key(LossSettings)
    validation: ValidationSettings = key(ValidationSettings, commands=RUNNING)
    predict: PredictSettings = key(PredictSettings, commands=("predict",), in_recipe=False)
