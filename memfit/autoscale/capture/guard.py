"""Says whether a trace of some code would still come out the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from memfit.autoscale.capture.python_state import PythonState, same
from memfit.autoscale.capture.reads import Reads
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.errors import UntraceableError


class Guard:
    """Watches a model or a loss, and the parts of its arguments that are not tensors."""

    def __init__(self, code: Any, arguments: Any) -> None:
        self._structure, self._leaves = _signature(arguments)
        self._roots = [code, *self._leaves]
        self._reads = Reads()
        self._state = PythonState(self._roots)
        self.modules = self._state.modules

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the traced code. Undoes, and refuses, any side effect it has on Python state."""
        if private.has_global_module_hooks():
            raise UntraceableError("global module hooks are registered")
        for module in self.modules:
            if private.has_hooks(module):
                raise UntraceableError(f"a {type(module).__name__} in it has hooks")
        before = PythonState(self._roots)
        try:
            with self._reads.observed(before.add_globals):
                yield
            change = before.first_change()
        finally:
            before.restore()
        if change:
            raise UntraceableError(f"it changes {change} as it runs")

    def freeze(self) -> None:
        self._state = PythonState(self._roots, self._reads)
        if self._state.iterators:
            raise UntraceableError(f"it may advance the iterator {self._state.iterators[0]}")

    def change(self, arguments: Any) -> str | None:
        """The first thing that differs from the time of the trace, if any does."""
        structure, leaves = _signature(arguments)
        if structure != self._structure or not same(leaves, self._leaves):
            return "an argument"
        if private.has_global_module_hooks():
            return "the global module hooks"
        return self._state.first_change()


def _signature(arguments: Any) -> tuple[Any, tuple[Any, ...]]:
    leaves, structure = private.tree_flatten(arguments)
    return structure, tuple(
        (leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad)
        if isinstance(leaf, Tensor)
        else leaf
        for leaf in leaves
    )
