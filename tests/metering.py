"""The bytes that the operators inside a block allocate."""

from typing import Any

import torch

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.state.batch import tensors_in


class Metering(private.TorchDispatchMode):
    def __init__(self, device: torch.device, hardware: Hardware) -> None:
        super().__init__()
        self._meter = Meter(device, hardware)

    @property
    def peak(self) -> int:
        """With the cost model's workspace."""
        return self._meter.real_peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operands = func(*args, **(kwargs or {})), tensors_in((args, kwargs))
        on_meta = any(
            isinstance(t, private.FakeTensor) and not t.is_cuda for t in tensors_in(result)
        )
        if func.namespace == "aten" and not on_meta:
            self._meter.observe(func, args, kwargs or {}, operands, result)
        return result
