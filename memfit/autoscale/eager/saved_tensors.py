"""Offload of what autograd saves, for a model that runs as Python code."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.torch_private import version
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.runtime.stores import Store

_SMALLEST_BYTES = 1024


class _Offloaded:
    def __init__(self, tensor: Tensor, store: Store) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self._value, self._store = Value.of(tensor), store
        self._region = store.reserve(tensor.nbytes)
        store.write(self._region, 0, tensor.detach().permute(self._value.order))

    def load(self) -> Tensor:
        tensor = self._value.empty()
        self._store.read(self._region, 0, tensor.permute(self._value.order))
        return tensor


def offloading_saved_tensors(
    store: Store, resident: list[Tensor], on_offload: Callable[[Tensor, object], None] | None = None
) -> torch.autograd.graph.saved_tensors_hooks:
    """`resident` tensors, such as weights, are in memory anyway and stay there."""
    staying = {id(tensor.untyped_storage()) for tensor in resident}
    stored: weakref.WeakValueDictionary[Any, _Offloaded] = weakref.WeakValueDictionary()

    def pack(tensor: Tensor) -> Tensor | _Offloaded:
        # A CUDA operator may save a host tensor, such as an index.
        if tensor.device != store.device or not _can_offload(tensor):
            return tensor.detach()
        if id(storage := tensor.untyped_storage()) in staying:
            return tensor.detach()
        place = (id(storage), tensor.storage_offset(), tensor.shape, tensor.stride())
        key = (*place, tensor.dtype, version(tensor))
        copy = stored.get(key)
        if copy is None or copy.storage() is not storage:
            copy = stored[key] = _Offloaded(tensor, store)
            if on_offload:
                on_offload(tensor, copy)
        return copy

    def unpack(saved: Tensor | _Offloaded) -> Tensor:
        return saved.load() if isinstance(saved, _Offloaded) else saved

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _can_offload(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()
    if not plain or tensor.nbytes < _SMALLEST_BYTES:
        return False
    return tensor.detach().permute(Value.of(tensor).order).is_contiguous()
