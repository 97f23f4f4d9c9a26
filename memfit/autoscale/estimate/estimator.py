"""An autoscaler whose plans are for a CUDA GPU that need not be there."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.accelerator import Accelerator
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.device.hardware import GPU, Hardware
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.runner import Runner
from memfit.autoscale.errors import NoValuesError
from memfit.autoscale.estimate import copies, fake_gpu
from memfit.autoscale.estimate.backward import python_backward
from memfit.autoscale.estimate.dispatch import CudaCasts, cuda_kernels
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import map_tensors
from memfit.autoscale.state.precision import autocast_dtype
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.step import LossFunction, Step

_CPU = torch.device("cpu")
_COMPUTED_ON_THE_CPU = (
    "the code reads values, so this estimate is from a run with the CPU's operators, and a GPU's "
    "may need more"
)


def estimate(
    model: nn.Module,
    inputs: Any,
    targets: Any = None,
    *,
    loss_fn: LossFunction | None = None,
    budget: int | float | str = "8GB",
    optimizer: Optimizer | None = None,
    precision: str | None = None,
) -> Plan:
    """Return the plan that an `Autoscaler` would make on an entry-level CUDA GPU.

    It needs no GPU and changes nothing. The model and the batch may be on any device, the meta
    device included. The arguments are those of `Autoscaler` and its `backward`. Give the
    optimiser, or its state is left out.

    Raises:
        BudgetError: No plan fits.
    """
    if Budget.parse(budget).unit in ("auto", "%"):
        raise ValueError(
            f"budget={budget!r} is a share of a GPU, and an estimate has none. Give a size such as "
            "'8GB', or 'min'."
        )
    model = model.module if isinstance(model, DistributedDataParallel) else model
    auto = CudaEstimator(model, loss_fn, budget=budget, optimizer=optimizer, precision=precision)
    return auto.prepare(inputs, targets)


class _ResidentOnGpu(Resident):
    """The step is recorded on copies of the weights, which the optimiser does not know."""

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        """On a GPU, torch updates all the weights at once unless it is told otherwise."""
        is_unset = group.get("foreach", False) is None and not group.get("fused")
        return group | {"foreach": True} if is_unset else group

    def _is_on(self, weight: Tensor, device: torch.device) -> bool:
        return True

    def _lacks_state(self, optimizer: Optimizer, weight: Tensor) -> bool:
        return True

    def _states(self, weights: list[Tensor]) -> list[Tensor]:
        return []


class CudaEstimator(Autoscaler):
    """It serves `prepare` alone, with a budget in bytes.

    The step is recorded on a fake GPU where this torch can do that. Elsewhere the CPU imitates a
    GPU's kernels. Code that reads values is computed on the CPU, with the CPU's kernels.
    """

    _kind_of_resident = _ResidentOnGpu

    def _step(self, loss_fn: LossFunction | None, inputs: Any) -> Step:
        dtype = autocast_dtype("bf16" if self._precision == "auto" else self._precision, _CPU)
        return Step(self._model, loss_fn, _CPU, dtype, float32_loss=self._precision is not None)

    def _plan(self, runner: Runner, step: Step, inputs: Any, targets: Any) -> Choice:
        inputs, targets = copies.batch_on_cpu((inputs, targets))
        roots = step.model, step.loss_fn
        is_on_cpu = all(tensor.is_cpu for tensor in copies.held_by(roots))

        def plan(kind: type[Step], modules: tuple[Any, Any], device: torch.device) -> Choice:
            given: dict[str, Any] = {item.name: getattr(step, item.name) for item in fields(step)}
            given.update(model=modules[0], loss_fn=modules[1], device=device)
            copied = kind(**given)
            self._resident.originals = dict(zip(copied.weights, step.weights, strict=True))
            return Autoscaler._plan(self, runner, copied, inputs, targets)

        with suppress(NoValuesError, *private.VALUE_DEPENDENCE):
            if fake_gpu.is_possible():
                with fake_gpu.inserted() as mode, cuda_kernels("cuda"):
                    fakes = copies.faked(roots, mode, fake_gpu.DEVICE)
                    return plan(_FakeGpuStep, fakes, fake_gpu.DEVICE)
            mode = private.FakeTensorMode(allow_non_fake_inputs=True)
            with cuda_kernels("cpu"):
                return plan(
                    _ImitatingStep, roots if is_on_cpu else copies.faked(roots, mode, _CPU), _CPU
                )
        real = roots if is_on_cpu else copies.copied(roots, copies.with_values)
        choice = plan(_CudaLikeStep, real, _CPU)
        notes = *choice.plan.notes, _COMPUTED_ON_THE_CPU
        return replace(choice, plan=replace(choice.plan, notes=notes))


@dataclass(frozen=True)
class _EstimatedStep(Step):
    @property
    def accelerator(self) -> Accelerator | None:
        return None

    def hardware(self, budget: int | None) -> Hardware:
        return GPU


@dataclass(frozen=True)
class _FakeGpuStep(_EstimatedStep):
    @property
    def is_real(self) -> bool:
        return False

    def backward(self, loss: Tensor, seed: Tensor, keep_graph: bool) -> None:
        python_backward(loss, seed)


@dataclass(frozen=True)
class _CudaLikeStep(_EstimatedStep):
    def forward(self, inputs: Any) -> Any:
        with CudaCasts():
            return super().forward(inputs)

    def _fetched(self, batch: Any) -> Any:
        """A GPU needs its own copy of a batch that waits on the host."""
        return map_tensors(Tensor.clone, batch)


@dataclass(frozen=True)
class _ImitatingStep(_CudaLikeStep):
    @property
    def is_real(self) -> bool:
        return False
