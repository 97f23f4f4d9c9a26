"""Writes the command line as Hydra is to see it."""

from collections.abc import Sequence
from pathlib import Path

from memfit.cli.keys import require_effective
from memfit.cli.overrides import key_of, prepared, sweeps_by_itself
from memfit.config.keys import TRAINED
from memfit.errors import UserError

_FOLDER_FLAGS = {"--config-dir", "-cd", "--config-path", "-cp"}
_FLAGS_WITH_A_VALUE = {"--cfg", "-c", "--package", "-p", "--config-name", "-cn", *_FOLDER_FLAGS}


def for_hydra(command: str, arguments: Sequence[str], sweep_name: str) -> list[str]:
    """Flags go last, as Hydra refuses one that stands between overrides."""
    if {"-sc", "--shell-completion"} & set(arguments):
        raise UserError("memfit has no shell completion. memfit train --help lists the keys.")
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = previous in _FLAGS_WITH_A_VALUE or (
            previous in ("--info", "-i") and "=" not in argument
        )
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    sweep = bool({"-m", "--multirun"} & set(flags)) or "hydra.mode=MULTIRUN" in overrides
    recipes = (o.partition("=")[2] for o in overrides if key_of(o) == "conf")
    sweep = sweep or any(map(sweeps_by_itself, recipes))
    elsewhere = any(flag.partition("=")[0] in _FOLDER_FLAGS for flag in flags)
    elsewhere |= any(key_of(override) == "hydra.searchpath" for override in overrides)
    overrides = prepared(overrides, sweep, elsewhere)
    for key in map(key_of, overrides):
        if not key.startswith("hydra"):
            require_effective(command, key)

    own = [f"hydra.job.name={command}"]
    folders = [o.partition("=")[2] for o in overrides if key_of(o) == "run_dir"]
    folder = folders[-1] if folders and folders[-1] != "null" else None
    if sweep:
        own.append(
            f"+hydra.callbacks.ranking={{_target_:memfit.cli.sweep.Ranking,sweep:'{sweep_name}'}}"
        )
    if sweep and folder and command not in TRAINED:
        if "','" in folder:
            raise UserError(
                "run_dir cannot be swept. Give one folder, and each job gets its own in it."
            )
        own.append(f"hydra.sweep.dir={folder.replace('~', str(Path.home()), folder[1:2] == '~')}")
    elif not sweep and (folder or command == "verify" or command in TRAINED):
        own += ["hydra.run.dir=.", "hydra.output_subdir=null"]  # Else it leaves an unused folder.
    return [*own, *overrides, *flags]
