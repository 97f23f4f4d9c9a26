"""A module that keeps to a memory budget, inside a loop that stays as it is.

The module gets one attribute of plain data, so its copies and pickles need nothing of memfit. The
work is done by a few of torch's functions, which the first `wrap` in a process extends.
"""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.driver.attempt import Attempt
from memfit.autoscale.driver.open_step import OpenStep, alone, inside, step_for, thread
from memfit.autoscale.driver.plan_cache import PlanCache
from memfit.autoscale.driver.runner import Runner
from memfit.autoscale.plan import Plan
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.batch import map_tensors
from memfit.autoscale.state.commit import commit
from memfit.autoscale.state.precision import autocast_dtype
from memfit.autoscale.state.resident import Resident
from memfit.autoscale.state.step import Step, device_of, own_loss

M = TypeVar("M", bound=nn.Module)

log = logging.getLogger("memfit")

_KEY = "_memory_budget"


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
    """Make every step of the module keep to a budget, in place, and return the module.

    A step runs from a call of the module, or of a part of it, to the end of the next `backward()`.
    Its outputs, gradients and buffers stay those of the whole batch in one pass, up to rounding.
    The arguments are those of `Autoscaler`.
    """
    options = dict(micro_batch=micro_batch, bands=bands, checkpointing=checkpointing)
    _Settings(options | {"budget": budget, "offload": offload}).attach(_innermost(model), optimizer)
    return model


def unwrap(model: M) -> M:
    """Take the budget off the module and all its parts again, and return it."""
    with alone():
        for module in _innermost(model).modules():
            vars(module).pop(_KEY, None)
    return model


def plan_of(model: nn.Module) -> Plan | None:
    """Return the plan of a wrapped module's latest step or prediction, or None before the first."""
    settings = vars(_innermost(model)).get(_KEY)
    if settings is None:
        raise ValueError(f"This {type(model).__name__} has not been given to memfit.wrap.")
    return settings.training.latest if isinstance(settings, _Settings) and settings.root() else None


def _innermost(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    inner = private.uncompiled(model)
    return _innermost(inner.module) if isinstance(inner, DistributedDataParallel) else inner


class _Settings(dict[str, Any]):
    """A module's arguments to `wrap`, with its plans. A copy or a pickle is a plain dict.

    Only a module that is sent to another process takes memfit along, so that it keeps its budget.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.root: Callable[[], nn.Module | None] = lambda: None
        _extend_torch()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)

    def attach(self, root: nn.Module, optimizer: Any = None) -> "_Settings":
        budget, resident = Budget.parse(self["budget"]), Resident(optimizer)
        options = Options(**{key: value for key, value in self.items() if key != "budget"})
        for_predicting = Options(None, "auto", options.offload, bands=options.bands)
        self.training = Runner(PlanCache(budget, options), resident)
        self.predicting = Runner(PlanCache(budget, for_predicting), resident)
        self.root, self.lock = weakref.ref(root), threading.RLock()
        for module in root.modules():
            vars(module)[_KEY] = self
        return self


@dataclass(frozen=True)
class _CallStep(Step):
    """Its inputs are a call's positional and named arguments."""

    call: Callable[..., Any] = nn.Module.forward

    def forward(self, inputs: Any) -> Any:
        with self._autocast(self.autocast):
            return self.call(*inputs[0], **inputs[1])

    def predict(self, inputs: Any, home: torch.device) -> Any:
        return self.forward(inputs)


@cache
def _extend_torch() -> None:
    within_budget = torch.compiler.disable(_call)

    def call(plain: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _KEY in module.__dict__ and not thread.is_inside:
            return within_budget(partial(plain, module), module, args, kwargs)
        return plain(module, *args, **kwargs)

    def engine(plain: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        step = step_for(args[0])
        return step.backward(plain, *args, **options) if step else plain(*args, **options)

    def backward(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(*args, **kwargs)
        finally:  # A function mode cannot take itself off, since the engine runs in its handler.
            if thread.step and thread.step.is_closed:
                thread.step.close()

    private.extend(call=call, engine=engine, backward=backward)
    ForkingPickler.register(_Settings, lambda settings: (_Settings, (dict(settings),)))


def _call(plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if private.is_tracing([*args, *kwargs.values()]):
        return plain(*args, **kwargs)
    settings = vars(module)[_KEY]
    if not (isinstance(settings, _Settings) and settings.root()):  # The module is a copy.
        settings = _Settings(settings).attach(module)
    root, inputs, trains = settings.root() or module, (args, kwargs), torch.is_grad_enabled()
    if thread.step and (thread.step.is_closed or thread.step.is_over(module)):
        thread.step.close()
    step = None if thread.step is None or thread.step.is_closed else thread.step
    device = device_of(root, inputs)
    cast, loss_fn = autocast_dtype(None, device), own_loss if trains else None
    described = _CallStep(root, loss_fn, device, cast, False, part=id(module), call=plain)
    if cause := _why_eager(module, described):
        settings.training.note_eager(cause)
        with inside():
            return plain(*args, **kwargs)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return _call(plain, module, *map_tensors(_writable, inputs))
    if step:
        return step.join(settings.training, partial(plain, *args, **kwargs), inputs)
    if trains:
        return OpenStep(settings.training, Attempt(described, inputs, None), module).begin()
    with inside(), settings.lock, torch.autocast(device.type, enabled=False):
        with closing(Attempt(described, inputs, None)) as attempt:
            outcome, settings.training.latest = settings.predicting.run(attempt, 1.0)
        commit(outcome)
    return outcome.result


def _why_eager(module: nn.Module, step: Step) -> str | None:
    if private.is_transformed():
        return "it is called under a transform of torch.func, or in forward mode"
    if private.is_a_replica(module):
        return "it is a replica of nn.DataParallel's. Use torchrun, or CUDA_VISIBLE_DEVICES=0"
    if private.is_recomputing():
        return "a checkpoint round it is recomputing it"
    return "it has lazy layers" if any(map(is_lazy, step.weights)) else None


def _writable(tensor: Tensor) -> Tensor:
    """Recording leaves inference mode, outside which its tensors cannot be changed in place."""
    if not (tensor.is_inference() and type(tensor) is Tensor and tensor.layout == torch.strided):
        return tensor
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), *place)


_refuse_a_replica = None
"""Such a pickle names this too."""


class _Forward:
    """The first release stored one of these in a module that was pickled whole."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, own, plans = state["_module"], state["_own"], state["training"]._plans
        options = {k: v for k, v in vars(plans.options).items() if k != "exact"}
        self._module, self._own = module, own
        self._settings = options | {"budget": str(plans.budget)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """At its first call the module becomes what `wrap` makes of it today."""
        module = self._module
        for name in ("forward", "_replicate_for_data_parallel"):
            vars(module).pop(name, None)
        vars(module).update({"forward": self._own} if self._own else {})
        _Settings(self._settings).attach(module)
        return _call(module.forward, module, args, kwargs)
