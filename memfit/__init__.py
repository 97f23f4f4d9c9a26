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
    from memfit.tasks.segmentation.metrics import IoU

__all__ = ["Autoscaler", "BudgetError", "IoU", "estimate", "plan_of", "train", "unwrap", "wrap"]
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
