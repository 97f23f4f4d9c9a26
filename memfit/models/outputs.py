"""What the tasks make of any network's output."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memfit.errors import UserError


def main_output(output: Any, channels: int) -> Tensor:
    """It may stand alone, first in a sequence, or in a dict."""
    if isinstance(output, Mapping):
        output = output[
            next((key for key in ("out", "logits") if key in output), next(iter(output)))
        ]
    elif isinstance(output, list | tuple):
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim != 4 or output.shape[1] != channels:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UserError(
            f"The model returns {got}, where maps of shape (batch, {channels}, height, width) are "
            "expected. Check model.args."
        )
    return output


def class_tensors(network: nn.Module, classes: int, build: Callable[[int], nn.Module]) -> set[str]:
    """The names of the tensors that have a row for each class. `build` takes a count of classes."""
    with torch.random.fork_rng(devices=[]):
        other = build(classes + 1).state_dict()
    return {
        key
        for key, tensor in network.state_dict().items()
        if key in other and (tensor.shape[:1], other[key].shape[:1]) == ((classes,), (classes + 1,))
    }
