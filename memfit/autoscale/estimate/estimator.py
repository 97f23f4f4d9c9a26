"""An autoscaler whose model is on the CPU, and whose plans are for a card."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.device.hardware import GPU, Hardware
from memfit.autoscale.device.torch_private import tree_map_only
from memfit.autoscale.estimate import fake_card
from memfit.autoscale.estimate.dispatch import CudaCasts, cuda_kernels
from memfit.autoscale.state.step import LossFunction, Step


class CudaEstimator(Autoscaler):
    """For `prepare` alone, with a model on the CPU and a budget in bytes."""

    def _step(self, loss_fn: LossFunction | None, inputs: Any) -> Step:
        step = super()._step(loss_fn, inputs)
        return _CudaLikeStep(**{item.name: getattr(step, item.name) for item in fields(step)})


@dataclass(frozen=True)
class _CudaLikeStep(Step):
    """It is traced on fake CUDA tensors where this torch can do that.

    Elsewhere, and where code must be measured on real numbers, the CPU imitates a card.
    """

    @property
    def hardware(self) -> Hardware:
        return GPU

    @contextmanager
    def for_tracing(self) -> Iterator[Step]:
        if not fake_card.is_possible():
            with cuda_kernels("cpu"):
                yield self
            return
        with fake_card.inserted(), cuda_kernels("cuda"):
            model, loss_fn = fake_card.moved((self.model, self.loss_fn))
            yield Step(model, loss_fn, fake_card.DEVICE, self.autocast, self.float32_loss)

    def forward(self, inputs: Any) -> Any:
        with CudaCasts():
            return super().forward(inputs)

    def _fetched(self, batch: Any) -> Any:
        """A card needs its own copy of a batch that waits on the host."""
        return tree_map_only(Tensor, Tensor.clone, batch)
