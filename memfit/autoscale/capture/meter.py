"""Follows the bytes that tensors hold, real or fake, while code runs."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.reads import unobserved
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import aten, is_strided, node_of_call
from memfit.autoscale.ops import cost
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.state.step import tensors_in


class _Allocation:
    """Counted for as long as it is referred to."""


class Meter(private.TorchDispatchMode):
    """The peak of memory that operators allocate on `device`, with their workspace.

    Given the `weight_shapes`, it counts only what grows with the batch.
    """

    def __init__(
        self,
        device: torch.device,
        hardware: Hardware,
        weight_shapes: Collection[tuple[int, ...]] | None = None,
    ) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self.allocated = 0
        self.fixed_workspace = 0
        self.convolutions: set[Any] = set()
        self._device = device
        self._hardware = hardware
        self._weight_shapes = weight_shapes
        self._allocations: dict[int, _Allocation] = {}

    def hold(self, tensor: Tensor, holder: object) -> None:
        """Go on counting a tensor's memory for as long as `holder` lives."""
        allocation = self._allocations.get(id(tensor.untyped_storage()))
        weakref.finalize(holder, lambda kept: None, allocation)

    def __torch_dispatch__(
        self, func: private.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with unobserved():
            result = func(*args, **(kwargs or {}))
            if func.namespace == "aten" and not func.is_view:
                self._observe(func, args, kwargs or {}, tensors_in(result))
        return result

    def _observe(self, op: Any, args: Sequence[Any], kwargs: Any, results: list[Tensor]) -> None:
        results = [tensor for tensor in results if is_strided(tensor)]
        if not results:
            return
        if not private.written_arguments(op) and op is not aten._unsafe_view.default:
            for tensor in results:
                is_weight = tensor.shape in (self._weight_shapes or ())
                if tensor.device == self._device and not is_weight:
                    self._count(tensor.untyped_storage())
        node = node_of_call(op, args, kwargs, results)
        workspace, fixed = cost.workspace(node, self._hardware)
        self.fixed_workspace = max(self.fixed_workspace, fixed)
        if self._weight_shapes is None:
            workspace += fixed
        self.peak = max(self.peak, self.live + workspace)
        if spec_of(node).is_convolution:
            self.convolutions.add(
                (node.target, node.args["input"].shape, node.args["weight"].shape)
            )

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._allocations:
            allocation = self._allocations[id(storage)] = _Allocation()
            self.live += storage.nbytes()
            self.allocated += storage.nbytes()
            weakref.finalize(allocation, self._release, storage.nbytes())
            weakref.finalize(storage, self._allocations.pop, id(storage))

    def _release(self, size: int) -> None:
        self.live -= size
