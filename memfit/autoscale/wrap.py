"""A module that keeps to a memory budget, inside a loop that stays as it is.

The module gets one attribute of plain data, so its copies and pickles need nothing of memfit. The
work is done by a few of torch's functions, which the first `wrap` in a process extends.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.device.host_tensor import is_offloaded
from memfit.autoscale.driver.calls import Call, intercept_calls
from memfit.autoscale.driver.inside import is_inside
from memfit.autoscale.driver.open_step import alone
from memfit.autoscale.driver.tails import CallsWithTails, end_tail
from memfit.autoscale.plan import Plan
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.placement import move
from memfit.autoscale.state.resident import Resident

M = TypeVar("M", bound=nn.Module)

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
    """Take the budget off the module, bring its weights back to the device, and return it."""
    end_tail()
    with alone():
        for module in _innermost(model).modules():
            vars(module).pop(_KEY, None)
        if weights := list[torch.Tensor](filter(is_offloaded, model.parameters())):
            (resident := Resident(None)).find_optimizers(weights)
            for weight in weights:
                move(weight, resident)
    return model


def plan_of(model: nn.Module) -> Plan | None:
    """Return the plan of a wrapped module's latest step or prediction, or None before the first."""
    settings = vars(_innermost(model)).get(_KEY)
    if settings is None:
        raise ValueError(f"This {type(model).__name__} has not been given to memfit.wrap.")
    is_attached = isinstance(settings, _Settings) and settings.root()
    return settings.calls.training.latest if is_attached else None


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
        self.calls, self.root = CallsWithTails(budget, options, resident), weakref.ref(root)
        for module in root.modules():
            vars(module)[_KEY] = self
        return self


@cache
def _extend_torch() -> None:
    within_budget = torch.compiler.disable(_call)

    def gate(plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _KEY in module.__dict__:
            return within_budget(partial(plain, module), module, args, kwargs)
        return plain(module, *args, **kwargs)

    def budget_of(module: nn.Module) -> Budget | None:
        settings = vars(module).get(_KEY)
        return Budget.parse(settings["budget"]) if settings and settings["offload"] else None

    intercept_calls(gate, budget_of)
    ForkingPickler.register(_Settings, lambda settings: (_Settings, (dict(settings),)))


def _call(plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if is_inside() or private.is_tracing([*args, *kwargs.values()]):
        return plain(*args, **kwargs)
    settings = vars(module)[_KEY]
    if not (isinstance(settings, _Settings) and settings.root()):  # The module is a copy.
        settings = _Settings(settings).attach(module)
    call = Call(plain, (args, kwargs), module, settings.root() or module, id(module))
    return settings.calls.make(call)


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
