"""Turns arguments as people type them into ones that Hydra reads as they were meant."""

import os
import re
import zlib
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memfit.cli.keys import keys_in, keys_with, require_known, sections, without_stage
from memfit.cli.usage import recipes
from memfit.config.base import known_tasks
from memfit.config.upgrade import upgrade_config
from memfit.data import limits
from memfit.data.text import read_json, read_yaml, too_deep, yaml_text
from memfit.errors import UserError

_GROUPS = ("conf", "model", "task")
_YAML_SUFFIXES = (".yaml", ".yml")
_OTHER_PROGRAMS = {
    ("training",): ("FC-HarDNet's", "seg_cityscapes"),
    ("train_dataset", "_base_", "iters"): ("PaddleSeg's", "seg_folder"),
    ("plans_name", "configurations"): ("nnU-Net's", "seg_volumes"),
}
"""Any of these keys marks another program's config. Each has our nearest recipe."""


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    return {key_of(override): override.partition("=")[2] for override in overrides}


def keys_of_file(recipe: str) -> list[str]:
    """Return the keys that a user's own file sets, given the name that it is registered under."""
    stored = ConfigStore.instance().repo.get("conf", {}).get(f"{recipe}.yaml")
    return list(keys_in(OmegaConf.to_container(stored.node))) if stored else []  # type: ignore[arg-type]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def prepared(
    overrides: Iterable[str], sweep: bool = False, more_recipes: bool = False
) -> list[str]:
    """Check each key, quote paths and load recipe files.

    Args:
        sweep: Commas separate the values of several jobs.
        more_recipes: Hydra has been given folders in which other recipes may lie.
    """
    result, literal = [], ["reuse", *keys_with(lambda traits: traits.path or traits.text)]
    for override in overrides:
        key, (head, equals, value) = key_of(override), override.partition("=")
        if not equals and not override.startswith("~"):
            raise UserError(
                f"{override!r} is not of the form key=value. Put quotes round a value with spaces, "
                "and no spaces round the equals sign."
            )
        _require_shallow(key, value)
        if key != without_stage(key) == "model" and equals and not value.startswith("{"):
            key = head = f"{key}.name"  # The stage's further model keys can then stand beside it.
        if key == "conf":
            parts = _alternatives(key, value, sweep) or [value]
            value = ",".join(_recipe(part, more_recipes) for part in parts)
        elif not re.match(r"hydra[./]", key):
            require_known(key)
        if (
            without_stage(key) in literal
            and value != "null"
            and not value.startswith(("'", '"', "${"))
        ):
            value = ",".join(map(quoted, _alternatives(key, value, sweep and key != "model.spec")))
        # Hydra's own check knows only the keys of the recipe that it composes, not a stored one's.
        is_ours = equals and key not in _GROUPS and not re.match(r"hydra[./]|~", head)
        head = f"++{key}" if is_ours else head
        result.append(f"{head}{equals}{value}")
    keys = set(map(key_of, result))
    if "model._target_" in keys and "model" not in keys:
        result.insert(0, "model=custom")
    return result


def _require_shallow(key: str, value: str) -> None:
    depths = accumulate((mark in "[{(") - (mark in "]})") for mark in value)
    if max(depths, default=0) > limits.NESTING:
        raise too_deep(key)


def _alternatives(key: str, value: str, sweep: bool) -> list[str]:
    """Return a sweep's values, which commas part or one of Hydra's functions lists."""
    if not sweep or os.path.exists(os.path.expanduser(value)):
        return [value]
    if not re.fullmatch(r"(choice|glob|sort|shuffle|range|tag)\(.*\)", value):
        return re.split(r",(?![^\[]*\])", value) if key == "conf" else value.split(",")
    override = OverridesParser.create().parse_override(f"{key}={value}")
    if isinstance(pattern := override.value(), Glob):
        if key != "conf":
            raise UserError(
                f"{key}={value}: glob() only chooses among recipes or models. List them."
            )
        return pattern.filter(recipes())
    if not override.is_discrete_sweep():
        raise UserError(f"{key}={value} is not a list of values. Write choice(a,b).")
    return [str(getattr(item, "text", item)) for item in override.sweep_iterator()]


def sweeps_by_itself(recipe: str) -> bool:
    """Say whether it is a file that sets Hydra's mode."""
    path = Path(recipe.strip("'\"")).expanduser()
    if not (recipe.strip("'\"").lower().endswith(_YAML_SUFFIXES) and os.path.isfile(path)):
        return False
    hydra = recipe_tree(path).get("hydra")
    return isinstance(hydra, dict) and hydra.get("mode") == "MULTIRUN"


