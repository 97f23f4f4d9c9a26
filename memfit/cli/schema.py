"""Gives Hydra the tasks' dataclasses, and builds them from plain values."""

from dataclasses import asdict
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from memfit.config.base import Config, known_tasks
from memfit.errors import require_choice
from memfit.models.settings import MODELS

_registered: set[str] = set()


def built(tree: Any) -> Config:
    """It raises OmegaConf's errors for a key or a type that the schema lacks."""
    require_choice("model.name", tree["model"].get("name"), MODELS)
    schema = OmegaConf.structured(known_tasks()[tree["task"]])
    schema.model = MODELS[tree["model"]["name"]]
    config = OmegaConf.to_object(OmegaConf.merge(schema, tree))
    assert isinstance(config, Config)
    return config


def of_stage(config: Config, name: str) -> Config:
    """Return the configuration with that stage's own keys in place of the run's."""
    if not name or name not in config.stages():
        return config
    own = {key: value for key, value in getattr(config, name).items() if key != "reuse"}
    tree: dict[str, Any] = asdict(config) | {stage: {} for stage in config.stages()}
    if own.get("model", {}).get("name", config.model.name) != config.model.name:
        tree["model"] = {}
    staged = built(OmegaConf.to_container(OmegaConf.merge(tree, own)))
    staged.stage = name
    return staged


def register() -> None:
    store = ConfigStore.instance()
    for name, settings in MODELS.items() if not _registered else ():
        store.store(name, settings, group="model")
    for name in known_tasks().keys() - _registered:
        schema = OmegaConf.structured(known_tasks()[name])
        schema.task = name
        store.store(name, schema, group="task", package="_global_")
        _registered.add(name)
