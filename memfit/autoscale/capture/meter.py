"""Counts a step's bytes: those that it really holds, and those that the plain step would."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.device.host_tensor import is_offloaded
from memfit.autoscale.ir.graph import is_strided, node_of_call
from memfit.autoscale.ops import cost

_SMALLEST_WITH_WORKSPACE = 1024


class Allocation:
    """Bytes that the plain step would hold for as long as this is referred to."""

    __slots__ = ("_meter", "_size")

    def __init__(self, meter: "Meter", size: int) -> None:
        self._meter, self._size = meter, size
        meter.plain += size

    def __del__(self) -> None:
        self._meter.plain -= self._size


class Meter:
    """Counts the tensors that a step makes on `device`, and its operators' workspace."""

    def __init__(self, device: torch.device, hardware: Hardware) -> None:
        self.device, self._hardware = device, hardware
        self.real = self.real_peak = 0
        self.plain = self.plain_peak = 0
        self.offloaded = 0
        self.convolutions: set[Any] = set()
        self.allocations: dict[int, Allocation] = {}
        """This holds the real tensors that are alive, by their storage."""

    def count(self, tensor: Tensor) -> None:
        key = private.storage_key(tensor)
        if key not in self.allocations and not is_offloaded(tensor):
            storage = tensor.untyped_storage()
            size = storage.nbytes() if tensor.device == self.device else 0
            self.allocations[key] = Allocation(self, size)
            self.real += size
            weakref.finalize(storage, self._release, key, size)

    def observe(
        self, op: Any, args: Sequence[Any], kwargs: Any, operands: list[Tensor], returned: Any
    ) -> None:
        """A call on real values."""
        results = list(
            filter(is_strided, returned if isinstance(returned, list | tuple) else [returned])
        )
        old = {private.storage_key(tensor) for tensor in operands if is_strided(tensor)}
        for tensor in results:
            if private.storage_key(tensor) not in old:
                self.count(tensor)
        workspace = 0 if op.is_view else sum(t.nbytes for t in operands if is_offloaded(t))
        large = any(tensor.nbytes >= _SMALLEST_WITH_WORKSPACE for tensor in results)
        if large and op.namespace == "aten" and not op.is_view:
            node = node_of_call(op, args, kwargs, results)
            workspace += sum(cost.workspace(node, self._hardware))
            self.convolutions.update(cost.generated_kernels(node))
        self.real_peak = max(self.real_peak, self.real + workspace)
        self.plain_peak = max(self.plain_peak, self.plain + workspace)

    def _release(self, key: int, size: int) -> None:
        self.real -= size
        del self.allocations[key]
