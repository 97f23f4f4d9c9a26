"""The `train` command as a function."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig

from memfit.cli.jobs import JOBS, run_job
from memfit.cli.overrides import explained, key_of, prepared, quoted
from memfit.cli.schema import conf_folder, register
from memfit.errors import UserError
from memfit.training.stopping import INTERRUPTED

Overrides = Iterable[str] | Mapping[str, Any]


def train(conf: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> dict[str, Any]:
    composed, keys = composed_from(conf, overrides)
    for key in keys:
        JOBS["train"].require_effective("train", key)
    default = Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S-%f}")
    summary: dict[str, Any] = run_job("train", composed, keys, default)
    if summary["ended"] == INTERRUPTED:  # The run is saved. Now the caller's own loop must end.
        raise KeyboardInterrupt
    return summary


def composed_from(
    conf: str | os.PathLike[str] | None, overrides: Overrides
) -> tuple[DictConfig, list[str]]:
    """And the keys that were set."""
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_spelt(value)}" for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    register()
    arguments = prepared([*([f"conf={os.fspath(conf)}"] if conf else []), *overrides])
    state = GlobalHydra.instance()
    outer, state.hydra = state.hydra, None  # The caller may be a Hydra application itself.
    try:
        with initialize_config_dir(str(conf_folder()), version_base="1.3"):
            return compose("config", arguments), [key_of(argument) for argument in arguments]
    except HydraException as error:
        raise UserError(explained(error)) from None
    finally:
        GlobalHydra.instance().hydra = outer


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return text if text.isascii() and text.isidentifier() else quoted(text)
    return "null" if value is None else str(value)
