"""Turns arguments as people type them into ones that Hydra reads as they were meant."""

import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memfit.cli.keys import keys_in, require_known, sections, without_stage
from memfit.cli.schema import conf_folder
from memfit.data.text import read_text
from memfit.errors import UserError

_LITERAL_KEYS = (
    "run_dir",
    "weights",
    "input",
    "output",
    "reuse",
    "model.spec",
    "data.root",
    "data.val_root",
    "data.group_by",
)
_GROUPS = ("conf", "model", "task")
_YAML_SUFFIXES = (".yaml", ".yml")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def recipes() -> list[str]:
    return sorted(path.stem for path in (conf_folder() / "conf").glob("*.yaml"))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def prepared(
    overrides: Iterable[str], sweep: bool = False, more_recipes: bool = False
) -> list[str]:
    """Checks each key, quotes paths and loads recipe files.

    Args:
        sweep: Commas separate the values of several jobs.
        more_recipes: Hydra has been given folders in which other recipes may lie.
    """
    result = []
    for override in overrides:
        key, (head, equals, value) = key_of(override), override.partition("=")
        if not equals and not override.startswith("~"):
            raise UserError(
                f"{override!r} is not of the form key=value. Put quotes round a value with spaces, "
                "and no spaces round the equals sign."
            )
        if key == "conf":
            value = ",".join(_recipe(part, more_recipes) for part in _alternatives(value, sweep))
        elif not re.match(r"hydra[./]", key):
            require_known(key)
        if (
            without_stage(key) in _LITERAL_KEYS
            and value != "null"
            and not value.startswith(("'", '"', "${"))
        ):
            value = ",".join(map(quoted, _alternatives(value, sweep and key != "model.spec")))
        # Hydra's own check knows only the keys of the recipe that it composes, not a stored one's.
        is_ours = equals and key not in _GROUPS and not re.match(r"hydra[./]|~", head)
        head = f"++{key}" if is_ours else head
        result.append(f"{head}{equals}{value}")
    keys = set(map(key_of, result))
    if "model._target_" in keys and "model" not in keys:
        result.insert(0, "model=custom")
    return result


def _alternatives(value: str, sweep: bool) -> list[str]:
    return value.split(",") if sweep and not os.path.exists(os.path.expanduser(value)) else [value]


def _recipe(value: str, more_recipes: bool) -> str:
    value = value.strip("'\"")
    if value.lower().endswith(_YAML_SUFFIXES):
        return _register_file(Path(value).expanduser())
    if value not in recipes() and not more_recipes:
        raise UserError(
            f"conf={value} is not a recipe. Choose one of {', '.join(recipes())}, or a .yaml file."
        )
    return value


def _register_file(path: Path) -> str:
    try:
        tree = OmegaConf.to_container(OmegaConf.create(_without_tabs(read_text(path))))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"conf: {path} is not valid YAML ({cause}). Mend it.") from None
    if not isinstance(tree, dict):
        raise UserError(f"conf: {path} holds a list. A recipe holds keys and their values.")
    for key in keys_in(tree):
        if key.partition(".")[0] not in ("defaults", "hydra"):
            require_known(key, f"{path}: ")

    for section in sections() - {"model"}:
        if not isinstance(tree.get(section) or {}, dict):
            raise UserError(f"{path}: {section} holds a value. It takes keys, indented below it.")

    defaults = list(tree.pop("defaults", None) or [])
    if "_self_" not in defaults:
        defaults.append("_self_")
    is_choice = isinstance(tree.get("model"), str)
    model = tree.pop("model") if is_choice else (tree.get("model") or {}).pop("name", None)
    if task := tree.pop("task", None):
        defaults.append({"override /task": str(task).lower()})
    model = model or ("custom" if "_target_" in (tree.get("model") or {}) else None)
    if model:
        defaults.append({"override /model": str(model).lower()})
    name = f"{re.sub(r'[^A-Za-z0-9]', '_', path.stem)}_{zlib.crc32(bytes(path.absolute())):08x}"
    node = {"defaults": defaults} | {
        key: value for key, value in tree.items() if value not in ({}, None)
    }
    ConfigStore.instance().store(name, node, group="conf", package="_global_")
    return name


def _without_tabs(text: str) -> str:
    """YAML forbids them in indentation, and editors put them there."""
    return re.sub(r"(?m)^[ \t]+|[ \t]+$", lambda gap: gap[0].expandtabs(2), text)


def explained(error: BaseException) -> str:
    """Hydra's message with its cause, and without the advice to force a key in with a plus."""
    lines = [line for line in str(error).splitlines() if not line.startswith("To append")]
    text = "\n".join(lines).partition("Config search path")[0].strip()
    cause = str(error.__cause__ or "").partition("\n")[0]
    return f"{text} ({cause})" if cause and cause not in text else text
