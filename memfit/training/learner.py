"""Joins a model with its optimiser, and the step that changes them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import tensors_in
from memfit.autoscale.state.placement import offload_before_moving
from memfit.autoscale.state.resident import Resident
from memfit.config.base import Config
from memfit.task.workload import Predictor, Workload
from memfit.training.average import WeightAverage
from memfit.training.optimisation import build_optimizer
from memfit.training.peak import PeakMemory
from memfit.training.planning import Planning, as_dtype
from memfit.training.processes import Processes

_MEASURED_STEPS = 2


@dataclass
class MeasuredPredictor:
    """Measuring slows a CPU down, so it is done only for an input larger than any before."""

    auto: Autoscaler
    measured: Callable[[], AbstractContextManager[None]]
    largest: int = 0

    def prepare_predict(self, inputs: Any) -> Plan:
        return self.auto.prepare_predict(inputs)

    def predict(self, inputs: Any) -> Any:
        size = sum(tensor.numel() for tensor in tensors_in(inputs))
        if size <= self.largest:
            return self.auto.predict(inputs)
        self.largest = size
        with self.measured():
            return self.auto.predict(inputs)


class Learner:
    def __init__(
        self, workload: Workload, device: torch.device, config: Config, processes: Processes
    ) -> None:
        train, optim, memory = config.train, config.optim, config.memory
        self.peak = PeakMemory(device)
        self._workload, self._device, self._train = workload, device, train
        self._options, self._clip_norm = memory.options(train), optim.clip_norm
        if memory.offload:
            budget = Budget.parse(memory.budget)
            offload_before_moving(workload.model, lambda t: t.to(device, train.dtype), budget)
        for module in (workload.model, workload.loss_fn):
            module.to(device, train.dtype).train()
        self._optimizer = build_optimizer(optim, workload.network, config.model.rates())
        decay = optim.ema_decay
        self._average = WeightAverage(workload.network, decay) if decay else None
        self._planning = Planning(workload, self._optimizer, train, memory, processes)
        self._auto = self._planning.autoscaler()
        self._steps = 0

    def prepare(self) -> Plan:
        return self._planning.plan(self._auto)

    @property
    def plan(self) -> Plan:
        assert self._auto.plan is not None
        return self._auto.plan

    def step(self, batch: Any, rate: float) -> tuple[float, bool]:
        """Return the loss, and whether the step was skipped as non-finite."""
        batch = as_dtype(batch, self._train.dtype)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group.get("lr_mult", 1)
        with self._measured() if self._steps < _MEASURED_STEPS else nullcontext():
            self._auto.backward(*batch)
            if not self._auto.skipped:
                if self._clip_norm:
                    nn.utils.clip_grad_norm_(self._workload.model.parameters(), self._clip_norm)
                self._optimizer.step()
            self._optimizer.zero_grad()
        if self._average and not self._auto.skipped:
            self._average.update()
        self._steps += 1
        return self._auto.loss_value, self._auto.skipped

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the network has the weights that are validated and stored."""
        return self._average.applied() if self._average else nullcontext()

    def predictor_for(self, module: nn.Module) -> Predictor:
        auto = Autoscaler(
            module, self._workload.loss_fn, optimizer=self._optimizer, **self._options
        )
        return MeasuredPredictor(auto, self._measured)

    def is_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self._workload.model.parameters())

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self._workload.network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "autoscaler": self._auto.state_dict(),
            **(self._average.state_dict() if self._average else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._workload.load_weights(state["model"])
        if self._average:
            self._average.load_state_dict(state)
        self._optimizer.load_state_dict(state["optimizer"])
        self._auto.load_state_dict(state["autoscaler"])

    def _measured(self) -> AbstractContextManager[None]:
        model, resident = self._workload.model, Resident(self._optimizer)
        held = resident.of([*model.parameters()], [*model.buffers()], self._device, False).lasting
        return self.peak.measured(held)
