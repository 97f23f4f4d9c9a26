"""The same optimisation step as on the big GPU, inside the memory you have."""

import importlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memfit.autoscale.autoscaler import Autoscaler
    from memfit.autoscale.errors import BudgetError
    from memfit.autoscale.estimate import estimate
    from memfit.autoscale.wrap import plan_of, unwrap, wrap
    from memfit.cli.loading import Loaded
    from memfit.tasks.segmentation.metrics import IoU

__all__ = [
    "Autoscaler",
    "BudgetError",
    "IoU",
    "estimate",
    "load",
    "plan_of",
    "train",
    "unwrap",
    "wrap",
]
_HOMES = {
    "Autoscaler": "autoscale.autoscaler",
    "BudgetError": "autoscale.errors",
    "IoU": "tasks.segmentation.metrics",
    "estimate": "autoscale.estimate",
    **dict.fromkeys(("plan_of", "unwrap", "wrap"), "autoscale.wrap"),
}


def __getattr__(name: str) -> Any:
    """torch takes seconds to load, and the command line's help needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module 'memfit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"memfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def train(
    conf: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
) -> dict[str, Any]:
    """Train as `python -m memfit train` does, and return what `summary.json` holds.

    Args:
        conf: A recipe's name or a YAML file. None is the demo.
        overrides: `"key=value"` strings, or a dict from keys to values.

    Raises:
        ValueError: The configuration or the data has a fault. The message says how to mend it.
    """
    from memfit.cli import api  # The library itself loads neither Hydra nor OpenCV.

    return api.train(conf, overrides)


def load(
    run: str | os.PathLike[str],
    *,
    device: Any = "auto",
    budget: str | int | None = None,
    trust: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> "Loaded":
    """Return a trained model as a function of an array or a path, which gives what `predict` does.

    Args:
        run: A run's folder, one of its checkpoints, its safetensors file, or a model of kraken's.
        device: Any device that torch knows. `auto` takes the GPU if there is one.
        budget: The memory to stay in. By default it is the run's own.
        trust: Let a run that was made elsewhere import the code that it names.
        overrides: Further keys that `predict` takes, such as `{"validation.flip": True}`.

    Raises:
        ValueError: The run or a key has a fault. The message says how to mend it.
    """
    from memfit.cli import loading

    keys = {"device": str(device), "trust": trust} | ({"memory.budget": budget} if budget else {})
    return loading.load(run, {**keys, **(overrides or {})})
