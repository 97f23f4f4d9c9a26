"""Finds the maps in any network's output."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memfit.errors import UserError


def named_outputs(output: Any, sides: int = 2) -> dict[str, Any]:
    """Name the outputs of a sequence, a dict or MONAI's stack, with the main one first."""
    if isinstance(output, Mapping):
        main = next((key for key in ("out", "logits") if key in output), next(iter(output)))
        return {str(key): output[key] for key in (main, *output)}
    if isinstance(output, Tensor) and output.ndim == sides + 3:
        output = output.unbind(1)
    items = output if isinstance(output, list | tuple) else [output]
    flat = [x for item in items for x in (item if isinstance(item, list | tuple) else [item])]
    return {f"output {number}": item for number, item in enumerate(flat, 1)}


def are_maps(output: Any, channels: int, sides: int = 2) -> bool:
    return isinstance(output, Tensor) and output.ndim == sides + 2 and output.shape[1] == channels


def main_output(output: Any, channels: int, sides: int = 2) -> Tensor:
    main: Tensor = next(iter(named_outputs(output, sides).values()))
    if not are_maps(main, channels, sides):
        got = tuple(main.shape) if isinstance(main, Tensor) else type(main).__name__
        raise UserError(
            f"The model returns {got}, where maps of shape (batch, {channels}, "
            f"{'depth, ' if sides == 3 else ''}height, width) are expected. Check model.args."
        )
    return main


def class_tensors(network: nn.Module, classes: int, build: Callable[[int], nn.Module]) -> set[str]:
    """Name the tensors that have a row for each class. `build` takes a count of classes."""
    with torch.random.fork_rng(devices=[]):
        other = build(classes + 1).state_dict()
    return {
        key
        for key, tensor in network.state_dict().items()
        if key in other and (tensor.shape[:1], other[key].shape[:1]) == ((classes,), (classes + 1,))
    }
