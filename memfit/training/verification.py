"""Takes planned steps beside plain ones, in float64, and measures how they differ."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.device.torch_private import tree_map_only
from memfit.autoscale.plan import Plan
from memfit.config.base import Config
from memfit.data.geometry import rounded_up
from memfit.data.order import seed_step
from memfit.task.workload import Workload
from memfit.training.optimisation import build_optimizer
from memfit.training.planning import Planning, as_dtype
from memfit.training.processes import Processes

TOLERANCE = 1e-9
_STEPS, _BATCH, _SIDE = 3, 5, 64


@dataclass(frozen=True)
class Differences:
    """Each is relative to the size of the plain step's."""

    loss: float
    gradients: float
    buffers: float
    accumulated_gradients: float | None
    """This is plain gradient accumulation's, for comparison."""

    @property
    def are_rounding(self) -> bool:
        return all(error <= TOLERANCE for error in (self.loss, self.gradients, self.buffers))


class Verification:
    """At a small size the budget would not bind, so the smallest plan stands in for it."""

    def __init__(self, workload: Workload, device: torch.device, config: Config) -> None:
        train, memory = config.train, config.memory
        side = min(max(_SIDE, 2 * workload.stride), min(workload.crop))
        self.crop = workload.smallest_crop or rounded_up((side, side), workload.stride)
        self.batch_size = min(train.batch_size, _BATCH)
        self._workload, self._device = replace(workload, crop=self.crop), device
        for module in (workload.model, workload.loss_fn):
            module.to(device, torch.float64).train()
        self._optimizer = build_optimizer(config.optim, workload.network, config.model.rates())
        micro = memory.options(train)["micro_batch"]
        micro = micro and min(micro, max(1, self.batch_size - 1))
        memory = replace(memory, budget="min", micro_batch=micro, accumulation_steps=None)
        train = replace(train, batch_size=self.batch_size, precision="fp64")
        planning = Planning(self._workload, self._optimizer, train, memory, Processes())
        self._auto = planning.autoscaler()
        self.plan: Plan = planning.plan(self._auto)

    def steps(self, seed: int) -> Iterator[Differences]:
        """Each starts from equal weights, as training would magnify even rounding."""
        model, loss_fn = self._workload.model, self._workload.loss_fn
        for step in range(_STEPS):
            batch = as_dtype(self._workload.example(self.batch_size, self.crop), torch.float64)
            plain, accumulated = copy.deepcopy(model), copy.deepcopy(model)
            has_control = self._accumulate(accumulated, batch)
            seed_step(seed, step, self._device)
            inputs, targets = tree_map_only(Tensor, lambda x: x.to(self._device), batch)
            expected = loss_fn(plain(inputs), targets)
            expected.backward()
            seed_step(seed, step, self._device)
            actual = self._auto.backward(*batch)
            yield Differences(
                _relative([actual], [expected]),
                _relative(_gradients(model), _gradients(plain)),
                _relative(model.buffers(), plain.buffers()),
                _relative(_gradients(accumulated), _gradients(plain)) if has_control else None,
            )
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _accumulate(self, model: nn.Module, batch: Any) -> bool:
        def half(index: int) -> Any:
            return tree_map_only(Tensor, lambda x: x.to(self._device).tensor_split(2)[index], batch)

        if self.batch_size < 4:  # BatchNorm after global pooling refuses a single sample.
            return False
        for inputs, targets in map(half, (0, 1)):
            share = len(inputs) / self.batch_size
            (self._workload.loss_fn(model(inputs), targets) * share).backward()
        return True


def _gradients(model: nn.Module) -> list[Tensor]:
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]


@torch.no_grad()
def _relative(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    pairs = [(a.double(), b.double()) for a, b in zip(actual, expected, strict=True)]
    error = sum(float((a - b).masked_fill(a == b, 0).square().sum()) for a, b in pairs)
    size = sum(float(b.nan_to_num(posinf=0, neginf=0).square().sum()) for _, b in pairs)
    return float((error / (size or 1)) ** 0.5)
