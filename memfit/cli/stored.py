"""Reads the configuration that a run has stored, and what may be changed when it is used again."""

import os
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from memfit.cli.checking import validated
from memfit.cli.keys import all_keys, is_under, keys_with, stage_names, without_stage
from memfit.cli.schema import built, of_stage
from memfit.cli.trust import require_trusted
from memfit.config.base import Config, known_tasks
from memfit.config.keys import default_of, keys_of
from memfit.config.upgrade import has_its_first_value
from memfit.data.text import read_yaml
from memfit.errors import UserError
from memfit.models.settings import MODELS
from memfit.task.base import Model, task_of
from memfit.training.reporting import flattened, say
from memfit.training.run_folder import RunFolder, read_checkpoint

_ORIGINAL = "config.original.yaml"
_LENGTHS = ("train.steps", "train.epochs")


def checkpoint_of(run_dir: Path, prefer: str) -> Path:
    path = RunFolder(run_dir).checkpoint(prefer)
    if path is None:
        raise UserError(
            f"run_dir: {run_dir} holds no checkpoint. Give the folder that train wrote."
        )
    return path


def stage_record(path: Path, stage: str, trust: bool) -> dict[str, Any]:
    """Return one stage of a pipeline, from a run's folder or one of its checkpoints."""
    checkpoint = read_checkpoint(path if path.is_file() else checkpoint_of(path, "best"))
    record = checkpoint["companions"].get(stage, checkpoint)
    if record["data"].get("stage") != stage:
        raise UserError(f"{stage}.reuse: {path} has no {stage} stage. Give a run that has one.")
    require_trusted(record | {"made_here": checkpoint["made_here"]}, path, trust)
    return {key: record[key] for key in ("config", "data", "model")} | {"companions": {}}


def restored(
    record: dict[str, Any], device: torch.device, dtype: torch.dtype, config: Config | None = None
) -> Model:
    """Build the model of a checkpoint or a stage's record, by default under its own keys."""
    task = task_of(of_stage(config or validated(record["config"]), record["data"].get("stage", "")))
    model = task.build(task.metadata_class.of(record["data"]))
    model.workload.model.to(device, dtype)
    model.workload.load_weights(record["model"])
    model.companions = {n: restored(r, device, dtype) for n, r in record["companions"].items()}
    return model


def recipe_for_weights_alone() -> dict[str, Any]:
    """Return the defaults of the task that can use another program's model without a run."""
    task, schema = next(pair for pair in known_tasks().items() if pair[1].own_models)
    return built({"task": task, "model": {"name": schema.own_models}}).stored()


def stored_recipe(run_dir: Path, trust: bool) -> dict[str, Any] | None:
    """Return the checkpoint's recipe, or `config.yaml`'s if the run was killed before its first."""
    folders = [RunFolder(run_dir), *(RunFolder(run_dir / name) for name in stage_names())]
    checkpoints = (read_checkpoint(path) for folder in folders if (path := folder.checkpoint()))
    recipes = ({"config": recipe} for folder in folders if (recipe := folder.recipe()))
    if stored := next(chain(checkpoints, recipes), None):
        require_trusted(stored, run_dir, trust)
    return stored and stored["config"]


def require_replaceable(folder: RunFolder, config: Config) -> None:
    """A folder without a checkpoint may be used again, but not by the demo."""
    is_demo = getattr(config.data, "generated", False)
    if not is_demo and _holds_a_users_recipe(folder):
        folder.write_bytes(_ORIGINAL, (folder.path / "config.yaml").read_bytes())
        return
    stored = folder.recipe()
    if stored and is_demo and not stored["data"].get("generated"):
        raise UserError(
            f"run_dir: {folder.path} holds a recipe for other data, which generated scenes would "
            "replace. To train it, give only run_dir and resume=true. Or choose another folder."
        )


def _holds_a_users_recipe(folder: RunFolder) -> bool:
    path, kept = folder.path / "config.yaml", folder.path / _ORIGINAL
    if not os.path.isfile(path) or (kept.exists() and kept.read_bytes() != path.read_bytes()):
        return False
    content = read_yaml(path)
    known = {*all_keys(), "defaults", "hydra"}
    return isinstance(content, dict) and "format" not in content and content.keys() <= known


def over_stored(
    stored: dict[str, Any], composed: DictConfig, overridden: Collection[str]
) -> Config:
    """Return a run's configuration, with the keys that the command line has set."""
    passing = keys_with(lambda traits: not traits.in_recipe)  # Only the command line gives these.
    stored = {key: value for key, value in stored.items() if key not in passing}
    # The device that trained a run is not likely to be the one that uses it.
    tree = OmegaConf.create(stored | {"device": stored["device"] if composed.resume else "auto"})
    for key in sorted(overridden):
        if not key.startswith("hydra"):
            OmegaConf.update(
                tree, key, OmegaConf.select(composed, key), merge=False, force_add=True
            )
    config = validated(tree, overridden)
    if not composed.resume:
        config.require_changeable(overridden)
    return config


def keep_the_runs_values(
    composed: DictConfig, stored: dict[str, Any], overridden: Collection[str]
) -> None:
    """A key that the user has not set keeps the run's value, where our own may have changed."""
    if (composed.task, composed.model.name) != (stored["task"], stored["model"]["name"]):
        return
    schema, kept = known_tasks()[composed.task], dict(flattened(stored))
    for key in (*keys_of(schema), *keys_of(MODELS[composed.model.name], "model.")):
        value, default = kept.get(key.name), default_of(key.field)
        now = OmegaConf.select(composed, key.name)
        if key.name not in kept or key.traits.may_change or is_under(key.name, overridden):
            continue
        if value != now and (now == default or has_its_first_value(stored, key.name)):
            say(f"The run goes on with its own {key.name}={value}.")
            OmegaConf.update(composed, key.name, value, merge=False)


def require_same_recipe(config: Config, stored: dict[str, Any], path: Path) -> None:
    free = keys_with(lambda traits: traits.may_change)
    then, now = (dict(flattened(each.stored())) for each in (validated(stored), config))
    changes = []
    for key in dict.fromkeys([*then, *now]):
        old, new = then.get(key), now.get(key)
        longer = without_stage(key) in _LENGTHS and old and new and new > old
        if old != new and not longer and not is_under(without_stage(key), free):
            changes.append(f"{key} was {old} and is now {new}")
    if changes:
        raise UserError(
            f"resume=true, but the recipe differs from that in {path}: {'; '.join(changes)}. Only "
            "a longer train.steps or train.epochs, memory.*, device and data.workers may change. "
            "Leave out conf= and the changed keys, or start a new run from this one with "
            "weights=RUN_DIR."
        )
