"""The typed configuration: the keys of every task, and those of each."""

import os
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from memfit.data.augmentation import AugmentSettings
from memfit.errors import UserError, require, require_choice
from memfit.files import FORMAT
from memfit.models.settings import MODELS
from memfit.pages.recipe import PageRecipe
from memfit.pages.settings import (
    PageAugmentSettings,
    PageDataSettings,
    PageDecodeSettings,
    PagePredictSettings,
    PageSettings,
)
from memfit.pose.recipe import PoseRecipe
from memfit.pose.settings import (
    DecodeSettings,
    PoseAugmentSettings,
    PoseDataSettings,
    PosePredictSettings,
    PoseSettings,
)
from memfit.segmentation.loss_settings import LossSettings
from memfit.segmentation.prediction import PredictSettings
from memfit.segmentation.recipe import SegmentationRecipe
from memfit.segmentation.settings import DataSettings, ValidationSettings
from memfit.task.interface import Recipe
from memfit.training.optimisation import OptimSettings
from memfit.training.planning import ADVICE_SECONDS
from memfit.training.settings import MemorySettings, TrainSettings
from memfit.training.trackers import TRACKERS
from memfit.volumes.recipe import VolumeRecipe
from memfit.volumes.settings import VolumeAugmentSettings, VolumeDataSettings, WindowSettings

USE_KEYS = ("input", "output", "checkpoint", "eval", "predict")
"""They say how to use a trained run, and are no part of it."""
STAGES = ("centroid", "instance")
"""Under each name stand the keys that differ for that stage."""
PATHS = (
    "weights",
    "data.root",
    "data.val_root",
    "data.cache_dir",
    *(f"{s}.{k}" for s in STAGES for k in ("reuse", "weights")),
)


@dataclass
class EvalSettings:
    split: str | None = None

    def __post_init__(self) -> None:
        require_choice("eval.split", self.split or "val", ("train", "val", "test"))


@dataclass
class PlanSettings:
    explain: bool = False
    seconds: float = ADVICE_SECONDS


@dataclass
class Config(ABC):
    format: int = FORMAT
    task: str = MISSING
    about: str = ""
    run_dir: str | None = None
    resume: bool = False
    weights: str | None = None
    seed: int = 0
    device: str = "auto"
    logger: Any = "tensorboard"
    model: Any = MISSING
    data: Any = MISSING
    optim: OptimSettings = field(default_factory=OptimSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)

    input: str | None = None
    output: str | None = None
    checkpoint: str = "best"
    eval: EvalSettings = field(default_factory=EvalSettings)
    plan: PlanSettings = field(default_factory=PlanSettings)

    def __post_init__(self) -> None:
        self.uses_weights_alone = False
        """Whether `weights` is the model to use, in place of a run's."""
        require(0 <= self.seed < 2**32, "seed", self.seed, "from 0 to 4294967295")
        require(self.format == FORMAT, "format", self.format, f"{FORMAT} for this memfit")
        require_choice("checkpoint", self.checkpoint, ("best", "last"))
        for name in self.loggers:
            require_choice("logger", name, ("tensorboard", *TRACKERS))

    @property
    def loggers(self) -> list[str]:
        """Beside TensorBoard."""
        names = self.logger if isinstance(self.logger, list) else [self.logger]
        return [name for name in dict.fromkeys(map(str, names)) if name != "tensorboard"]

    @abstractmethod
    def recipe(self) -> Recipe: ...

    @abstractmethod
    def empty_report(self) -> dict[str, Any]:
        """The task's part of `check.json` for a set that cannot be read at all."""

    def read_from(self, root: str) -> None:
        self.data.root = root

    def stages(self) -> list[str]:
        return [""]

    def reused_stages(self) -> dict[str, str]:
        return {}

    def stage(self, name: str) -> "Config":
        return self

    def stored(self) -> dict[str, Any]:
        """What a run keeps, with paths that hold from any working folder."""
        left_out = (*USE_KEYS, "plan", "run_dir", "resume")
        tree = {key: value for key, value in asdict(self).items() if key not in left_out}
        for section, _, key in (path.rpartition(".") for path in PATHS):
            holder = tree.get(section, {}) if section else tree
            if holder.get(key):
                holder[key] = os.path.abspath(os.path.expanduser(holder[key]))
        return tree


