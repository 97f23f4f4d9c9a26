"""A module that keeps to a memory budget, inside a loop that stays as it is."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.driver.attempt import Attempt
from memfit.autoscale.driver.plan_cache import PlanCache
from memfit.autoscale.driver.recorded_step import RecordedCall
from memfit.autoscale.driver.runner import Runner
from memfit.autoscale.plan import Plan
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.commit import commit
from memfit.autoscale.state.precision import autocast_dtype
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.step import Outcome, Step, device_of, own_loss

M = TypeVar("M", bound=nn.Module)


def wrap(
    model: M,
    *,
    budget: int | float | str = "auto",
    micro_batch: int | None = None,
    bands: int | None = None,
    checkpointing: bool | Literal["auto"] = "auto",
    offload: bool = True,
    optimizer: torch.optim.Optimizer | None = None,
) -> M:
    """Make the module's forward and backward passes keep to a budget, in place, and return it.

    Its outputs, gradients and buffers stay those of the whole batch in one pass, up to rounding.
    The arguments are those of `Autoscaler`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    module = _innermost(model)
    options = Options(micro_batch, checkpointing, offload, bands=bands)
    forward = _forward_of(module) or _Forward(module)
    forward.configure(Budget.parse(budget), options, optimizer)
    if not _forward_of(module):
        vars(module).update(forward=forward, _replicate_for_data_parallel=_refuse_a_replica)
    return model


def plan_of(model: nn.Module) -> Plan | None:
    """That of a wrapped module's latest step or prediction, or None before the first."""
    forward = _forward_of(_innermost(model))
    if forward is None:
        raise ValueError(f"This {type(model).__name__} has not been given to memfit.wrap.")
    return forward.plan


def _refuse_a_replica() -> NoReturn:
    raise RuntimeError(
        "nn.DataParallel cannot run a module that was given to memfit.wrap, since its replicas "
        "would all use the first GPU's weights. Start one process for each GPU with torchrun, or "
        "keep to one GPU with CUDA_VISIBLE_DEVICES=0. The Hugging Face Trainer needs the same."
    )


def _innermost(model: nn.Module) -> nn.Module:
    inner = private.uncompiled(model)
    return _innermost(inner.module) if isinstance(inner, DistributedDataParallel) else inner


def _forward_of(module: nn.Module) -> "_Forward | None":
    """Frameworks put their own wrappers round it."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, _Forward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


@dataclass(frozen=True)
class _CallStep(Step):
    """Its inputs are a call's positional and named arguments."""

    call: Callable[..., Any] = nn.Module.forward

    @property
    def fetches(self) -> bool:
        return False

    def forward(self, inputs: Any) -> Any:
        with self._autocast(self.autocast):
            return self.call(*inputs[0], **inputs[1])

    def predict(self, inputs: Any, home: torch.device) -> Any:
        return self.forward(inputs)


class _Forward:
    """Stands in the module's `forward`, and shows its signature."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._own = module, vars(module).get("forward")
        self.plan: Plan | None = None
        self._latest: Callable[[], _Call | None] | None = None

    def configure(self, budget: Budget, options: Options, optimizer: Any) -> None:
        resident = Resident(optimizer, expects_gradients=False)  # If they stay, it plans again.
        self.training = Runner(PlanCache(budget, options), resident)
        for_predicting = Options(None, "auto", options.offload, bands=options.bands)
        self._predicting = Runner(PlanCache(budget, for_predicting), resident)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self._module
        return self._own or type(module).forward.__get__(module)  # type: ignore[no-any-return]

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            return self.__wrapped__(*args, **kwargs)
        return torch.compiler.disable(self._call)(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, inputs, trains = self._module, (args, kwargs), torch.is_grad_enabled()
        device = device_of(module, inputs)
        loss_fn, cast = own_loss if trains else None, autocast_dtype(None, device)
        step = _CallStep(module, loss_fn, device, cast, False, call=self.__wrapped__)
        if (
            private.is_under_a_mode(Recorder)
            or private.is_faking()
            or any(map(is_lazy, step.weights))
        ):
            return step.call(*args, **kwargs)
        if self._latest and (earlier := self._latest()):
            earlier.make_room()
        with torch.autocast(device.type, enabled=False):
            if not trains:
                return self._predict(step, inputs)
            call = _Call(self, Attempt(step, inputs, None))
            output, plain = call.forward()
        if plain is None:
            self._latest = weakref.ref(call)
        else:
            self.plan = plain
        return output

    def _predict(self, step: Step, inputs: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            with closing(Attempt(step, inputs, None)) as attempt:
                outcome, self.plan = self._predicting.run(attempt, 1.0)
            commit(outcome, {})
        return outcome.result


class _Call:
    """One forward pass, for as long as the user's autograd graph holds on to it."""

    def __init__(self, owner: _Forward, attempt: Attempt) -> None:
        self._owner, self._runner, self._attempt = owner, owner.training, attempt
        self._close = weakref.finalize(self, _closed, attempt)

    def forward(self) -> tuple[Any, Plan | None]:
        output, plain = self._runner.begin(self._attempt, partial(_attach, self))
        recorded = self._attempt.recorded
        if isinstance(recorded, RecordedCall) and not recorded.run.sources:
            recorded.backward([])
            self._complete()
        return output, plain

    def make_room(self) -> None:
        """For another call. This one's backward pass will then compute from its inputs."""
        if self._attempt.recorded:
            self._attempt.recorded.stop()

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        recorded = self._attempt.recorded
        if not isinstance(recorded, RecordedCall):
            raise RuntimeError(
                "Trying to backward through a wrapped module a second time. Specify "
                "retain_graph=True in the first backward pass."
            )
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A wrapped module has no second derivative, which create_graph=True asks for. Take "
                "that gradient inside the module's forward, or use memfit.Autoscaler."
            )
        keeps = private.keeps_graph()
        recorded.backward(gradients)
        found = recorded.run.by_source(self._complete())
        if not keeps:
            self._close()
        return found

    def _complete(self) -> Outcome:
        with torch.autocast(self._attempt.step.device.type, enabled=False):
            outcome, self._owner.plan = self._runner.complete(self._attempt)
        commit(Outcome(None, writes=outcome.writes), {})
        return outcome


def _closed(attempt: Attempt) -> None:
    if attempt.recorded:
        attempt.recorded.stop()
    attempt.close()
    attempt.inputs = None


def _attach(call: _Call, values: list[Tensor], sources: list[Tensor]) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _Staged.apply(call, values, *sources)
    return results


class _Staged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, values: list[Tensor], *sources: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call = call
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *ctx.call.backward(gradients)
