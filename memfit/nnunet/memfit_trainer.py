"""Runs nnU-Net's own trainer, inside the budget that the variable MEMFIT_BUDGET gives."""

import os
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn

from memfit.autoscale.wrap import plan_of, wrap


class _WithLoss(nn.Module):
    """With the loss inside the wrapped module, the logits never exist whole."""

    def __init__(self, network: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, data: Tensor, target: Any) -> Any:
        return self.loss(self.network(data), target)


class _Postponed(nn.Module):
    """Holds a network's parameters, and leaves the work to the loss."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, data: Tensor) -> Tensor:
        return data


class nnUNetTrainerMemfit(nnUNetTrainer):  # type: ignore[misc]
    network: nn.Module
    loss: nn.Module

    def initialize(self) -> None:
        super().initialize()
        options = dict(budget=os.environ.get("MEMFIT_BUDGET", "auto"), optimizer=self.optimizer)
        try:
            self._trained = wrap(self.network, **options)
        except ValueError as error:
            raise ValueError(f"MEMFIT_BUDGET: {error}") from None
        if not self.is_ddp:  # There the loss talks to the other processes.
            self._trained = wrap(_WithLoss(self.network, self.loss), **options)
        self._logged = ""

    def _do_i_compile(self) -> bool:
        return False

    def train_step(self, batch: dict[str, Any]) -> Any:
        network, loss = self.network, self.loss
        if not self.is_ddp:
            self.network, self.loss = _Postponed(network), self._trained
        try:
            result = super().train_step(batch)
        finally:
            self.network, self.loss = network, loss
        if (plan := plan_of(self._trained)) and plan.means != self._logged:
            self._logged = plan.means
            self.print_to_log_file(plan)
        return result
