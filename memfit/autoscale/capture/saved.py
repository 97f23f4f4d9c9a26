"""What autograd saves for the backward pass, kept apart from what the user's code holds."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from memfit.autoscale.capture.shadow import Ref, Shadow, plain
from memfit.autoscale.capture.tensors import Tensors
from memfit.autoscale.device import torch_private as private

Offload = Callable[[Tensor], Callable[[], Tensor] | None]
"""It takes a real tensor away and returns the way to get it back, or declines with None."""


class Saved:
    __slots__ = ("__weakref__", "alias", "holds", "load", "ref", "version")

    def __init__(self, tensor: Tensor, holds: object) -> None:
        self.alias = plain(tensor)
        """This counts the tensor's versions, whether or not it has its values."""
        self.version = private.version(self.alias)
        self.ref: Ref | None = tensor.ref if isinstance(tensor, Shadow) else None
        self.load: Callable[[], Tensor] | None = None
        self.holds = holds

    def clear(self) -> None:
        self.ref = None
        del self.alias


class SavedTensors:
    """Autograd's two hooks. A shadow that is only saved never has to exist whole."""

    def __init__(self, tensors: Tensors, offload: Offload | None) -> None:
        self._tensors, self._offload = tensors, offload
        self._shadows: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.token: Callable[[], object] = lambda: None
        """What is saved from now on keeps this function's result alive."""

    def pending(self) -> list[Saved]:
        """Return those that a backward pass may still ask for, and that have no values yet."""
        return [saved for saved in self._shadows if saved.ref and not saved.ref.memory.filled]

    def pack(self, tensor: Tensor) -> Saved:
        with private.no_torch_function():
            saved, offload = Saved(tensor, self.token()), self._offload
            if saved.ref:
                self._shadows.add(saved)
            elif offload and self._tensors.is_made_by_the_step(tensor):
                with private.without_modes():
                    saved.load = offload(saved.alias)
                    if saved.load:
                        saved.alias.data = saved.alias.new_empty(0)
            return saved

    def unpack(self, saved: Saved) -> Tensor:
        with private.no_torch_function():
            if private.version(saved.alias) != saved.version:  # Torch leaves this to a hook.
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    "inplace operation. torch.autograd.set_detect_anomaly(True) shows which."
                )
            if saved.ref and not saved.ref.memory.filled:
                return self._tensors.shadow(saved.ref)
            if not (saved.ref or saved.load):
                return saved.alias
            with private.without_modes(), torch.no_grad():
                return saved.ref.real() if saved.ref else saved.load()  # type: ignore[misc]
