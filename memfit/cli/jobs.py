"""Settles a job's configuration, and runs its command."""

import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memfit.cli.checking import validated
from memfit.cli.schema import built
from memfit.cli.stored import checkpoint_of, keep_the_runs_values, over_stored, stored_recipe
from memfit.config.base import known_tasks
from memfit.config.keys import TRAINED
from memfit.errors import UserError
from memfit.training.reporting import say
from memfit.training.run_folder import read_checkpoint

_FUNCTIONS = dict(eval="trained:evaluate", predict="trained:predict", export="trained:export")


def run_job(name: str, composed: DictConfig, keys: Collection[str], default_dir: Path) -> Any:
    """`keys` are those that the command line has set."""
    run_dir = Path(composed.run_dir or default_dir).expanduser().absolute()
    stored = stored_recipe(run_dir) if composed.resume and name not in TRAINED else None
    if name in TRAINED and "weights" in keys:
        task, schema = next(pair for pair in known_tasks().items() if pair[1].own_models)
        defaults = built({"task": task, "model": {"name": schema.own_models}})
        config = over_stored(defaults.stored(), composed, keys)
        config.uses_weights_alone = True
    elif name in TRAINED:
        if not composed.run_dir:
            raise UserError(f"run_dir is not set. {name} needs the folder that train wrote.")
        path = checkpoint_of(run_dir, composed.checkpoint)
        config = over_stored(read_checkpoint(path)["config"], composed, keys)
    elif stored and "conf" not in keys:
        config = over_stored(stored, composed, keys)
    else:
        if stored:
            keep_the_runs_values(composed, stored, keys)
        config = validated(composed, keys)
    if config.about.strip() and name not in (*TRAINED, "verify") and not config.weights:
        say(config.about.strip())
    function = _FUNCTIONS.get(name, f"{name}:{name}")
    return pkgutil.resolve_name(f"memfit.cli.commands.{function}")(config, run_dir)
