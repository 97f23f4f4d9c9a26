"""Runs a command under Hydra, once or as a sweep."""

import os
import sys
import traceback
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memfit.autoscale.errors import BudgetError
from memfit.cli.arguments import for_hydra
from memfit.cli.composing import offering_what_works
from memfit.cli.jobs import run_job
from memfit.cli.overrides import by_key, explained, key_of
from memfit.cli.schema import register
from memfit.cli.sweep import Ranking, record_job
from memfit.cli.usage import conf_folder
from memfit.config.base import known_tasks
from memfit.config.keys import TRAINED
from memfit.errors import UserError
from memfit.files import WriteError
from memfit.training import stopping
from memfit.training.peak import release_memory
from memfit.training.processes import is_first

_WORST_SCORE = 0.0
_FULL_ERROR = "HYDRA_FULL_ERROR"


def launch(command: str, arguments: Sequence[str]) -> int:
    sweep, endings = uuid.uuid4().hex, []

    def job(composed: DictConfig) -> float:
        """Return the best score, for a sweeper that searches."""
        state = HydraConfig.get()
        in_sweep, folder = state.mode is RunMode.MULTIRUN, Path(state.runtime.output_dir)
        overrides = [o for o in state.overrides.task if not key_of(o).startswith("hydra")]
        if state.job.chdir:
            _resolve_paths(composed, state.runtime.cwd)
        if in_sweep and command in TRAINED:
            composed.output = composed.output or str(folder)
        elif in_sweep:
            composed.run_dir = str(folder)
        result, error = _attempt(command, composed, overrides, folder, in_sweep)
        result = result if command == "train" else None
        endings.append(stopping.FAILED if error else (result or {}).get("ended", stopping.FINISHED))
        if in_sweep:
            with suppress(WriteError):
                record_job(folder, sweep, overrides, result, error)
            release_memory()
        if endings[-1] == stopping.INTERRUPTED:
            raise KeyboardInterrupt
        return float(result["best"]["score"]) if result and result["best"] else _WORST_SCORE

    register()
    Ranking.records = []
    try:
        with offering_what_works(command, arguments):
            argv = [f"memfit {command}", *for_hydra(command, arguments, sweep)]
        with _seen_by_hydra(argv):
            hydra.main(str(conf_folder()), "config", version_base="1.3")(job)()
    except UserError as error:
        return _complain(str(error))
    except (HydraException, OmegaConfBaseException) as error:
        return _complain(explained(error))
    endings += [record["ended"] for record in Ranking.records]
    return int(any(ending not in stopping.GOOD_ENDINGS for ending in endings))


def _resolve_paths(composed: DictConfig, start: str) -> None:
    """Hydra has left the folder from which the user gave them, and which has their modules."""
    for key in {path for schema in known_tasks().values() for path in schema.paths()}:
        if given := OmegaConf.select(composed, key):
            OmegaConf.update(composed, key, os.path.join(start, os.path.expanduser(str(given))))
    if start not in sys.path:
        sys.path.append(start)


@contextmanager
def _seen_by_hydra(argv: list[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`. With the variable set, it raises its errors, and prints none."""
    own_argv, own_value = sys.argv, os.environ.get(_FULL_ERROR)
    sys.argv, os.environ[_FULL_ERROR] = argv, "1"
    try:
        yield
    finally:
        sys.argv = own_argv
        del os.environ[_FULL_ERROR]
        if own_value is not None:
            os.environ[_FULL_ERROR] = own_value


def _attempt(
    command: str, composed: DictConfig, overrides: list[str], folder: Path, in_sweep: bool
) -> tuple[Any, str | None]:
    """Only the message leaves the handler: the error would keep the job's model alive."""
    try:
        return run_job(command, composed, by_key(overrides), folder), None
    except (UserError, BudgetError) as error:
        _complain(str(error))
        return None, str(error)
    except Exception as error:
        if not in_sweep:
            raise
        traceback.print_exc()
        return None, f"{type(error).__name__}: {error}"


def _complain(message: str) -> int:
    whose = "" if is_first() else f" in process {os.environ['RANK']}"
    print(f"Error{whose}: {message}", file=sys.stderr)
    return 1
