"""What autograd saves for the backward pass, kept apart from what the user's code holds."""

from collections.abc import Callable

import torch
from torch import Tensor

from memfit.autoscale.capture.shadow import Ref, Shadow, plain
from memfit.autoscale.capture.tensors import Tensors
from memfit.autoscale.device import torch_private as private

Offload = Callable[[Tensor], Callable[[], Tensor] | None]
"""Takes a real tensor away and returns the way to get it back, or declines."""


class Saved:
    __slots__ = ("alias", "load", "ref", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.alias = plain(tensor)
        """It counts the tensor's versions, whether or not it has its numbers."""
        self.version = private.version(self.alias)
        self.ref: Ref | None = tensor.ref if type(tensor) is Shadow else None
        self.load: Callable[[], Tensor] | None = None

    def clear(self) -> None:
        self.ref = None
        del self.alias


def saving(tensors: Tensors, offload: Offload | None) -> torch.autograd.graph.saved_tensors_hooks:
    """A shadow that is only saved is not alive, and so never has to exist whole."""

    def pack(tensor: Tensor) -> Saved:
        with private.no_torch_function():
            saved = Saved(tensor)
            real = not saved.ref and tensor.layout == torch.strided
            if offload and real and tensors.is_made_by_the_step(tensor):
                with private.without_modes():
                    saved.load = offload(saved.alias)
                    if saved.load:
                        saved.alias.data = saved.alias.new_empty(0)
            return saved

    def unpack(saved: Saved) -> Tensor:
        with private.no_torch_function():
            if private.version(saved.alias) != saved.version:  # Torch leaves this to a hook.
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    "inplace operation. torch.autograd.set_detect_anomaly(True) shows which."
                )
            if saved.ref and not saved.ref.memory.filled:
                return tensors.shadow(saved.ref)
            if not (saved.ref or saved.load):
                return saved.alias
            with private.without_modes():
                return saved.ref.real() if saved.ref else saved.load()  # type: ignore[misc]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
