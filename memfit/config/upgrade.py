"""Brings a stored run up to today's format as it is loaded. No other code knows of the past.

All the values that the run had are written out, so today's defaults are free to differ.
"""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from memfit.errors import UserError
from memfit.files import FORMAT, Record

_METADATA: dict[str, Record] = {
    "segmentation": {"class_gap": None},
    "volumes": {"class_gap": None},
    "pose": {"has_unlabelled": False},
}
"""A run of that task may lack these in what it has learnt from its data."""


def upgrade(checkpoint: Record, source: object) -> Record:
    """It also takes one stage's part of a checkpoint."""
    _require_known(checkpoint.get("format", FORMAT), source)
    config = upgrade_config(checkpoint["config"], source)
    metadata = _METADATA.get(config["task"], {}) | checkpoint["data"]
    stages = {name: upgrade(s, source) for name, s in checkpoint.get("companions", {}).items()}
    return checkpoint | dict(format=FORMAT, config=config, data=metadata, companions=stages)


def upgrade_config(config: Record, source: object) -> Record:
    _require_known(config["format"], source)
    table, model = _missing_keys(), config.get("model")
    if "defaults" in config or not isinstance(model, dict):  # It is a recipe, and not a run's.
        return config | {"format": FORMAT}
    then = table["shared"] | table["tasks"].get(config.get("task"), {})
    config = dict(_filled(config, then | {"model": table["models"].get(model.get("name"), {})}))
    for name, stage in config.items():  # A stage may have another kind of model than its run.
        own = stage.get("model") if isinstance(stage, dict) else None
        if isinstance(own, dict) and own.get("name", model["name"]) != model["name"]:
            config[name] = stage | {"model": table["models"].get(own["name"], {}) | own}
    return config | {"format": FORMAT}


def _require_known(number: Any, source: object) -> None:
    if number not in range(1, FORMAT + 1):
        raise UserError(
            f"{source} has format {number}, and this memfit reads formats up to {FORMAT}. "
            "Upgrade memfit."
        )


def _filled(given: Any, then: Any) -> Any:
    if not (isinstance(given, dict) and isinstance(then, dict)):
        return given
    return then | {name: _filled(value, then.get(name)) for name, value in given.items()}


@cache
def _missing_keys() -> Any:
    return yaml.safe_load(Path(__file__).with_name("missing_keys.yaml").read_bytes())
