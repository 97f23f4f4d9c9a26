"""Brings a stored run up to today's format as it is loaded. No other code knows of the past.

All the values that the run had are written out, so today's defaults are free to differ.
"""

import json
import os
import re
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from memfit.errors import UserError
from memfit.files import FORMAT, Record

_SHARED: Record = {"normalisation": None, "training_pixels": []}
_MASKS = _SHARED | dict.fromkeys(("class_gap", "class_regions", "mirrored", "scaling"))
_METADATA: dict[str, Record] = {
    "segmentation": _MASKS,
    "volumes": _MASKS | {"unit": None},
    "pose": _SHARED | {"has_unlabelled": False, "layout": None},
}
"""A run of that task may lack these in what it has learnt from its data."""


def upgrade(checkpoint: Record, source: Path) -> Record:
    """It also takes one stage's part of a checkpoint."""
    _require_known(number := checkpoint.get("format", FORMAT), source)
    config = upgrade_config(checkpoint["config"], source)
    metadata = _METADATA.get(config["task"], _SHARED) | checkpoint["data"]
    stages = {name: upgrade(s, source) for name, s in checkpoint.get("companions", {}).items()}
    own = dict(format=FORMAT, config=config, data=metadata, companions=stages)
    return checkpoint | own | {"made_here": number == 1 and _was_made_here(source.parent)}


def _was_made_here(folder: Path) -> bool:
    """Format 1 remembered no trust. Its summary names the folder, and its events the machine."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        place = json.loads((folder / "summary.json").read_bytes())["run_dir"]
        is_in_place = place in (os.path.realpath(folder), os.path.abspath(folder))
        hosts = (re.sub(r"^(\w+\.){4}|(\.\d+){2}$", "", p.name) for p in folder.glob("events.*"))
        return is_in_place and socket.gethostname() in hosts
    return False


def has_its_first_value(stored: Record, name: str) -> bool:
    """Say whether a run has the value that the key had before any recipe or default changed."""
    bare = {"format": FORMAT, "task": stored["task"], "model": {"name": stored["model"]["name"]}}
    then, now = upgrade_config(bare, ""), stored
    for part in name.split("."):
        then, now = then.get(part, {}), now[part]
    return then == now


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
