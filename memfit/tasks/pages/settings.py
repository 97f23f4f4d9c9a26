"""Defines the keys of page segmentation."""

from dataclasses import dataclass
from typing import Any

from memfit.config import base
from memfit.config.data import TwoRootSettings
from memfit.config.keys import (
    FRACTION,
    POSITIVE,
    RUNNING,
    Rule,
    Settings,
    at_least,
    key,
    like,
    one_of,
)
from memfit.data.augment_keys import WarpSettings

_MERGE = Rule("one name for all types, or {old:new}", lambda merge: isinstance(merge, str | dict))
_PADDING = Rule("[sideways,vertical]", lambda sides: len(sides) == 2 and min(sides) >= 0)


@dataclass
class PageSettings(Settings):
    section = "pages"
    line_types: list[str] | None = key(None, commands=("eval",))
    """The types of lines to learn, which are all by default. `[]` is none."""
    region_types: list[str] | None = key(None, commands=("eval",))
    """The same for regions."""
    merge_lines: Any = key(None, _MERGE, commands=("eval",))
    """Learn several types of lines as one."""
    merge_regions: Any = key(None, _MERGE, commands=("eval",))
    """The same for regions."""
    line_width: float = key(8.0, POSITIVE)
    """The width of a line's band, in pixels."""
    line_position: str | None = key(None, one_of("base", "centre", "top"))
    """Where the labelled lines run: as in `weights`, or else `base`. Only polygons change."""
    padding: list[int] | None = key(None, _PADDING)
    """White pixels round each page: as in `weights`, or else none."""
    resize: str = key("fail", one_of("fail", "union", "new"))
    """What to do with `weights` that have other classes."""
    dice_weight: float = key(0.0, at_least(0))
    """The weight of a soft Dice term, by page and map. kraken 7 has 0.5."""

    def map_name(self, kind: str, given: str) -> str | None:
        """Return the map of a line's or a region's type, or None if that type is not chosen."""
        chosen, merge = getattr(self, f"{kind}_types"), getattr(self, f"merge_{kind}s") or {}
        name = merge if isinstance(merge, str) else str(merge.get(given, given))
        return f"{kind}:{name}" if chosen is None or {given, name} & set(chosen) else None


@dataclass
class PageDataSettings(TwoRootSettings):
    height: int | None = key(None, at_least(16))
    """Every page's height before `data.scale`. By default it is the spec's, or 1800."""


@dataclass
class PageAugmentSettings(WarpSettings):
    rotation: float = like(WarpSettings, "rotation", 0.0)


@dataclass
class PageDecodeSettings(Settings):
    section = "validation"
    threshold: float = key(0.3, FRACTION)
    """The lowest probability of a line."""


@dataclass
class PagePredictSettings(Settings):
    section = "predict"
    format: str = key("page", one_of("page", "alto"))
    """The kind of XML to write."""
    overlays: bool = True
    """Also draw the results over the images, in `overlays/`."""
    right_to_left: bool = False
    """The direction of reading."""


@dataclass
class Config(base.Config):
    implementation = "memfit.tasks.pages.task:Pages"
    own_models = "vgsl"
    pages: PageSettings = key(PageSettings)
    data: PageDataSettings = key(PageDataSettings)
    augment: PageAugmentSettings = key(PageAugmentSettings)
    validation: PageDecodeSettings = key(PageDecodeSettings, commands=RUNNING)
    predict: PagePredictSettings = key(PagePredictSettings, commands=("predict",), in_recipe=False)
