"""Copies of a model and a batch to record an estimate on, wherever the originals are."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.state.batch import map_tensors

T = TypeVar("T")

_SPREAD = 0.02
"""This is the spread of the random weights that stand in for those on the meta device."""


def held_by(roots: Any) -> list[Tensor]:
    """Return what `to` would move in these modules, and their other tensors off the CPU."""
    modules = nn.ModuleList(m for m in private.tree_leaves(roots) if isinstance(m, nn.Module))
    attributes = (value for module in modules.modules() for value in vars(module).values())
    others = (t for t in attributes if isinstance(t, Tensor) and not t.is_cpu)
    return [*modules.parameters(), *modules.buffers(), *others]


def copied(roots: T, stand_in: Callable[[Tensor], Tensor]) -> T:
    """Copy the modules in `roots`, with a stand-in for each tensor that they hold."""
    stand_ins: dict[int, Any] = {}
    for real in held_by(roots):
        new, is_weight = stand_in(real), isinstance(real, nn.Parameter)
        stand_ins[id(real)] = nn.Parameter(new, real.requires_grad) if is_weight else new
    return copy.deepcopy(roots, stand_ins)


def faked(roots: T, mode: private.FakeTensorMode, device: torch.device) -> T:
    """The copies have shapes and no values, and so take no memory."""

    def fake(real: Tensor) -> Tensor:
        with mode:
            return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)

    return copied(roots, fake)


def with_values(tensor: Tensor) -> Tensor:
    """Return it on the CPU. One on the meta device gets values that a network can compute with."""
    if not tensor.is_meta:
        return tensor.detach().cpu()
    made = torch.zeros_like(tensor, device="cpu")
    if isinstance(tensor, nn.Parameter) and made.is_floating_point():
        return made.normal_(0, _SPREAD, generator=torch.Generator().manual_seed(0))
    return made.fill_(1) if made.is_floating_point() else made


def batch_on_cpu(batch: T) -> T:
    def moved(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else with_values(tensor).requires_grad_(tensor.requires_grad)

    return cast(T, map_tensors(moved, batch))
