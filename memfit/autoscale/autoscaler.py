"""The library's front: the whole batch's step, inside a memory budget."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.device.group import Group, Replicated
from memfit.autoscale.driver.attempt import Attempt
from memfit.autoscale.driver.choice import Choice
from memfit.autoscale.driver.frameworks import group_around, refuse_bypassed_scaling
from memfit.autoscale.driver.open_step import alone
from memfit.autoscale.driver.plan_cache import PlanCache
from memfit.autoscale.driver.runner import Runner
from memfit.autoscale.driver.tails import end_tail
from memfit.autoscale.plan import Plan
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.batch import batch_size, plain_mappings
from memfit.autoscale.state.commit import commit
from memfit.autoscale.state.precision import PRECISIONS, LossScale, autocast_dtype
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.shard import Shard
from memfit.autoscale.state.step import LossFunction, Outcome, Step, device_of, own_loss

log = logging.getLogger("memfit")

_STATE_FORMAT = 1


class Autoscaler:
    """Runs `loss_fn(model(inputs), targets).backward()` inside a memory budget.

    The loss, the gradients and the BatchNorm statistics are those of the whole batch in one pass,
    up to rounding, whichever plan the budget leads to.

    Args:
        model: Any module, already on its device. If it is wrapped in DistributedDataParallel,
            the batch is that of all the processes together.
        loss_fn: `loss_fn(output, targets)` returns the loss, or the loss and a dict of tensors.
            Without it the model returns its own loss: a scalar, an output with a `loss`, or a dict
            of scalars to add up.
        budget: Bytes, "6GB", "7.5GiB", "80%", "auto" (what is free) or "min" (the smallest plan).
            It covers weights, gradients, optimiser state, activations and workspace.
        optimizer: If given, its state is counted before it exists.
        micro_batch: Forces that size on every stage.
        bands: Forces that many bands of rows on every stage that can be cut so. 1 forbids them.
        checkpointing: True or False forces or forbids recompute.
        offload: Whether values may wait in host memory, or for a CPU in a scratch file.
        precision: None (the model's dtype or the caller's autocast), "bf16", "fp16" or "auto".
        exact: False lets plain accumulation be used where code that cannot be split does not fit.

    Attributes:
        plan: The plan of the latest step.
        predict_plan: The plan of the latest prediction.
        extras: What `loss_fn` last returned beside the loss, or the terms of the model's own.
        skipped: Whether the latest step was non-finite, and so changed nothing.
    """

    _kind_of_resident = Resident

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None = None,
        *,
        budget: int | float | str = "auto",
        optimizer: torch.optim.Optimizer | None = None,
        micro_batch: int | None = None,
        bands: int | None = None,
        checkpointing: bool | Literal["auto"] = "auto",
        offload: bool = True,
        precision: str | None = None,
        exact: bool = True,
    ) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be None, 'bf16', 'fp16' or 'auto', not {precision!r}")
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"loss_fn must be callable, not a {type(loss_fn).__name__}")
        self.plan: Plan | None = None
        self.predict_plan: Plan | None = None
        self.extras: dict[str, Any] = {}
        self.skipped = False
        self.loss_value = math.nan
        """This is the latest loss as a number. `float(loss)` would wait for the GPU."""
        self._model, self._group = _unwrapped(model)
        self._loss_fn, self._precision = own_loss if loss_fn is None else loss_fn, precision
        self._budget = Budget.parse(budget)
        self._options = Options(micro_batch, checkpointing, offload, exact, bands)
        self._resident = self._kind_of_resident(optimizer)
        self._training = Runner(PlanCache(self._budget, self._options), self._resident)
        for_predicting = PlanCache(self._budget, Options(None, "auto", offload, exact, bands))
        self._predicting = Runner(for_predicting, self._resident)
        self._loss_scale = LossScale()
        self._has_looked_round = False

    def backward(self, inputs: Any, targets: Any = None) -> Tensor:
        """Add the batch's gradients to `.grad`, and return its loss, detached.

        A tuple of inputs is passed as `model(*inputs)` and a mapping as `model(**inputs)`. A model
        that returns its own loss gets any `targets` after them. The batch may stay on the host.

        Raises:
            BudgetError: No plan fits.
        """
        if not self._has_looked_round:
            refuse_bypassed_scaling(self._model, self._resident.optimizer)
            self._group = self._group or group_around(self._model)
            self._has_looked_round = True
        step, batch = self._training_step(inputs, targets)
        with alone(), torch.autocast(step.device.type, enabled=False), torch.enable_grad():
            with closing(Attempt(step, *batch)) as attempt:
                outcome = self._finite_outcome(attempt)
            if not self.skipped:
                commit(outcome)
                self._resident.optimizers.note_unscaled(step.weights)
        loss: Tensor = outcome.result[0]
        self.extras, self.loss_value = outcome.result[1], outcome.loss_value
        return loss

    def predict(self, inputs: Any) -> Any:
        """`model(inputs)` in eval mode and without gradients, returned on the inputs' device."""
        inputs = plain_mappings(inputs)
        step = self._step(None, inputs)
        with alone(), torch.autocast(step.device.type, enabled=False), _evaluating(step.model):
            with closing(Attempt(step, inputs, None)) as attempt:
                outcome, self.predict_plan = self._predicting.run(attempt, 1.0)
            commit(outcome)
        return outcome.result

    def prepare(self, inputs: Any, targets: Any = None) -> Plan:
        """Plan `backward` for batches like this one, without taking a step."""
        self.plan = self._planned(self._training, inputs, targets).plan
        return self.plan

    def explain(self, inputs: Any, targets: Any = None) -> str:
        """Return the graph and the schedule that `prepare` arrives at, as text."""
        runner = Runner(PlanCache(self._budget, self._options, explain=True), self._resident)
        lines = self._planned(runner, inputs, targets).explanation
        return "\n".join(lines) or "There is no graph: the model runs as Python code."

    def prepare_predict(self, inputs: Any) -> Plan:
        """Plan `predict` for inputs like these, with room for the state that training keeps."""
        inputs = plain_mappings(inputs)
        step = self._step(None, inputs)
        with _evaluating(step.model):
            self.predict_plan = self._plan(self._predicting, step, inputs, None).plan
        return self.predict_plan

    def state_dict(self) -> dict[str, Any]:
        scale = self._loss_scale
        return {
            "format": _STATE_FORMAT,
            "loss_scale": scale.value,
            "clean_steps": scale.clean_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") != _STATE_FORMAT:
            raise ValueError(
                f"This is not an Autoscaler's state of format {_STATE_FORMAT} (its format is "
                f"{state.get('format')!r}). If a newer memfit wrote it, upgrade memfit."
            )
        self._loss_scale = LossScale(state["loss_scale"], state["clean_steps"])

    def _planned(self, runner: Runner, inputs: Any, targets: Any) -> Choice:
        step, batch = self._training_step(inputs, targets)
        with torch.enable_grad():
            return self._plan(runner, step, *batch)

    def _plan(self, runner: Runner, step: Step, inputs: Any, targets: Any) -> Choice:
        with alone(), torch.autocast(step.device.type, enabled=False):
            return runner.plan(Attempt(step, inputs, targets, planning=True))

    def _training_step(self, inputs: Any, targets: Any) -> tuple[Step, tuple[Any, Any]]:
        """Return the step, and the inputs and targets in the form in which it takes them."""
        inputs = plain_mappings(inputs)
        if self._loss_fn is own_loss and targets is not None:
            if isinstance(inputs, dict):
                raise TypeError(
                    "Without a loss_fn, the targets go to the model. Its inputs are given by name, "
                    "so put the targets among them, as in backward({**inputs, 'labels': targets})."
                )
            inputs, targets = (*(inputs if isinstance(inputs, tuple) else [inputs]), targets), None
        step, batch = self._step(self._loss_fn, inputs), (inputs, targets)
        if self._group is not None:
            step = replace(step, shard=Shard.agree(self._group, batch, batch_size(inputs)))
        return step, batch

    def _step(self, loss_fn: LossFunction | None, inputs: Any) -> Step:
        end_tail()  # What follows is no longer a wrapped model's prediction.
        device = device_of(self._model, inputs)
        dtype = autocast_dtype(self._precision, device)
        return Step(self._model, loss_fn, device, dtype, float32_loss=self._precision is not None)

    def _finite_outcome(self, attempt: Attempt) -> Outcome:
        """Run the step, in fp16 at ever lower scales. If it stays non-finite, undo it."""
        scaled = attempt.step.autocast == torch.float16
        scale, repeats = self._loss_scale.value if scaled else 1.0, 0
        while True:
            outcome, self.plan = self._training.run(attempt, scale)
            self.skipped = not outcome.is_finite
            if not self.skipped:
                if scaled:
                    self._loss_scale.succeeded(scale)
                return outcome
            repeats += 1
            lower = (
                self._loss_scale.lowered(repeats) if scaled and outcome.forward_is_finite else None
            )
            if lower is None:
                attempt.skip()
                log.warning("Skipped a step: its loss, gradients or statistics are not finite.")
                return outcome
            if not (attempt.recording and attempt.recording.run.rescale(lower)):
                attempt.undo()
            scale = lower
            del outcome


def _unwrapped(model: nn.Module) -> tuple[nn.Module, Group | None]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    inner = private.uncompiled(model)
    if isinstance(inner, DistributedDataParallel):
        return inner.module, Group(inner.process_group) if inner.process_group.size() > 1 else None
    return (inner.module, inner.group) if isinstance(inner, Replicated) else (model, None)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
