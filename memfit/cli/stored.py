"""The configuration that a run has stored, and what may be changed when it is used again."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from memfit.cli.checking import validated
from memfit.cli.keys import all_keys, is_under, without_stage
from memfit.cli.schema import STAGES, Config
from memfit.data.text import read_yaml
from memfit.errors import UserError
from memfit.task.interface import Model
from memfit.training.reporting import flattened, say
from memfit.training.run_folder import RunFolder, read_checkpoint

_PLAN_KEYS = (
    "memory",
    "device",
    "data.workers",
    "data.cache_dir",
    "train.save_minutes",
    "about",
    "logger",
)
_ORIGINAL = "config.original.yaml"
_LENGTHS = ("train.steps", "train.epochs")


def checkpoint_of(run_dir: Path, prefer: str) -> Path:
    path = RunFolder(run_dir).checkpoint(prefer)
    if path is None:
        raise UserError(
            f"run_dir: {run_dir} holds no checkpoint. Give the folder that train wrote."
        )
    return path


def stage_record(path: Path, stage: str) -> dict[str, Any]:
    """One stage of a pipeline, from a run's folder or one of its checkpoints."""
    checkpoint = read_checkpoint(path if path.is_file() else checkpoint_of(path, "best"))
    record = checkpoint["companions"].get(stage, checkpoint)
    if record["data"].get("stage") != stage:
        raise UserError(f"{stage}.reuse: {path} has no {stage} stage. Give a pose_topdown run.")
    return {key: record[key] for key in ("config", "data", "model")}


def restored(
    record: dict[str, Any], device: torch.device, dtype: torch.dtype, config: Config | None = None
) -> Model:
    """From a checkpoint or a stage's record, under its own configuration unless one is given."""
    facts = record["data"]
    recipe = (config or validated(record["config"])).stage(facts.get("stage", "")).recipe()
    workload = recipe.workload(facts)
    workload.model.to(device, dtype)
    workload.load_weights(record["model"])
    others = record.get("companions", {})
    return Model(
        recipe, facts, workload, {n: restored(r, device, dtype) for n, r in others.items()}
    )


def stored_recipe(run_dir: Path) -> dict[str, Any] | None:
    """From a checkpoint, or for a run that was killed before its first, from `config.yaml`."""
    folders = [RunFolder(run_dir), RunFolder(run_dir / STAGES[0])]
    for folder in folders:
        if path := folder.checkpoint():
            return dict(read_checkpoint(path)["config"])
    return next(filter(None, (folder.recipe() for folder in folders)), None)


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
    """A run's configuration, with the keys that the command line has set."""
    # The device that trained a run is not likely to be the one that uses it.
    tree = OmegaConf.create(stored | {"device": stored["device"] if composed.resume else "auto"})
    for key in sorted(overridden):
        if not key.startswith("hydra"):
            OmegaConf.update(
                tree, key, OmegaConf.select(composed, key), merge=False, force_add=True
            )
    config = validated(tree, overridden)
    if "data.scale" in overridden and config.task == "volumes" and not composed.resume:
        raise UserError("data.scale cannot be set, as volumes are brought to the run's spacing.")
    if "data.scale" in overridden and len(config.stages()) > 1 and not composed.resume:
        raise UserError("data.scale cannot be set, as each stage has its own. Resize the input.")
    return config


def drop_later_keys(
    composed: DictConfig, stored: dict[str, Any], overridden: Collection[str]
) -> None:
    """A recipe may have come to set a key that the run's memfit did not have."""
    then = dict(flattened(stored))
    for key, default in flattened(validated(stored).stored()):
        is_later = key not in then and not is_under(key, [*overridden, *_PLAN_KEYS])
        if is_later and OmegaConf.select(composed, key, default=default) != default:
            say(f"The run began before there was {key}, and goes on with {key}={default}.")
            OmegaConf.update(composed, key, default)


def require_same_recipe(config: Config, stored: dict[str, Any], path: Path) -> None:
    """A stored recipe lacks the keys that later versions add. It takes their defaults."""
    then, now = (dict(flattened(each.stored())) for each in (validated(stored), config))
    changes = []
    for key in dict.fromkeys([*then, *now]):
        old, new = then.get(key), now.get(key)
        longer = without_stage(key) in _LENGTHS and old and new and new > old
        if old != new and not longer and not is_under(without_stage(key), _PLAN_KEYS):
            changes.append(f"{key} was {old} and is now {new}")
    if changes:
        raise UserError(
            f"resume=true, but the recipe differs from that in {path}: {'; '.join(changes)}. Only "
            "a longer train.steps or train.epochs, memory.*, device and data.workers may change. "
            "Set the old values, or start a new run from this one with weights=RUN_DIR."
        )
