"""Defines the keys of pose estimation."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memfit.config import base
from memfit.config.data import SIZE, TwoRootSettings, sides_of
from memfit.config.keys import (
    BELOW_ONE,
    FACTORS,
    POSITIVE,
    PROBABILITY,
    RUNNING,
    Rule,
    Settings,
    at_least,
    key,
    one_of,
)
from memfit.data.augment_keys import WarpSettings
from memfit.errors import UserError
from memfit.files import Record
from memfit.tasks.pose import profiles

_STAGES = ["centroid", "instance"]
_STRIDE = Rule("1, 2, 4, 8, 16 or 32", lambda stride: stride in (1, 2, 4, 8, 16, 32))
_SIGMAS = Rule(
    "a number above 0, or one for each node",
    lambda given: all(
        isinstance(sigma, int | float) and POSITIVE.holds(sigma)
        for sigma in (given if isinstance(given, list) else [given])
    ),
)
_PAIRS = Rule(
    "a list of pairs of names, as in [[a,b],[b,c]]",
    lambda pairs: all(isinstance(p, list) and len(set(map(str, p))) == len(p) == 2 for p in pairs),
)


@dataclass
class PoseSettings(Settings):
    section = "pose"
    method: str = key("single", one_of("single", "topdown", "bottomup"))
    """How the animals of a frame are told apart."""
    output_stride: int = key(2, _STRIDE, per_stage=True)
    """The stride of the confidence maps."""
    sigma: float = key(2.5, at_least(0.5), per_stage=True)
    """The spread of a peak, in the maps' cells."""
    missing: str = key("auto", one_of("auto", "ignore", "zero"))
    """A missing point's map gets no loss, or is learnt as empty. `auto` follows the format: in
    COCO such a point is not labelled, and in SLEAP and DeepLabCut it is not visible."""
    anchor: str | None = None
    """The node that crops are centred on. By default it is the middle of the points' box."""
    paf_stride: int = key(8, _STRIDE)
    """The stride of the part affinity fields."""
    paf_sigma: float = key(75.0, POSITIVE)
    """The fields fall off as exp(-d⁴/2σ²), with d in input pixels."""
    paf_weight: float = key(1.0, at_least(0))
    """The weight of the fields' loss."""
    peak_weight: float = key(10.0, at_least(0), per_stage=True)
    """A cell of a confidence map counts 1 plus this times its target. 0 gives SLEAP's loss."""
    hard_weight: float = key(0.0, at_least(0), per_stage=True)
    """Hard-keypoint mining adds this weight times the mean loss of the hard channels."""
    hard_ratio: float = key(2.0, at_least(0), per_stage=True)
    """A channel is hard if its loss over the batch has this ratio to the best one's."""
    min_hard: int = key(2, at_least(1), per_stage=True)
    """At least so many channels count as hard."""
    max_hard: int | None = key(None, at_least(1), per_stage=True)
    """At most so many do."""
    edges: list[Any] | None = key(None, _PAIRS)
    """The skeleton's edges, in place of the labels' own."""
    symmetries: list[Any] | None = key(None, _PAIRS)
    """The nodes that a flip swaps, in place of the labels' own."""

    def unused(self) -> set[str]:
        unused = set() if self.method == "bottomup" else {"paf_stride", "paf_sigma", "paf_weight"}
        if not self.hard_weight:
            unused |= {"hard_ratio", "min_hard", "max_hard"}
        return unused if self.method == "topdown" else unused | {"anchor"}


@dataclass
class PoseDataSettings(TwoRootSettings):
    far_points: str = key("refuse", one_of("refuse", "missing"))
    """What becomes of a point that lies far outside its frame."""
    colour: str = key("auto", one_of("auto", "grey", "rgb"))
    """What the network takes."""
    num_nodes: int | None = key(None, at_least(1))
    """The number of nodes, for `plan` and `verify` without data."""
    mean: list[float] | None = None
    """Per channel, for pixels from 0 to 1. By default it is a pretrained network's own, or 0."""
    std: list[float] | None = key(None, FACTORS)
    """The deviations to match. By default they are a pretrained network's own, or 1."""
    crop: Any = key("auto", SIZE.or_word("auto"), per_stage=True)
    """The size of a training sample, after scaling."""

    @property
    def crop_size(self) -> Any:
        return sides_of(self.crop)


@dataclass
class PoseAugmentSettings(WarpSettings):
    shift: float = key(0.0, at_least(0))
    """The most pixels of the frame by which a sample moves each way."""
    horizontal_flip: float = key(0.0, PROBABILITY)
    """Swap left and right, and the nodes that are symmetric."""
    vertical_flip: float = key(0.0, PROBABILITY)
    """Swap top and bottom, and those nodes."""


@dataclass
class DecodeSettings(Settings):
    section = "validation"
    threshold: float = key(0.2, BELOW_ONE)
    """The lowest peak that counts."""
    max_instances: int | None = key(None, at_least(1))
    """Keep this many in each frame, by score."""
    oks_sigma: Any = key("auto", _SIGMAS.or_word("auto"))
    """The tolerance of the object keypoint similarity. `auto` is COCO's for its people's 17
    nodes, and otherwise 0.025."""


def span_of(frames: Any) -> range | None:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", str(frames))
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else None


@dataclass
class PosePredictSettings(Settings):
    section = "predict"
    frames: Any = key(None, Rule("a range as in 100-199", span_of).or_word("labelled", "suggested"))
    """By default a video gives all its frames, and a project its labelled and suggested ones."""
    overlays: bool = False
    """Also draw the skeletons over the images and videos, in `overlays/`."""
    tracking: bool = False
    """Keep the animals' identities from frame to frame."""
    max_gap: int = key(30, at_least(0))
    """A track lasts through so many frames without its animal."""

    def unused(self) -> set[str]:
        return set() if self.tracking else {"max_gap"}


@dataclass
class Config(base.Config):
    implementation = "memfit.tasks.pose.task:Pose"
    pose: PoseSettings = key(PoseSettings)
    data: PoseDataSettings = key(PoseDataSettings)
    augment: PoseAugmentSettings = key(PoseAugmentSettings, per_stage=True)
    validation: DecodeSettings = key(DecodeSettings, commands=RUNNING)
    predict: PosePredictSettings = key(PosePredictSettings, commands=("predict",), in_recipe=False)
    centroid: dict[str, Any] = key({}, is_stage=True)
    """The keys that differ for the stage that finds the animals, or `reuse` with a run."""
    instance: dict[str, Any] = key({}, is_stage=True)
    """The same for the stage that finds their parts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _STAGES:
            if getattr(self, name) and self.pose.method != "topdown":
                raise UserError(f"{name}.* has no effect, as only pose_topdown has stages.")
        if len(self.reused_stages()) == len(_STAGES):
            raise UserError("Both stages are reused, which leaves nothing to train. Drop one.")

    @classmethod
    def translated(cls, files: dict[Path, Any]) -> Record | None:
        return profiles.recipe_of(files) if any(map(profiles.is_profile, files.values())) else None

    def stages(self) -> list[str]:
        return list(_STAGES) if self.pose.method == "topdown" else [""]

    def require_changeable(self, overridden: Collection[str]) -> None:
        if "data.scale" in overridden and self.pose.method == "topdown":
            raise UserError(
                "data.scale cannot be set, as each stage has its own. Resize the input."
            )
