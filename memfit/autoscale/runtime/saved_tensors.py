"""Offload of what autograd saves, for the code that runs eagerly."""

import weakref
from typing import Any

from torch import Tensor

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.device.torch_private import storage_key, version
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.runtime.stores import Store

_SMALLEST_BYTES = 1024


class _Offloaded:
    def __init__(self, tensor: Tensor, store: Store, meter: Meter) -> None:
        self.allocation = meter.allocations[storage_key(tensor)]
        self._value, self._store, self._meter = Value.of(tensor), store, meter
        self._region = store.reserve(tensor.nbytes)
        store.write(self._region, 0, tensor.permute(self._value.order))
        meter.offloaded += tensor.nbytes

    def __call__(self) -> Tensor:
        tensor = self._value.empty()
        self._store.read(self._region, 0, tensor.permute(self._value.order))
        self._meter.count(tensor)
        return tensor


class Offloader:
    """Takes the tensors that the step has made, once it holds more than `kept_bytes`."""

    def __init__(self, store: Store, meter: Meter, kept_bytes: float) -> None:
        self._store, self._meter, self._kept_bytes = store, meter, kept_bytes
        self._stored: weakref.WeakValueDictionary[Any, _Offloaded] = weakref.WeakValueDictionary()

    def __call__(self, tensor: Tensor) -> _Offloaded | None:
        meter = self._meter
        allocation = meter.allocations.get(storage_key(tensor))
        if meter.real <= self._kept_bytes or not allocation or not self._can_store(tensor):
            return None
        place = id(allocation), tensor.storage_offset(), tensor.shape, tensor.stride()
        key = *place, tensor.dtype, version(tensor)
        copy = self._stored.get(key)
        if copy is None:
            copy = self._stored[key] = _Offloaded(tensor, self._store, meter)
        return copy

    def _can_store(self, tensor: Tensor) -> bool:
        # A GPU's operator may save a host tensor, such as an index.
        if tensor.device != self._store.device or tensor.is_nested or tensor.is_complex():
            return False
        dense = tensor.permute(Value.of(tensor).order).is_contiguous()
        return dense and tensor.nbytes >= _SMALLEST_BYTES
