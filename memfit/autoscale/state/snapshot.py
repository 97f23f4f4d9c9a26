"""Snapshots that let a step be taken back."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.device.torch_private import copy_all, own_buffers

_CONTAINERS = list, dict, OrderedDict, set


def is_writable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference()


class Contents:
    """The numbers in some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Writing through `.data` spares autograd's version counters: the values come back as saved.
        self._tensors = [tensor.data for tensor in tensors if is_writable(tensor)]
        self.copies = [torch.empty_like(tensor) for tensor in self._tensors]
        copy_all(self.copies, self._tensors)

    def restore(self) -> None:
        copy_all(self._tensors, self.copies)


class Buffers:
    """Remembers which tensors some modules' buffers are, and their values."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._bindings = [
            (table, name, buffer)
            for table in map(own_buffers, modules)
            for name, buffer in table.items()
            if buffer is not None and is_writable(buffer)
        ]
        self._contents = Contents(buffer for _, _, buffer in self._bindings)

    @property
    def tensors(self) -> list[Tensor]:
        return [buffer for _, _, buffer in self._bindings]

    def then_and_now(self) -> list[tuple[Tensor, Tensor]]:
        """Return each buffer's copy, with the tensor that the module has now."""
        now = (table[name] if name in table else None for table, name, _ in self._bindings)  # noqa: SIM401
        pairs = zip(self._contents.copies, now, strict=True)
        return [(old, new) for old, new in pairs if new is not None]

    def rebind(self) -> None:
        for table, name, buffer in self._bindings:
            table[name] = buffer

    def restore(self) -> None:
        self.rebind()
        self._contents.restore()


class Attributes:
    """Remembers some objects' attributes, for code that is about to run without taking a step.

    With `everything` they all come back, and so do the items of their lists, dicts and sets.
    Without it only numbers and tensors do, such as counters and memory banks, at far less cost.
    """

    def __init__(self, owners: Iterable[Any], everything: bool) -> None:
        tables = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        if everything:
            values = (value for table in tables for value in table.values())
            tables += [value for value in values if type(value) in _CONTAINERS]
        self._everything = everything
        self._tables: list[tuple[Any, Any]] = [(table, table.copy()) for table in tables]

    def restore(self) -> None:
        for table, old in self._tables:
            if not self._everything:
                kept = (
                    k for k, v in old.items() if type(v) in (int, float) or isinstance(v, Tensor)
                )
                table.update({key: old[key] for key in kept})
            elif isinstance(table, list):
                table[:] = old
            else:
                table.clear()
                table.update(old)
