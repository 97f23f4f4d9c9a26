"""Takes the calls of modules that have a budget, as a step's opening or as a prediction."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.driver.attempt import Attempt
from memfit.autoscale.driver.deferred import outside_inference_mode
from memfit.autoscale.driver.inside import inside, is_inside
from memfit.autoscale.driver.open_step import OpenStep, step_for, thread
from memfit.autoscale.driver.plan_cache import PlanCache
from memfit.autoscale.driver.runner import Runner
from memfit.autoscale.plan import Plan
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.commit import commit
from memfit.autoscale.state.placement import offload_before_moving
from memfit.autoscale.state.precision import autocast_dtype
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.step import Outcome, Step, device_of, own_loss

Gate = Callable[[Callable[..., Any], nn.Module, Any, dict[str, Any]], Any]
"""It gets torch's own call of a module, the module, and the positional and named arguments."""


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    inputs: tuple[Any, dict[str, Any]]
    """These are the positional and the named arguments."""
    module: nn.Module
    root: nn.Module
    """The step's weights and buffers are this module's, of which `module` is a part."""
    kind: int
    """Calls of one kind share their plans."""

    def __call__(self) -> Any:
        return self.function(*self.inputs[0], **self.inputs[1])


@dataclass(frozen=True)
class _CallStep(Step):
    """Its inputs are a call's positional and named arguments."""

    call: Callable[..., Any] = nn.Module.forward

    def forward(self, inputs: Any) -> Any:
        with self._autocast(self.autocast):
            return self.call(*inputs[0], **inputs[1])

    def predict(self, inputs: Any, home: torch.device) -> Any:
        return self.forward(inputs)


class BudgetedCalls:
    """Keeps the plans of the steps and the predictions that share one budget."""

    def __init__(self, budget: Budget, options: Options, resident: Resident) -> None:
        for_predicting = Options(None, "auto", options.offload, bands=options.bands)
        self.training = Runner(PlanCache(budget, options), resident)
        self.predicting = Runner(PlanCache(budget, for_predicting), resident)
        self._lock = threading.RLock()
        self._prediction: Step | None = None
        """This is the one under way. Those of other threads wait for it."""

    def make(self, call: Call) -> Any:
        if thread.step and (thread.step.is_closed or thread.step.is_over(call.module)):
            thread.step.close()
        step = None if thread.step is None or thread.step.is_closed else thread.step
        trains, device = torch.is_grad_enabled(), device_of(call.root, call.inputs)
        cast, loss_fn = autocast_dtype(None, device), own_loss if trains else None
        described = _CallStep(
            call.root, loss_fn, device, cast, False, None, call.kind, call.function
        )
        if cause := self._why_eager(call.module, described):
            self.training.note_eager(cause)
            with inside():
                return call()

        def planned(inputs: Any) -> Any:
            if step:
                return step.join(self.training, replace(call, inputs=inputs), inputs)
            if trains:
                attempt = Attempt(described, inputs, None)
                return OpenStep(self.training, attempt, call.module).begin()
            return self._predict(described, inputs)

        return outside_inference_mode(planned, call.inputs)

    def _predict(self, step: Step, inputs: Any) -> Any:
        with ExitStack() as stack:
            for context in (inside(), self._lock, torch.autocast(step.device.type, enabled=False)):
                stack.enter_context(context)
            self._prediction = step
            stack.callback(setattr, self, "_prediction", None)
            return self._predicted(Attempt(step, inputs, None))

    def _predicted(self, attempt: Attempt) -> Any:
        with closing(attempt):
            return self._committed(attempt.step, *self.predicting.run(attempt, 1.0))

    def _committed(self, step: Step, outcome: Outcome, plan: Plan) -> Any:
        commit(outcome)
        self._report(step, plan)
        return outcome.result

    def _report(self, step: Step, plan: Plan) -> None:
        self.training.latest = plan

    def _why_eager(self, module: nn.Module, step: Step) -> str | None:
        if private.is_transformed():
            return "it is called under a transform of torch.func, or in forward mode"
        if private.is_a_replica(module):
            return "it is a replica of nn.DataParallel's. Use torchrun, or CUDA_VISIBLE_DEVICES=0"
        if private.is_recomputing():
            return "a checkpoint round it is recomputing it"
        other = self._prediction
        if other and other.part != step.part and module in other.modules:
            return "another thread, which may be waiting for it, is running the module round it"
        return "it has lazy layers" if any(map(is_lazy, step.weights)) else None


_gates: list[Gate] = []


def intercept_calls(gate: Gate, budget_of: Callable[[nn.Module], Budget | None]) -> None:
    """Send the outermost calls of all modules through a gate. A process keeps its first one.

    A module that is moved to a GPU leaves its weights on the host, if they exceed `budget_of` it.
    """
    if _gates:
        return
    _gates.append(gate)

    def call(plain: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_inside():
            return plain(module, *args, **kwargs)
        return gate(plain, module, args, kwargs)

    def engine(plain: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        step = step_for(args[0])
        return step.backward(plain, *args, **options) if step else plain(*args, **options)

    def backward(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(*args, **kwargs)
        finally:  # A function mode cannot take itself off, since the engine runs in its handler.
            if thread.step and thread.step.is_closed:
                thread.step.close()

    moving = threading.local()

    def move(plain: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if vars(moving) or not args or not (budget := budget_of(module)):
            return plain(module, *args, **kwargs)
        offload_before_moving(module, args[0], budget)
        moving.is_inside = True  # Its parts come through here too.
        try:
            return plain(module, *args, **kwargs)
        finally:
            del moving.is_inside

    private.extend_moves(move)
    private.extend(call=call, engine=engine, backward=backward)