def _recipe(value: str, more_recipes: bool) -> str:
    value = value.strip("'\"")
    if value.startswith("[") and value.endswith("]"):
        paths = [Path(part.strip(" '\"")).expanduser() for part in value[1:-1].split(",")]
        return _register(_translated(paths), paths[0])
    if value.lower().endswith((*_YAML_SUFFIXES, ".json")):
        path = Path(value).expanduser()
        return _register(_translated([path]), path)
    if value.lower().endswith(".py"):
        raise _another_programs(
            value, "mmsegmentation's", "seg_segformer, seg_deeplab or seg_upernet"
        )
    if value not in recipes() and not more_recipes:
        raise UserError(
            f"conf={value} is not a recipe. Choose one of {', '.join(recipes())}, or a .yaml file."
        )
    return value


def recipe_tree(path: Path) -> dict[Any, Any]:
    if not isinstance(read_yaml(path) or {}, dict):
        raise UserError(f"conf: {path} holds no keys. A recipe holds keys and their values.")
    try:
        tree = OmegaConf.to_container(OmegaConf.create(yaml_text(path)))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"conf: {path} is not valid YAML ({cause}). Mend it.") from None
    return tree if isinstance(tree, dict) else {}


def _translated(paths: list[Path]) -> dict[Any, Any]:
    """Return the recipe in a file of ours, or the one that other programs' files describe."""
    files = {p: read_json(p) if p.suffix.lower() == ".json" else recipe_tree(p) for p in paths}
    for schema in known_tasks().values():
        if recipe := schema.translated(files):
            return recipe
    for marks, (whose, ours) in _OTHER_PROGRAMS.items():
        if isinstance(files[paths[0]], dict) and files[paths[0]].keys() & set(marks):
            raise _another_programs(paths[0], whose, ours)
    if len(paths) > 1 or paths[0].suffix.lower() == ".json":
        raise UserError(
            f"conf: {paths[0]} is no training profile that memfit knows. Give a recipe as YAML."
        )
    tree = files[paths[0]]
    return upgrade_config(tree, paths[0]) if "format" in tree else tree


def _another_programs(file: object, whose: str, ours: str) -> UserError:
    return UserError(
        f"conf: {file} looks like a config of {whose}, and is not read. Use conf={ours}, "
        "or keep that program's own command to a budget with: memfit run -- COMMAND"
    )


def _register(tree: dict[Any, Any], path: Path) -> str:
    for key in keys_in(tree):
        if key.partition(".")[0] not in ("defaults", "hydra"):
            require_known(key, f"{path}: ")

    for section in sections() - {"model"}:
        if not isinstance(tree.get(section) or {}, dict):
            raise UserError(f"{path}: {section} holds a value. It takes keys, indented below it.")

    if not isinstance(tree.get("model") or {}, dict | str):
        raise UserError(f"{path}: model takes a name, or keys indented below it.")
    defaults = tree.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise UserError(f"{path}: defaults takes a list, as in defaults: [seg_folder, _self_]")
    if "_self_" not in defaults:
        defaults.append("_self_")
    is_choice = isinstance(tree.get("model"), str)
    model = tree.pop("model") if is_choice else (tree.get("model") or {}).pop("name", None)
    if task := tree.pop("task", None):
        defaults.append({"override /task": str(task).lower()})
    model = model or ("custom" if "_target_" in (tree.get("model") or {}) else None)
    if model:
        defaults.append({"override /model": str(model).lower()})
    name = (
        f"file_{re.sub(r'[^A-Za-z0-9]', '_', path.stem)}_{zlib.crc32(bytes(path.absolute())):08x}"
    )
    node = {"defaults": defaults} | {
        key: value for key, value in tree.items() if value not in ({}, None)
    }
    ConfigStore.instance().store(name, node, group="conf", package="_global_")
    return name


def explained(error: BaseException) -> str:
    """Return Hydra's message and its cause, without the advice to force a key in with a plus."""
    lines = [line for line in str(error).splitlines() if not line.startswith("To append")]
    text = "\n".join(lines).partition("Config search path")[0].strip()
    cause = str(error.__cause__ or "").partition("\n")[0]
    return f"{text} ({cause})" if cause and cause not in text else text
