"""Runs an estimate's plan on fake CUDA tensors, to see the calls that a card would get."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.driver import plan_cache
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.estimate import CudaEstimator, fake_card
from memfit.autoscale.runtime import staged
from memfit.autoscale.runtime.stores import Store
from memfit.autoscale.state.step import Outcome


class _Nowhere(Store):
    """Keeps nothing but, as the host store does, the tensor that is on its way."""

    def reserve(self, size: int) -> None:
        return None

    def write(self, region: Any, offset: int, tensor: Tensor) -> None:
        self._in_flight = tensor

    def read(self, region: Any, offset: int, tensor: Tensor) -> None:
        self.flush()

    def flush(self) -> None:
        self._in_flight = None


def choice_of(auto: CudaEstimator, inputs: Any, targets: Any) -> Choice:
    """What `prepare` finds, with its route."""
    choices, choose = [], plan_cache.choose

    def noting(*args: Any) -> Any:
        choices.append(choose(*args))
        return choices[-1]

    with (
        mock.patch.object(plan_cache, "choose", noting),
        mock.patch.object(staged, "store_for", _Nowhere),
    ):
        auto.prepare(inputs, targets)
    return choices[-1][0]


def replay(choice: Choice, inputs: Any, targets: Any, watch: AbstractContextManager) -> Outcome:
    """`watch` is a dispatch mode."""
    mode = next(t for t in choice.route.trace.graph.captured.values() if t.is_cuda).fake_mode
    mode.allow_non_fake_inputs = True
    batch = private.tree_map_only(Tensor, mode.from_tensor, (inputs, targets))
    statistics = mock.patch.object(torch, "batch_norm_update_stats", _statistics)
    with fake_card.inserted(), mode, statistics, watch:
        return choice.route.run(*batch, 1.0)


def _statistics(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Torch has no such kernel for fake tensors."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return tuple(x.new_empty(x.shape[1], dtype=dtype) for _ in range(2))
