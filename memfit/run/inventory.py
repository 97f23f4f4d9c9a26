"""Finds the modules and optimisers of a process, all of which count against its one budget."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.state.resident import Resident, ResidentBytes


class Inventory(Resident):
    """It hears of each as it is made, so a weight average and Adam's state count from the start."""

    def __init__(self) -> None:
        super().__init__(None)
        self._modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._made: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()

    def watch(self) -> None:
        register_module_parameter_registration_hook(self._note)
        register_module_buffer_registration_hook(self._note)
        private.put_in_front(nn.Module, "__setstate__", self._noting)  # Copies come through this.
        private.put_in_front(Optimizer, "add_param_group", self._noting)

    def _note(self, owner: Any, *details: Any) -> None:
        if not torch.compiler.is_compiling():
            (self._modules if isinstance(owner, nn.Module) else self._made)[id(owner)] = owner

    def _noting(self, plain: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = plain(owner, *args, **kwargs)
        self._note(owner)
        return result

    @property
    def given(self) -> list[Optimizer]:
        return [*self._made.values()]

    def find_optimizers(self, weights: list[Tensor]) -> None:
        """It has heard of them all."""

    def others(self, weights: list[Tensor]) -> list[Tensor]:
        own = set(weights)
        held = (
            each for module in [*self._modules.values()] for each in private.own_tensors(module)
        )
        return [t for t in dict.fromkeys(held) if isinstance(t, nn.Parameter) and t not in own]

    def of(
        self, weights: list[Tensor], buffers: list[Tensor], device: torch.device, training: bool
    ) -> ResidentBytes:
        own = set(map(id, (*weights, *buffers)))
        others = {
            id(tensor): tensor
            for module in [*self._modules.values()]
            for tensor in private.own_tensors(module)
            if id(tensor) not in own and not is_lazy(tensor)
        }
        groups = (group for optimizer in self.given for group in optimizer.param_groups)
        trained = [
            others.pop(id(p)) for group in groups for p in group["params"] if id(p) in others
        ]
        return super().of([*weights, *trained], [*buffers, *others.values()], device, training)
