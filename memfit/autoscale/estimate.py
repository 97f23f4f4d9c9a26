"""Plans for a CUDA card, made on a machine without one."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.hardware import GPU, Hardware
from memfit.autoscale.step import LossFunction, Step, widened
from memfit.autoscale.torch_private import tree_map_only

# CUDA's autocast runs these in float32, where the CPU's leaves them in 16 bits.
_IN_FLOAT32 = {
    *(F.interpolate, F.group_norm, F.layer_norm, F.softmax, F.log_softmax, Tensor.__pow__),
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("softmax", "log_softmax", "sum", "exp", "pow")
    ),
}


class CudaEstimator(Autoscaler):
    """For `prepare` alone, with a model on the CPU and a budget in bytes."""

    def _step(self, loss_fn: LossFunction | None, inputs: Any) -> Step:
        step = super()._step(loss_fn, inputs)
        return _CudaLikeStep(**{item.name: getattr(step, item.name) for item in fields(step)})


@dataclass(frozen=True)
class _CudaLikeStep(Step):
    @property
    def hardware(self) -> Hardware:
        return GPU

    def forward(self, inputs: Any) -> Any:
        with _CudaCasts():
            return super().forward(_fetched(inputs))

    def loss(self, output: Any, targets: Any) -> tuple[Tensor, dict[str, Any]]:
        return super().loss(output, _fetched(targets))


def _fetched(tree: Any) -> Any:
    """A card needs its own copy of a batch that waits on the host."""
    return tree_map_only(Tensor, Tensor.clone, tree)


class _CudaCasts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
            args = tree_map_only(Tensor, widened, args)
        return func(*args, **(kwargs or {}))
