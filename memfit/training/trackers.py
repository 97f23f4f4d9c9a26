"""Logs to MLflow and Weights & Biases, which their own environment variables set up."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from memfit.importing import import_extra
from memfit.training import stopping
from memfit.training.reporting import flattened, warn
from memfit.training.run_folder import RunFolder

_FILE = "loggers.json"


class Tracker(Protocol):
    id: str

    def log(self, values: dict[str, float], step: int) -> None: ...

    def close(self, ended: str) -> None: ...


class MLflow:
    def __init__(self, folder: RunFolder, config: dict[str, Any], earlier: str | None) -> None:
        self._mlflow = mlflow = import_extra("mlflow", "mlflow", "logger=mlflow")
        if not {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} & os.environ.keys():
            mlflow.set_experiment("memfit")
        nested = mlflow.active_run() is not None  # The caller of `memfit.train` has its own.
        self.id = mlflow.start_run(earlier, run_name=folder.path.name, nested=nested).info.run_id
        if not earlier:
            mlflow.log_params({key: str(value)[:500] for key, value in flattened(config)})

    def log(self, values: dict[str, float], step: int) -> None:
        allowed = "_-. /"  # A class's name may hold anything.
        names = ("".join(c if c.isalnum() or c in allowed else "_" for c in key) for key in values)
        self._mlflow.log_metrics(dict(zip(names, values.values(), strict=True)), step, False)

    def close(self, ended: str) -> None:
        self._mlflow.flush_async_logging()
        status = "KILLED" if ended == stopping.INTERRUPTED else "FAILED"
        self._mlflow.end_run("FINISHED" if ended in stopping.GOOD_ENDINGS else status)


class WandB:
    def __init__(self, folder: RunFolder, config: dict[str, Any], earlier: str | None) -> None:
        self._run = import_extra("wandb", "wandb", "logger=wandb").init(
            project=os.environ.get("WANDB_PROJECT", "memfit"),
            name=os.environ.get("WANDB_NAME", folder.path.name),
            dir=folder.path,
            config=config,
            id=earlier,
            resume="allow" if earlier else None,
            reinit="create_new",
        )
        self.id = self._run.id
        # Its own counter never goes back, and a resumed run does.
        self._run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log(values | {"step": step})

    def close(self, ended: str) -> None:
        self._run.finish(exit_code=int(ended not in stopping.GOOD_ENDINGS))


TRACKERS: dict[str, Callable[..., Tracker]] = {"mlflow": MLflow, "wandb": WandB}


def require_installed(names: Iterable[str]) -> None:
    for name in names:
        import_extra(name, name, f"logger={name}")


def started(
    names: list[str], folder: RunFolder, config: dict[str, Any], resumes: bool
) -> list[Tracker]:
    """A resumed run goes on under the same ids."""
    if not (names and folder.writes):
        return []
    path = folder.path / _FILE
    ids = json.loads(path.read_text()) if resumes and path.exists() else {}
    trackers: dict[str, Tracker] = {}
    for name in names:
        try:
            trackers[name] = TRACKERS[name](folder, config, ids.get(name))
        except Exception as error:  # Each client raises types of its own.
            warn(f"logger={name} cannot start ({error}). Training goes on, with TensorBoard.")
    folder.write_json(_FILE, ids | {name: tracker.id for name, tracker in trackers.items()})
    return list(trackers.values())
