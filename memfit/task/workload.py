"""Holds what a task hands to the training loop, the validation and the export."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from memfit.autoscale.plan import Plan
from memfit.data.preprocessing import Preprocessing
from memfit.errors import UserError
from memfit.files import Record


@dataclass
class Workload:
    """Describes a step without its data, which is enough to plan it or to verify it."""

    model: nn.Module
    network: nn.Module
    """This part of the model has the weights, under the names that are stored."""
    loss_fn: nn.Module
    example: Callable[[int, Any], tuple[Any, Any]]
    """It makes random inputs and targets, given a batch size and a crop's sides."""
    crop: tuple[int, ...]
    stride: int
    scale: float | None = None
    """Where nothing is cropped, this `data.scale` leads to an input of the crop's size."""
    smallest_crop: tuple[int, ...] | None = None
    """This is set where the network is made to suit the crop."""
    notices: Callable[[], list[str]] = list
    """It returns what the latest step has shown that the user should know, each only once."""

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
class Exportable:
    module: nn.Module
    """It takes normalised images whose sides are multiples of the stride."""
    preprocessing: Preprocessing
    outputs: list[str]
    notes: Record
    """These go into the file's metadata."""
    own_formats: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    """These writers, by suffix, take ONNX's place where no format is asked for."""
    sides: int = 2
    advice: str = ""
    """This says what another program must be told, to use the file rightly."""


class Predictor(Protocol):
    """Runs a module inside the budget, as an `Autoscaler` does."""

    def prepare_predict(self, inputs: Any) -> Plan: ...

    def predict(self, inputs: Any) -> Any: ...


Predictors = Callable[..., Predictor]
"""It takes a module. In `predict`, `on_host=` is the budget that a CPU's `auto` is to mean."""
