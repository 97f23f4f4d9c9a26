"""Snapshots that let real code run twice as if it had run once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.capture.python_state import PythonState
from memfit.autoscale.capture.reads import Reads
from memfit.autoscale.device.torch_private import copy_all
from memfit.autoscale.errors import is_out_of_memory
from memfit.autoscale.state.random_state import RandomState

_LARGEST_LOOSE_TENSOR = 1 << 24


def _writable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference()


class Contents:
    """The numbers in some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Writing through `.data` spares autograd's version counters: the values come back as saved.
        self._tensors = [tensor.data for tensor in tensors if _writable(tensor)]
        self.copies = [torch.empty_like(tensor) for tensor in self._tensors]
        copy_all(self.copies, self._tensors)

    def restore(self) -> None:
        copy_all(self._tensors, self.copies)


class Buffers:
    """The buffers of some modules: which tensors they are, and their numbers."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._bindings = [
            (module, name, buffer)
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if _writable(buffer)
        ]
        self._contents = Contents(buffer for _, _, buffer in self._bindings)

    def then_and_now(self) -> list[tuple[Tensor, Tensor]]:
        """For each buffer, the copy that was taken and the tensor that the module has now."""
        now = (getattr(module, name) for module, name, _ in self._bindings)
        return [
            pair for pair in zip(self._contents.copies, now, strict=True) if pair[1] is not None
        ]

    def restore(self) -> None:
        for module, name, buffer in self._bindings:
            setattr(module, name, buffer)
        self._contents.restore()


class Snapshot:
    """All that running `roots` may change: Python state, tensors and random generators."""

    def __init__(self, roots: Iterable[Any], device: torch.device, weights: bool = False) -> None:
        self.python = PythonState(roots)
        buffers = {buffer for module in self.python.modules for buffer in module.buffers(False)}
        self.contents = Contents(
            tensor
            for tensor in self.python.tensors
            if (weights if isinstance(tensor, nn.Parameter) else not tensor.requires_grad)
            and (
                tensor.nbytes <= _LARGEST_LOOSE_TENSOR or tensor in buffers or tensor.requires_grad
            )
        )
        self.random = RandomState(device)

    def restore(self) -> None:
        self.python.restore()
        self.contents.restore()
        self.random.restore()


@contextmanager
def rehearsal(roots: Iterable[Any], device: torch.device) -> Iterator[None]:
    """Undo what the block does to `roots`, to the globals they use and to the generators."""
    snapshot = Snapshot(roots, device, weights=True)
    undo_python = True
    try:
        with Reads().observed(snapshot.python.add_globals):
            yield
    except Exception as error:
        # Whatever led to a memory error must not be set up again for the retry.
        undo_python = not is_out_of_memory(error)
        raise
    finally:
        if undo_python:
            snapshot.python.restore()
        snapshot.contents.restore()
        snapshot.random.restore()
