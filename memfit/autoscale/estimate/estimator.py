"""An autoscaler whose model is on the CPU, and whose plans are for a card."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.card import Card
from memfit.autoscale.device.hardware import GPU, Hardware
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.runner import Runner
from memfit.autoscale.errors import NoNumbersError
from memfit.autoscale.estimate import fake_card
from memfit.autoscale.estimate.backward import python_backward
from memfit.autoscale.estimate.dispatch import CudaCasts, cuda_kernels
from memfit.autoscale.state.batch import map_tensors
from memfit.autoscale.state.step import Step


class CudaEstimator(Autoscaler):
    """For `prepare` alone, with a model on the CPU and a budget in bytes.

    The step is recorded on a fake card where this torch can do that. Elsewhere the CPU imitates a
    card's kernels, and where the code reads numbers it computes with its own.
    """

    def _plan(self, runner: Runner, step: Step, inputs: Any, targets: Any) -> Choice:
        given: dict[str, Any] = {item.name: getattr(step, item.name) for item in fields(step)}
        with suppress(NoNumbersError, *private.VALUE_DEPENDENCE):
            if not fake_card.is_possible():
                with cuda_kernels("cpu"):
                    return super()._plan(runner, _ImitatingStep(**given), inputs, targets)
            with fake_card.inserted() as mode, cuda_kernels("cuda"):
                model, loss_fn = fake_card.moved((step.model, step.loss_fn), mode)
                moved = replace(
                    _FakeCardStep(**given), model=model, loss_fn=loss_fn, device=fake_card.DEVICE
                )
                return super()._plan(runner, moved, inputs, targets)
        return super()._plan(runner, _CudaLikeStep(**given), inputs, targets)


@dataclass(frozen=True)
class _EstimatedStep(Step):
    @property
    def card(self) -> Card | None:
        return None

    @property
    def hardware(self) -> Hardware:
        return GPU


@dataclass(frozen=True)
class _FakeCardStep(_EstimatedStep):
    @property
    def is_real(self) -> bool:
        return False

    def backward(self, loss: Tensor, seed: Tensor) -> None:
        python_backward(loss, seed)


@dataclass(frozen=True)
class _CudaLikeStep(_EstimatedStep):
    def forward(self, inputs: Any) -> Any:
        with CudaCasts():
            return super().forward(inputs)

    def _fetched(self, batch: Any) -> Any:
        """A card needs its own copy of a batch that waits on the host."""
        return map_tensors(Tensor.clone, batch)


@dataclass(frozen=True)
class _ImitatingStep(_CudaLikeStep):
    @property
    def is_real(self) -> bool:
        return False
