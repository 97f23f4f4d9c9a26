"""Lists which keys exist."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from memfit.config.base import known_tasks
from memfit.config.keys import TRAINED, Key, Traits, keys_of
from memfit.errors import UserError
from memfit.models.settings import MODELS
from memfit.training.reporting import flattened

_OTHER_NAMES = {
    "learning_rate": "lr",
    "filters": "width",
    "filters_rate": "rate",
    "backbone": "encoder",
    "iterations": "steps",
    "max_iters": "steps",
    "config": "conf",
    "recipe": "conf",
    "colors": "colours",
}


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def without_stage(key: str) -> str:
    stage, _, rest = key.partition(".")
    return rest if stage in stage_names() and rest else key


def keys_in(tree: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    return (key for key, _ in flattened(tree, prefix))


@cache
def described(task: str | None = None) -> list[Key]:
    """Return the keys of one task, or of all, with those of the models."""
    own = (key for name, s in known_tasks().items() if task in (None, name) for key in keys_of(s))
    return [*own, *(key for settings in MODELS.values() for key in keys_of(settings, "model."))]


def keys_with(trait: Callable[[Traits], object], task: str | None = None) -> list[str]:
    return list(dict.fromkeys(key.name for key in described(task) if trait(key.traits)))


def all_keys(task: str | None = None) -> list[str]:
    return keys_with(bool, task)


def stage_names(task: str | None = None) -> list[str]:
    return keys_with(lambda traits: traits.is_stage, task)


@cache
def sections() -> frozenset[str]:
    return frozenset(key.rpartition(".")[0] for key in all_keys()) - {""}


def _is_among(key: str, keys: list[str]) -> bool:
    """A key may go on into a list or a free-form value."""
    return key in keys or is_under(key, set(keys) - sections())


def require_known(key: str, where: str = "", task: str | None = None) -> None:
    keys, inner = all_keys(task), without_stage(key)
    if inner != key and _is_among(key, keys):
        owner = task or next(t for t in known_tasks() if key.partition(".")[0] in stage_names(t))
        if inner != "reuse":
            require_known(inner, f"{where}{key}: ", owner)
        if not is_under(inner, ["reuse", *keys_with(lambda traits: traits.per_stage, owner)]):
            raise UserError(f"{where}{key} cannot differ between stages. Set {inner} instead.")
    if _is_among(key, keys):
        return
    if task and _is_among(key, all_keys()):
        raise UserError(f"{where}{key} has no effect on the {task} task. Leave it out.")

    raise UnknownKeyError(key, where)


def require_effective(command: str, name: str) -> None:
    """Refuse a key that this command would ignore."""
    keys = [key for key in described() if is_under(name, [key.name])]
    if command in TRAINED and not any(key.is_taken_by(command) for key in keys):
        taken = keys_with(lambda traits: command in traits.commands)
        outermost = (key for key in taken if key.partition(".")[0] not in {*taken} - {key})
        raise UserError(
            f"{command} takes its recipe from run_dir, so {name} cannot be set. It accepts "
            f"{', '.join(outermost)}."
        )
    if keys and not any(key.is_taken_by(command) for key in keys):
        raise UserError(
            f"{name} has no effect on {command}. It is for {' or '.join(keys[0].traits.commands)}. "
            "The data is given as data.root, and the place for the results as run_dir."
        )


class UnknownKeyError(UserError):
    def __init__(self, key: str, where: str = "") -> None:
        super().__init__(key, where)
        self.key, self._where = key, where
        self.offers = _likely_meant(key)
        """The likeliest comes first. Code that knows the recipe removes those that it refuses."""

    def __str__(self) -> str:
        hint = f"Did you mean {self.offers[0]}?" if self.offers else "--help lists the keys."
        return f"{self._where}{self.key} is not a key. {hint}"


def _likely_meant(key: str) -> list[str]:
    """Return the keys that differ by a slip of the pen, a section, or another tool's word."""
    section, _, name = key.lower().rpartition(".")
    name = _OTHER_NAMES.get(name, name)

    def likeness(known: str) -> float:
        own_section, _, own_name = known.rpartition(".")
        same_section = _ratio(section.rpartition(".")[2], own_section)
        shorter, longer = sorted((name, own_name), key=len)
        is_part = same_section > 0.7 and f"_{shorter}_" in f"_{longer}_"
        same_name = max(_ratio(name, own_name), 0.8 * is_part)
        return same_name + same_section / 2 if same_name >= 0.8 else 0

    keys = [known for known in (*all_keys(), "conf") if known not in sections() - {"model"}]
    return sorted(filter(likeness, keys), key=likeness, reverse=True)


def _ratio(first: str, second: str) -> float:
    """Two letters that have changed places count as a small slip."""
    swapped = 0.85 * (len(first) > 3 and sorted(first) == sorted(second))
    return max(difflib.SequenceMatcher(None, first, second).ratio(), swapped)
