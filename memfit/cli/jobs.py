"""From a composed configuration to a command's result."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memfit.cli.checking import validated
from memfit.cli.commands import check, plan, train, trained, verify
from memfit.cli.keys import is_under
from memfit.cli.schema import USE_KEYS, Config, built
from memfit.cli.stored import checkpoint_of, drop_later_keys, over_stored, stored_recipe
from memfit.errors import UserError
from memfit.training.reporting import say
from memfit.training.run_folder import read_checkpoint

_TRAINED = ("run_dir", "checkpoint", "output")
_RUNNING = (
    *_TRAINED,
    "input",
    "device",
    "memory",
    "validation",
    "train.precision",
    "data.scale",
    "weights",
)
_TYPES = tuple(
    f"pages.{key}" for key in ("merge_lines", "merge_regions", "line_types", "region_types")
)


@dataclass(frozen=True)
class Command:
    run: Callable[[Config, Path], Any]
    keys: tuple[str, ...] = ()
    """For a command that takes its recipe from a run, the only keys that it accepts."""

    def require_effective(self, name: str, key: str) -> None:
        if self.keys and not is_under(key, self.keys):
            raise UserError(
                f"{name} takes its recipe from run_dir, so {key} cannot be set. It accepts "
                f"{', '.join(self.keys)}."
            )
        if name != "plan" and is_under(key, ["plan"]):
            raise UserError(f"{key} has no effect on {name}. Use it with memfit plan.")
        if not self.keys and is_under(key, USE_KEYS):
            raise UserError(
                f"{key} has no effect on {name}. It is for eval, predict or export. The data is "
                "given as data.root, and the place for the results as run_dir."
            )


JOBS = {
    "train": Command(train.train),
    "check": Command(check.check),
    "plan": Command(plan.plan),
    "verify": Command(verify.verify),
    "eval": Command(trained.evaluate, (*_RUNNING, *_TYPES, "eval", "data.root", "data.workers")),
    "predict": Command(trained.predict, (*_RUNNING, "predict", "data.workers")),
    "export": Command(trained.export, (*_TRAINED, "device")),
}


def run_job(name: str, composed: DictConfig, keys: Collection[str], default_dir: Path) -> Any:
    """`keys` are those that the command line has set."""
    command = JOBS[name]
    run_dir = Path(composed.run_dir or default_dir).expanduser().absolute()
    stored = stored_recipe(run_dir) if composed.resume and not command.keys else None
    if command.keys and "weights" in keys:
        pages = built({"task": "pages", "model": {"name": "vgsl"}})
        config = over_stored(pages.stored(), composed, keys)
        config.uses_weights_alone = True
    elif command.keys:
        if not composed.run_dir:
            raise UserError(f"run_dir is not set. {name} needs the folder that train wrote.")
        path = checkpoint_of(run_dir, composed.checkpoint)
        config = over_stored(read_checkpoint(path)["config"], composed, keys)
    elif stored and "conf" not in keys:
        config = over_stored(stored, composed, keys)
    else:
        if stored:
            drop_later_keys(composed, stored, keys)
        config = validated(composed, keys)
    if config.about.strip() and name != "verify" and not (command.keys or config.weights):
        say(config.about.strip())
    return command.run(config, run_dir)
