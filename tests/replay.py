"""Runs an estimate's plan on fake CUDA tensors, to see the calls that a card would get."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.driver import plan_cache
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.estimate import CudaEstimator, fake_gpu
from memfit.autoscale.runtime import staged
from memfit.autoscale.runtime.stores import Store


class _Nowhere(Store):
    """Keeps nothing but, as the host store does, the tensor that is on its way."""

    def require(self, size: int) -> None:
        return None

    def read_ahead(self, region: Any, spans: Any, blank: Any) -> Any:
        tensor = blank()
        return lambda: tensor

    def reserve(self, size: int) -> None:
        return None

    def write(self, region: Any, offset: int, tensor: Tensor) -> None:
        self._in_flight = tensor

    def read(self, region: Any, offset: int, tensor: Tensor) -> None:
        self.flush()

    def flush(self) -> None:
        self._in_flight = None


@dataclass
class Planned:
    choice: Choice
    tape: Tape
    inputs: dict[int, Tensor]


def planned(auto: CudaEstimator, inputs: Any, targets: Any) -> Planned:
    """What `prepare` finds, with its route."""
    found, choose = [], plan_cache.choose_route

    def noting(request: Any, tape: Tape, **more: Any) -> Choice:
        found.append(Planned(choose(request, tape, **more), tape, dict(tape.inputs)))
        return found[-1].choice

    with (
        mock.patch.object(plan_cache, "choose_route", noting),
        mock.patch.object(staged, "store_for", _Nowhere),
    ):
        plan = auto.prepare(inputs, targets)
    return next(each for each in found[::-1] if each.choice.plan.peak_bytes == plan.peak_bytes)


def replay(
    step: Planned, watch: AbstractContextManager, before=lambda length: None
) -> list[Tensor]:
    """`watch` is a dispatch mode. `before` hears the tape's length at which each part may run."""
    mode = next(tensor for tensor in step.inputs.values() if tensor.is_cuda).fake_mode
    inputs = {slot: t if t.is_cuda else mode.from_tensor(t) for slot, t in step.inputs.items()}
    with fake_gpu.inserted(), mode, watch:
        parts = step.choice.route.run_on(step.tape, inputs, step.choice.head_start.values())
        for length in (*step.choice.head_start, len(step.tape.entries)):
            before(length)
            results = next(parts)
        return results


@torch.library.register_fake("aten::batch_norm_update_stats")
def _statistics(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Torch has no kernel for fake tensors for this operator and the next."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape[1], dtype=dtype), x.new_empty(x.shape[1], dtype=dtype)


@torch.library.register_fake("aten::batch_norm_backward_elemt")
def _input_gradient(grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(x)
