"""Settles a job's configuration, and runs its command."""

import pkgutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memfit.cli.checking import validated
from memfit.cli.keys import without_stage
from memfit.cli.overrides import keys_of_file
from memfit.cli.stored import (
    checkpoint_of,
    keep_the_runs_values,
    over_stored,
    recipe_for_weights_alone,
    stored_recipe,
)
from memfit.cli.trust import require_trusted
from memfit.config.keys import TRAINED
from memfit.errors import UserError
from memfit.training.reporting import say
from memfit.training.run_folder import read_checkpoint

_FUNCTIONS = dict(eval="trained:evaluate", predict="trained:predict", export="trained:export")


def run_job(name: str, composed: DictConfig, keys: Mapping[str, str], default_dir: Path) -> Any:
    """`keys` are those that the command line has set, with their values as Hydra gets them."""
    run_dir = Path(composed.run_dir or default_dir).expanduser().absolute()
    resumes, own = composed.resume and name not in TRAINED, keys_of_file(keys.get("conf", ""))
    stored = stored_recipe(run_dir, composed.trust) if resumes else None
    if name in TRAINED and "weights" in keys:
        config = over_stored(recipe_for_weights_alone(), composed, keys)
        config.uses_weights_alone = True
    elif name in TRAINED:
        if not composed.run_dir:
            raise UserError(f"run_dir is not set. {name} needs the folder that train wrote.")
        path = checkpoint_of(run_dir, composed.checkpoint)
        require_trusted(checkpoint := read_checkpoint(path), path, composed.trust)
        config = over_stored(checkpoint["config"], composed, keys)
    elif stored and "conf" not in keys:
        config = over_stored(stored, composed, keys)
    elif stored:
        keep_the_runs_values(composed, stored, [*keys, *own])
        config = validated(composed, keys)
    else:
        if resumes and "conf" not in keys and not {"data.root", "data._target_"} & keys.keys():
            raise UserError(
                f"run_dir: {run_dir} holds no run to resume. Check the path, or give conf= to "
                "start one there."
            )
        _shorten_the_warmup(composed, keys, own)
        config = validated(composed, keys)
    if config.about.strip() and name not in (*TRAINED, "verify") and not config.weights:
        say(config.about.strip())
    function = _FUNCTIONS.get(name, f"{name}:{name}")
    return pkgutil.resolve_name(f"memfit.cli.commands.{function}")(config, run_dir)


def _shorten_the_warmup(composed: DictConfig, typed: Iterable[str], in_file: Iterable[str]) -> None:
    """A warm-up that was made for another length must not outlast the run."""
    for keys in ({*map(without_stage, each)} for each in (typed, in_file)):
        if keys & {"optim.warmup_steps", "optim.warmup_share"}:
            return
        if keys & {"train.steps", "train.epochs"} and composed.optim.warmup_steps:
            composed.optim.warmup_share = 0.1
            return
