"""Describes each key once, on its field. The checks, `--help` and the manual come from there.

@dataclass
class TrainSettings(Settings):
    section = "train"
    batch_size: int = key(8, at_least(1))
    '''The docstring under a field is its help.'''
"""

import ast
import inspect
import math
from collections.abc import Callable, Collection, Iterator
from copy import copy
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar

from memfit.errors import require


@dataclass(frozen=True)
class Rule:
    text: str
    """This completes "It must be"."""
    holds: Callable[[Any], object]
    words: Collection[str] = ()
    """The value may be one of these too, in any letter case."""

    def or_word(self, *words: str) -> "Rule":
        return Rule(f"{', '.join(words)} or {self.text}", self.holds, words)


def one_of(*words: str) -> Rule:
    return Rule(f"one of {', '.join(words)}", lambda value: False, words)


def at_least(least: float, finite: bool = True) -> Rule:
    return Rule(
        f"at least {least}", lambda value: value >= least and (value < math.inf or not finite)
    )


def between(least: float, most: float) -> Rule:
    return Rule(f"from {least} to {most}", lambda value: least <= value <= most)


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
FACTORS = Rule("a list of numbers above 0", lambda each: each and all(map(POSITIVE.holds, each)))
BELOW_ONE = Rule("from 0 to below 1", lambda value: 0 <= value < 1)
FRACTION = Rule("above 0 and below 1", lambda value: 0 < value < 1)
UP_TO_ONE = Rule("above 0, and at most 1", lambda value: 0 < value <= 1)
PROBABILITY = Rule("a probability from 0 to 1", lambda value: 0 <= value <= 1)

RUNNING = ("eval", "predict")
TRAINED = (*RUNNING, "export")
"""These commands take their recipe from a run."""


@dataclass(frozen=True)
class Traits:
    """A section's flags and commands hold for all its keys."""

    rule: Rule | None = None
    path: bool = False
    text: bool = False
    """The command line takes it as typed, as it does a path."""
    per_stage: bool = False
    may_change: bool = False
    """A resumed run may have another value."""
    commands: tuple[str, ...] = ()
    """These commands take it, beside those that read a whole recipe."""
    in_recipe: bool = True
    """Otherwise only `commands` take it, and a run does not store it."""
    is_stage: bool = False
    """It holds the keys that differ for the stage of its name."""


def key(default: Any, rule: Rule | None = None, **traits: Any) -> Any:
    """Return a dataclass field. The default of a section is its class."""
    metadata = {Traits: Traits(rule, **traits)}
    if isinstance(default, type | list | dict):
        factory = default if isinstance(default, type) else lambda: copy(default)
        return field(default_factory=factory, metadata=metadata)
    return field(default=default, metadata=metadata)


def like(settings: Any, name: str, *default: Any) -> Any:
    """Return a field that is described as another class's is, with its default or the given one."""
    original = next(item for item in fields(settings) if item.name == name)
    twin = key(default[0] if default else default_of(original))
    twin.metadata = {**original.metadata, "described by": settings}
    return twin


class Settings:
    """Checks the value of each key against its rule. A key that is unset passes."""

    section: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for item in fields(self):  # type: ignore[arg-type]
            rule, value = traits_of(item).rule, getattr(self, item.name)
            is_unset = value is None and (item.default is None or item.type is not Any)
            if rule and not is_unset and not (isinstance(value, str) and value in rule.words):
                self.require(item.name, rule.holds(value), rule.text)

    def require(self, name: str, condition: object, expected: str) -> None:
        require(condition, f"{self.section}.{name}".lstrip("."), getattr(self, name), expected)

    def unused(self) -> set[str]:
        """Return the keys that the others leave without effect."""
        return set()


@dataclass(frozen=True)
class Key:
    name: str
    """This is dotted."""
    traits: Traits
    field: Field[Any]
    owner: type

    @property
    def is_section(self) -> bool:
        return is_dataclass(self.field.type)

    def is_taken_by(self, command: str) -> bool:
        return command in self.traits.commands or (self.traits.in_recipe and command not in TRAINED)

    @property
    def help(self) -> str:
        owners = self.owner, self.field.metadata.get("described by", self.owner)
        texts = (_docstrings(each).get(self.field.name) for own in owners for each in own.__mro__)
        return next(filter(None, texts), "")


def keys_of(settings: Any, prefix: str = "", outer: Traits | None = None) -> Iterator[Key]:
    """Yield the keys of a dataclass and of its sections."""
    for item in fields(settings):
        traits = traits_of(item)
        flags = {name: on for name, on in vars(outer or Traits()).items() if on != _UNSET[name]}
        yield (each := Key(prefix + item.name, replace(traits, **flags), item, settings))
        if each.is_section:
            yield from keys_of(item.type, f"{each.name}.", each.traits)


_UNSET = vars(Traits())


def traits_of(item: Field[Any]) -> Traits:
    traits: Traits = item.metadata.get(Traits, Traits())
    return traits


def default_of(item: Field[Any]) -> Any:
    return item.default_factory() if callable(item.default_factory) else item.default


@cache
def _docstrings(settings: type) -> dict[str, str]:
    """Python keeps no docstring of a field, so they are read from the class's source."""
    if "__dataclass_fields__" not in vars(settings):
        return {}
    (definition,) = ast.parse(inspect.getsource(settings)).body
    return {
        ast.unparse(first.target): " ".join(ast.literal_eval(second.value).split())
        for first, second in pairwise(definition.body)  # type: ignore[attr-defined]
        if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr)
    }
