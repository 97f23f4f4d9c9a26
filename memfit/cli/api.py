"""Offers the `train` command as a function."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memfit.cli import composing
from memfit.cli.composing import offering_what_works
from memfit.cli.jobs import run_job
from memfit.cli.keys import require_effective
from memfit.cli.overrides import quoted
from memfit.training.stopping import INTERRUPTED

Overrides = Iterable[str] | Mapping[str, Any]


def train(conf: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> dict[str, Any]:
    composed, keys = composed_from(conf, overrides)
    for key in keys:
        require_effective("train", key)
    default = Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S-%f}")
    summary: dict[str, Any] = run_job("train", composed, keys, default)
    if summary["ended"] == INTERRUPTED:  # The run is saved. Now the caller's own loop must end.
        raise KeyboardInterrupt
    return summary


def composed_from(
    conf: str | os.PathLike[str] | None, overrides: Overrides
) -> tuple[DictConfig, dict[str, str]]:
    """Return the composed configuration, and the keys that were set."""
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_spelt(value)}" for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    arguments = [*([f"conf={os.fspath(conf)}"] if conf else []), *overrides]
    with offering_what_works("train", arguments):
        return composing.composed(arguments)


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return text if text.isascii() and text.isidentifier() else quoted(text)
    return "null" if value is None else str(value)
