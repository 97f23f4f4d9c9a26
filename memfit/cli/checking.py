"""Turns a composed configuration into a typed one, with the checks that Hydra does not make."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memfit.cli.keys import described, is_under, keys_in, require_known, sections, stage_names
from memfit.cli.schema import built, of_stage
from memfit.config.base import Config, known_tasks
from memfit.config.keys import Settings, default_of, keys_of
from memfit.errors import UserError, require, require_choice
from memfit.models.settings import MODELS

_SWITCHES = ("name", "schedule", "patience", "window", "method", "_target_", "fold")
_LAPSING = ("train.steps", "optim.hold")
"""Our recipes set them, and a recipe that builds on ours may leave them without effect."""


def validated(composed: DictConfig | dict[str, Any], overridden: Collection[str] = ()) -> Config:
    """`overridden` holds the keys that were set on the command line."""
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.create(composed), resolve=True)
        require_choice("task", tree.get("task"), known_tasks())
        for key in keys_in(tree):
            require_known(key, task=tree["task"])
        for section in sections() & tree.keys():
            require(isinstance(tree[section], dict), section, tree[section], "keys and values")
        _normalise(tree)
        _require_models_own_keys(tree["model"], overridden)
        _lift_what_is_replaced(tree, overridden)
        config = built(tree)
        _refuse_unused(config, overridden)
        for name in config.stages():
            _refuse_unused(of_stage(config, name), list(keys_in(tree.get(name) or {})))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'conf'}: {str(error).splitlines()[0]}") from None
    return config


def _normalise(tree: dict[str, Any]) -> None:
    """A word may be in any letter case, a number in quotes, and a stage's model a bare name."""
    for key in described(tree["task"]):
        section, _, name = key.name.rpartition(".")
        holder, rule = tree.get(section) if section else tree, key.traits.rule
        if rule and isinstance(holder, dict) and isinstance(holder.get(name), str):
            word = holder[name].strip().lower()
            if rule.words or (key.field.type is Any and not rule.holds(word)):
                holder[name] = int(word) if word.isdecimal() else word
    for own in (
        tree[stage] for stage in stage_names(tree["task"]) if isinstance(tree.get(stage), dict)
    ):
        if isinstance(own.get("model"), str):
            own["model"] = {"name": own["model"]}


def _require_models_own_keys(model: dict[str, Any], overridden: Collection[str]) -> None:
    name = model.get("name")
    require_choice("model.name", name, MODELS)
    if "model.name" in overridden:
        raise UserError(f"model.name cannot be set on its own. Choose the model with model={name}.")
    for key in keys_in(model, "model."):
        if not is_under(key, (own.name for own in keys_of(MODELS[str(name)], "model."))):
            raise UserError(f"{key} has no effect with model={name}. Leave it out.")


def _lift_what_is_replaced(tree: dict[str, Any], overridden: Collection[str]) -> None:
    """Where two keys say one thing, the command line's replaces the recipe's."""
    given = {
        k for k in ("budget", "micro_batch", "accumulation_steps") if f"memory.{k}" in overridden
    }
    if given:
        tree["memory"].update(dict.fromkeys({"micro_batch", "accumulation_steps"} - given))
    if "train.steps" in overridden and "train.epochs" not in overridden:
        tree["train"]["epochs"] = None
    for stage in stage_names(tree["task"]):
        own = f"{stage}.train."
        if (
            f"{own}steps" in overridden
            and f"{own}epochs" not in overridden
            and tree["train"]["epochs"]
        ):
            tree[stage]["train"]["epochs"] = None
            overridden = [*overridden, f"{own}epochs"]
        for key in list(keys_in(tree.get(stage) or {})):
            section, _, name = key.partition(".")
            other_model = section == "model" and f"{stage}.model.name" in overridden
            other_length = key == "train.epochs" and {"train.steps", f"{stage}.train.steps"} & {
                *overridden
            }
            replaced = other_model or other_length or is_under(key, overridden)
            if replaced and not is_under(f"{stage}.{key}", overridden):
                (tree[stage][section] if name else tree[stage]).pop(name or section, None)
        if tree.get(stage):
            tree[stage] = {section: own for section, own in tree[stage].items() if own != {}}


def _refuse_unused(config: Config, overridden: Collection[str]) -> None:
    """A recipe's own value may lapse when the command line switches, say, the optimiser."""
    for section in (item.name for item in fields(config)):
        settings = getattr(config, section)
        switched = any(f"{section}.{key}" in overridden for key in _SWITCHES)
        for name in sorted(settings.unused() if isinstance(settings, Settings) else ()):
            default = default_of(settings.__dataclass_fields__[name])
            changed = getattr(settings, name) != default and f"{section}.{name}" not in _LAPSING
            if f"{section}.{name}" in overridden or (changed and not switched):
                raise UserError(
                    f"{section}.{name} has no effect with the other {section}.* keys as they are. "
                    "Leave it out."
                )
            setattr(settings, name, default)
