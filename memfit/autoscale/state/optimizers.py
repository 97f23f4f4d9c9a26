"""Watches the optimisers of the process, to which memfit is not always introduced."""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Optimizers:
    """All models share one, with one hook. Collecting a second could disturb torch's calls."""

    def __init__(self) -> None:
        self.seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unscaled: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        method = weakref.WeakMethod(self._before_a_step)
        hook = register_optimizer_step_pre_hook(lambda *args: (call := method()) and call(*args))
        weakref.finalize(self, hook.remove)
        _instances.add(self)

    def __reduce__(self) -> Any:
        return watched_optimizers, ()

    def note_unscaled(self, weights: list[Tensor]) -> None:
        """These weights have gradients that no `GradScaler` may divide."""
        self._unscaled.update({id(p.grad): p.grad for p in weights if p.grad is not None})

    def _before_a_step(self, optimizer: Optimizer, *args: Any) -> None:
        self.seen.add(optimizer)
        groups = optimizer.param_groups if self._unscaled else []
        found = [self._unscaled.pop(id(p.grad), None) for group in groups for p in group["params"]]
        if any(gradient is not None for gradient in found) and _is_under_a_scaler():
            raise RuntimeError(
                "A GradScaler is stepping with gradients from Autoscaler.backward, which are not "
                "scaled. Give the Autoscaler precision='fp16' and call optimizer.step() yourself, "
                "or keep the GradScaler and use memfit.wrap(model)."
            )


def _is_under_a_scaler() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename != torch.amp.grad_scaler.__file__:
        frame = frame.f_back
    return frame is not None and frame.f_locals["self"].is_enabled()


_instances: weakref.WeakSet[Optimizers] = weakref.WeakSet()


def watched_optimizers() -> Optimizers:
    return next(iter(_instances), None) or Optimizers()