@dataclass
class SegmentationConfig(Config):
    task: str = "segmentation"
    data: DataSettings = field(default_factory=DataSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    predict: PredictSettings = field(default_factory=PredictSettings)

    def recipe(self) -> Recipe:
        inference = self.validation, self.predict
        return SegmentationRecipe(
            self.model, self.data, self.augment, self.loss, *inference, self.seed
        )

    def empty_report(self) -> dict[str, Any]:
        return {"class_pixels": []}

    def read_from(self, root: str) -> None:
        self.data.root, self.data.generated = root, False


@dataclass
class VolumeConfig(Config):
    task: str = "volumes"
    data: VolumeDataSettings = field(default_factory=VolumeDataSettings)
    augment: VolumeAugmentSettings = field(default_factory=VolumeAugmentSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    validation: WindowSettings = field(default_factory=WindowSettings)

    def recipe(self) -> Recipe:
        settings = self.model, self.data, self.augment, self.loss, self.validation
        return VolumeRecipe(*settings, self.seed)

    def empty_report(self) -> dict[str, Any]:
        return {"class_pixels": []}


@dataclass
class PoseConfig(Config):
    task: str = "pose"
    pose: PoseSettings = field(default_factory=PoseSettings)
    data: PoseDataSettings = field(default_factory=PoseDataSettings)
    augment: PoseAugmentSettings = field(default_factory=PoseAugmentSettings)
    validation: DecodeSettings = field(default_factory=DecodeSettings)
    predict: PosePredictSettings = field(default_factory=PosePredictSettings)
    centroid: dict[str, Any] = field(default_factory=dict)
    instance: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stage = "instance" if self.pose.method == "topdown" else self.pose.method
        for name in STAGES:
            if getattr(self, name) and self.pose.method != "topdown":
                raise UserError(f"{name}.* has no effect, as only pose_topdown has stages.")
        if len(self.reused_stages()) == len(STAGES):
            raise UserError("Both stages are reused, which leaves nothing to train. Drop one.")

    def recipe(self) -> Recipe:
        settings = self.model, self.pose, self.data, self.augment, self.validation
        return PoseRecipe(self._stage, *settings, self.predict, self.seed)

    def empty_report(self) -> dict[str, Any]:
        return {"instances": 0, "points": 0}

    def read_from(self, root: str) -> None:
        self.data.root, self.data.val_root = root, None

    def stages(self) -> list[str]:
        return list(STAGES) if self.pose.method == "topdown" else [""]

    def reused_stages(self) -> dict[str, str]:
        return {name: path for name in STAGES if (path := getattr(self, name).get("reuse"))}

    def stage(self, name: str) -> Config:
        if name not in STAGES:
            return self
        own = {key: value for key, value in getattr(self, name).items() if key != "reuse"}
        tree = asdict(replace(self, centroid={}, instance={}))
        if own.get("model", {}).get("name", self.model.name) != self.model.name:
            tree["model"] = {}
        staged = built(OmegaConf.to_container(OmegaConf.merge(tree, own)))
        assert isinstance(staged, PoseConfig)
        staged._stage = name
        return staged


@dataclass
class PageConfig(Config):
    task: str = "pages"
    pages: PageSettings = field(default_factory=PageSettings)
    data: PageDataSettings = field(default_factory=PageDataSettings)
    augment: PageAugmentSettings = field(default_factory=PageAugmentSettings)
    validation: PageDecodeSettings = field(default_factory=PageDecodeSettings)
    predict: PagePredictSettings = field(default_factory=PagePredictSettings)

    def recipe(self) -> Recipe:
        settings = self.model, self.pages, self.data, self.augment, self.validation, self.predict
        return PageRecipe(*settings, self.train.batch_size, self.seed)

    def empty_report(self) -> dict[str, Any]:
        return {"lines": 0, "regions": 0}

    def read_from(self, root: str) -> None:
        self.data.root, self.data.val_root = root, None


TASKS: dict[str, type[Config]] = {
    "segmentation": SegmentationConfig,
    "volumes": VolumeConfig,
    "pose": PoseConfig,
    "pages": PageConfig,
}


def built(tree: Any) -> Config:
    """Raises OmegaConf's errors for a key or a type that the schema lacks."""
    require_choice("model.name", tree["model"].get("name"), MODELS)
    schema = OmegaConf.structured(TASKS[tree["task"]])
    schema.model = MODELS[tree["model"]["name"]]
    config = OmegaConf.to_object(OmegaConf.merge(schema, tree))
    assert isinstance(config, Config)
    return config


@cache
def register() -> None:
    store = ConfigStore.instance()
    for name, schema in TASKS.items():
        store.store(name, schema, group="task", package="_global_")
    for name, settings in MODELS.items():
        store.store(name, settings, group="model")
