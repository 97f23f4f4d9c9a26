"""The keys at the top of every task's configuration, and the tasks that there are."""

import importlib
import os
import pkgutil
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from memfit import tasks
from memfit.config.data import DataSettings
from memfit.config.keys import RUNNING, TRAINED, Rule, Settings, between, key, keys_of, one_of
from memfit.config.training import MemorySettings, OptimSettings, TrainSettings
from memfit.files import FORMAT, Record

ADVICE_SECONDS = 20.0
_LOGGERS = one_of("tensorboard", "mlflow", "wandb")
_DEVICE = Rule("a device that torch knows", bool).or_word("auto", "cpu")


@dataclass
class EvalSettings(Settings):
    section = "eval"
    split: str | None = key(None, one_of("train", "val", "test"))
    """The split to score, which is `val` by default. A set without splits is scored whole."""


@dataclass
class PlanSettings(Settings):
    section = "plan"
    explain: bool = False
    """Also print the graph and the schedule."""
    seconds: float = ADVICE_SECONDS
    """After so long, it stops working out other GPUs and remedies, but never the plan itself."""


@dataclass
class Config(Settings):
    """A task's subclass adds its sections, and gives the fields below its own types."""

    implementation: ClassVar[str]
    """This names the task's `Task`, as `module:Class`. It is imported when it is used."""
    own_models: ClassVar[str | None] = None
    """If another program's files can be used without a run, they hold this `model`."""

    format: int = key(FORMAT, Rule(f"{FORMAT} for this memfit", lambda number: number == FORMAT))
    """The version of a stored file."""
    task: str = ""
    """A recipe sets it."""
    about: str = key("", may_change=True)
    """A text that the run prints."""
    run_dir: str | None = key(None, path=True, commands=TRAINED)
    """The run's folder. A new run's is Hydra's by default."""
    resume: bool = False
    """Go on from the checkpoint in `run_dir`."""
    weights: str | None = key(None, path=True, per_stage=True, commands=RUNNING)
    """A run's folder or a file to start from. For `eval` and `predict`, a model of kraken's."""
    seed: int = key(0, between(0, 2**32 - 1))
    """It decides the first weights, the order of samples, augmentation and dropout."""
    device: str = key("auto", _DEVICE, may_change=True, commands=TRAINED)
    """Such as `cuda`, `cuda:1`, `mps` or `xpu`. `auto` takes the GPU if there is one."""
    logger: Any = key("tensorboard", may_change=True)
    """`mlflow`, `wandb` or a list. They log beside TensorBoard."""
    model: Any = key(None, per_stage=True)
    data: DataSettings = key(DataSettings)
    optim: OptimSettings = key(OptimSettings, per_stage=True)
    train: TrainSettings = key(TrainSettings, per_stage=True)
    memory: MemorySettings = key(MemorySettings, per_stage=True, may_change=True, commands=RUNNING)

    input: str | None = key(None, path=True, commands=RUNNING, in_recipe=False)
    """For `predict`, a file or a folder. For `eval`, another labelled set."""
    output: str | None = key(None, path=True, commands=TRAINED, in_recipe=False)
    """A folder, or a file of a kind that the command writes. By default it is in `run_dir`."""
    trust: bool = key(
        False, commands=("train", "check", "plan", "verify", *TRAINED), in_recipe=False
    )
    """Let a run that was made elsewhere import the code that it names."""
    checkpoint: str = key("best", one_of("best", "last"), commands=TRAINED, in_recipe=False)
    """Which of the run's weights to use."""
    eval: EvalSettings = key(EvalSettings, commands=("eval",), in_recipe=False)
    plan: PlanSettings = key(PlanSettings, commands=("plan",), in_recipe=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stage = ""
        """This names the stage whose keys these are, if the run has stages."""
        self.uses_weights_alone = False
        """This says that `weights` is the model to use, in place of a run's."""
        self.require("logger", set(self.loggers) <= set(_LOGGERS.words), _LOGGERS.text)

    @property
    def loggers(self) -> list[str]:
        """Return those beside TensorBoard."""
        names = self.logger if isinstance(self.logger, list) else [self.logger]
        return [name for name in dict.fromkeys(map(str, names)) if name != "tensorboard"]

    @classmethod
    def translated(cls, files: dict[Path, Any]) -> Record | None:
        """Return a recipe for these files' contents, if they are another program's."""
        return None

    def stages(self) -> list[str]:
        """Return the names of the networks that a run trains in turn. A single one has none."""
        return [""]

    def reused_stages(self) -> dict[str, str]:
        own = {name: getattr(self, name) for name in self.stages() if name}
        return {name: keys["reuse"] for name, keys in own.items() if keys.get("reuse")}

    def require_changeable(self, overridden: Collection[str]) -> None:
        """Refuse any of these keys that must stay as it was when a trained run is used."""

    def stored(self, with_paths: bool = True) -> Record:
        """Return what a run keeps, with paths that hold from any working folder."""
        left_out = {each.name for each in keys_of(type(self)) if not each.traits.in_recipe}
        tree = {k: v for k, v in asdict(self).items() if k not in {*left_out, "run_dir", "resume"}}
        for section, _, name in (path.rpartition(".") for path in self.paths()):
            holder = tree.get(section, {}) if section else tree
            if holder.get(name):
                whole = os.path.abspath(os.path.expanduser(holder[name]))
                holder[name] = whole if with_paths else None
        return tree

    @classmethod
    def paths(cls) -> Iterator[str]:
        """Yield the keys that hold a path."""
        for each in keys_of(cls):
            if each.traits.path:
                yield each.name
            elif each.traits.is_stage:
                yield from (f"{each.name}.reuse", f"{each.name}.weights")


@cache
def known_tasks() -> dict[str, type[Config]]:
    """Each module in `memfit.tasks` is the task of its name."""
    names = (module.name for module in pkgutil.iter_modules(tasks.__path__))
    return {name: importlib.import_module(f"{tasks.__name__}.{name}").Config for name in names}
