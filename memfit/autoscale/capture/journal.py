"""What a step has done to things that outlive it, so that it can be taken back."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.shadow import plain
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.state.snapshot import is_writable


def _place(tensor: Tensor) -> Hashable:
    return private.storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


class Journal:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._steps: list[Callable[[], object]] = []
        self.tensors: dict[object, Tensor] = {}
        """These are the tensors that have been written to."""
        self._copied: set[Hashable] = set()
        self.is_kept = True
        """It is not once the step can no longer be repeated."""

    def leave_out(self, tensors: list[Tensor]) -> None:
        """Their values are put back from another copy."""
        self._copied.update(map(_place, tensors))

    def before_writing(self, tensor: Tensor) -> None:
        is_new = private.storage_key(tensor) in self._meter.allocations
        if is_new or not (self.is_kept and is_writable(tensor)):
            return
        key = _place(tensor)
        if key not in self.tensors:
            # Writing through `.data` spares autograd's version counters.
            data = self.tensors[key] = plain(tensor).data
            if key not in self._copied:
                old = data.clone()
                self._meter.count(old)
                self._steps.append(partial(data.copy_, old))

    def before_rebinding(self, tensor: Tensor) -> None:
        if self.is_kept and private.storage_key(tensor) not in self._meter.allocations:
            self._steps.append(partial(private.set_data, tensor, plain(tensor).data))

    def before_drawing(self, generator: torch.Generator) -> None:
        self._steps.append(partial(generator.set_state, generator.get_state()))

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()

    def forget(self) -> None:
        self._steps.clear()
        self.tensors.clear()
