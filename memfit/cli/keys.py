"""Which keys exist."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from memfit.cli.schema import STAGES, TASKS
from memfit.errors import UserError
from memfit.models.settings import MODELS
from memfit.training.reporting import flattened

_PER_STAGE = (
    *("reuse", "weights", "model", "optim", "train", "memory", "augment"),
    *("data.crop", "data.scale", "data.workers", "pose.sigma", "pose.output_stride"),
)


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def without_stage(key: str) -> str:
    stage, _, rest = key.partition(".")
    return rest if stage in STAGES and rest else key


def keys_in(tree: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    return (key for key, _ in flattened(tree, prefix))


def keys_of(settings: Any, prefix: str = "") -> Iterator[str]:
    for item in fields(settings):
        yield prefix + item.name
        if is_dataclass(item.type):
            yield from keys_of(item.type, f"{prefix}{item.name}.")


@cache
def all_keys(task: str | None = None) -> list[str]:
    own = (key for name in ([task] if task else TASKS) for key in keys_of(TASKS[name]))
    of_models = (key for settings in MODELS.values() for key in keys_of(settings, "model."))
    return list(dict.fromkeys([*own, *of_models]))


def sections() -> set[str]:
    return {key.rpartition(".")[0] for key in all_keys()} - {""}


def _is_among(key: str, keys: list[str]) -> bool:
    """A key may go on into a list or a free-form value."""
    return key in keys or is_under(key, set(keys) - sections())


def require_known(key: str, where: str = "", task: str | None = None) -> None:
    keys, inner = all_keys(task), without_stage(key)
    if inner != key and _is_among(key, keys):
        if inner != "reuse":
            require_known(inner, f"{where}{key}: ", "pose")
        if not is_under(inner, _PER_STAGE):
            raise UserError(f"{where}{key} cannot differ between stages. Set {inner} instead.")
    if _is_among(key, keys):
        return
    if task and _is_among(key, all_keys()):
        raise UserError(f"{where}{key} has no effect on the {task} task. Leave it out.")

    def likeness(known: str) -> float:
        pairs = (key, known), (key.rpartition(".")[2], known.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, a, b).ratio() for a, b in pairs)

    hint = " Your own model's arguments go under model.args." if key.startswith("model.") else ""
    raise UserError(
        f"{where}{key} is not a key. Did you mean {max([*keys, 'conf'], key=likeness)}?{hint}"
    )
