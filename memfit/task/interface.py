"""What the commands and a task, such as segmentation, need from each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from memfit.autoscale.plan import Plan
from memfit.data.preprocessing import Preprocessing
from memfit.errors import UserError
from memfit.files import Record
from memfit.models.transfer import Pretrained
from memfit.task.validation import Validation


@dataclass
class Workload:
    """A step without its data: enough to plan it, or to verify it."""

    model: nn.Module
    network: nn.Module
    """The part of the model that has the weights, under the names that are stored."""
    loss_fn: nn.Module
    example: Callable[[int, Any], tuple[Any, Any]]
    """Makes random inputs and targets, given a batch size and a crop's sides."""
    crop: tuple[int, ...]
    stride: int
    scale: float | None = None
    """Where nothing is cropped, the `data.scale` that leads to an input of the crop's size."""
    smallest_crop: tuple[int, ...] | None = None
    """Where the network is made to suit the crop, the least that it takes."""
    notices: Callable[[], list[str]] = list
    """What the latest step has shown that the user should know, each only once."""

    def load_weights(self, state: dict[str, Any]) -> None:
        try:
            self.network.load_state_dict(state)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"The run's weights no longer fit its model ({cause}). Restore the model's code as "
                "it was, or start a new run from this one with weights=RUN_DIR."
            ) from None


@dataclass
class Model:
    """A network, with all that is needed to use it."""

    recipe: Recipe
    facts: Record
    """What was learnt from the data."""
    workload: Workload
    companions: dict[str, Model] = field(default_factory=dict)
    """The other stages of its pipeline, by name."""


@dataclass
class Exportable:
    module: nn.Module
    """It takes normalised images whose sides are multiples of the stride."""
    preprocessing: Preprocessing
    outputs: list[str]
    metadata: Record
    own_formats: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    """By suffix. They take ONNX's place where no format is asked for."""
    sides: int = 2
    advice: str = ""
    """What another program must be told, to use it rightly."""


class Predictor(Protocol):
    """Runs a module inside the budget, as an `Autoscaler` does."""

    def prepare_predict(self, inputs: Any) -> Plan: ...

    def predict(self, inputs: Any) -> Any: ...


Predictors = Callable[..., Predictor]
"""Takes a module. In `predict`, `on_host=` is the budget that a CPU's `auto` is to mean."""


class Recipe(Protocol):
    """A task's settings, and all that the commands do with them. `data` is what `check` gave."""

    @property
    def score_name(self) -> str: ...

    def check(self, known: Record | None = None, foreign: bool = False) -> Any:
        """Returns the task's own `CheckedSet`.

        Args:
            known: The facts of an earlier run, which then hold.
            foreign: It is not that run's set. If it has no splits, all of it is for validation.
        """

    def adopt(self, data: Any, given: Pretrained) -> None:
        """Changes the data's facts to suit the weights that the run starts from."""

    def contact_sheet(self, data: Any) -> np.ndarray: ...

    def workload(self, facts: Record, download: bool = False) -> Workload: ...

    def assumed_facts(self) -> tuple[Record, list[str]] | None:
        """For planning without data, with what was assumed. None if the data should be read."""

    def start_from(self, given: Pretrained, model: Model) -> list[str]:
        """Loads the weights that fit, and reports on them."""

    def training_set(self, data: Any) -> Dataset[Any]:
        """Indexed by `(epoch, index)`, which alone decide the augmentation."""

    def describe(self, data: Any) -> list[str]: ...

    def validation(
        self, data: Any, split: str, model: Model, predictors: Predictors
    ) -> Validation[Any, Any]: ...

    def predict(
        self, model: Model, source: Path, output: Path, predictors: Predictors
    ) -> Iterator[str]:
        """Yields what the user should be told. `output` may be a folder."""

    def exportable(self, model: Model) -> Exportable: ...
