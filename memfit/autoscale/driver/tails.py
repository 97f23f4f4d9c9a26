"""Keeps what follows a prediction, such as resizing and scoring, within the budget too."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from memfit.autoscale.capture.shadow import Shadow
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.driver.attempt import Attempt
from memfit.autoscale.driver.calls import BudgetedCalls, Call
from memfit.autoscale.driver.deferred import Deferred, is_worth_deferring
from memfit.autoscale.driver.inside import is_inside
from memfit.autoscale.driver.open_step import thread
from memfit.autoscale.driver.recording import LARGE
from memfit.autoscale.state.batch import tensors_in


class _Tail(TorchFunctionMode):
    """It is on from a prediction to the next call of a model.

    It hands calls on deferred results to their tape, and plans a resize that would be large.
    """

    def __init__(self, calls: "CallsWithTails", large_bytes: float) -> None:
        super().__init__()
        self._calls, self._large_bytes = weakref.ref(calls), large_bytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or is_inside() or _asks_for_a_fact(func):
            return func(*args, **kwargs)
        deferred = _has_shadows([*args, *kwargs.values()]) and Deferred.behind((args, kwargs))
        if deferred and _is_inference(args, kwargs):
            return deferred.join(func, (args, kwargs))
        resizes = func is F.interpolate and _is_inference(args, kwargs)
        calls = self._calls() if resizes else None  # A model that has gone has no budget to keep.
        if calls and _resized_bytes(*args, **kwargs) > self._large_bytes:
            return calls.make_resize(args, kwargs)
        return func(*args, **kwargs)


class _Thread(threading.local):
    deferred: Sequence[Deferred] = ()
    """These have come since the latest call of a model."""


_thread = _Thread()


class CallsWithTails(BudgetedCalls):
    """Its predictions may be deferred, and are followed by a `_Tail`."""

    def make(self, call: Call) -> Any:
        trains = torch.is_grad_enabled()
        end_tail(spared := None if trains or thread.step else Deferred.behind(call.inputs))
        result = spared.join(call.function, call.inputs) if spared else super().make(call)
        entry = self.predicting.latest_entry
        if entry and not (trains or thread.step or private.is_transformed()):
            private.add_mode(_Tail(self, LARGE * entry.room), beneath=True)
        return result

    def make_resize(self, args: Any, kwargs: dict[str, Any]) -> Any:
        resize = nn.Upsample()
        with torch.no_grad():
            return super().make(Call(F.interpolate, (args, kwargs), resize, resize, id(F)))

    def _predicted(self, attempt: Attempt) -> Any:
        with ExitStack() as stack:
            stack.callback(attempt.close)
            if done := self.predicting.run_unless(is_worth_deferring, attempt):
                return self._committed(attempt.step, *done)
            stack.pop_all()
        assert attempt.recording is not None
        result, step = attempt.recording.run.drop_results(), attempt.step
        deferred = Deferred(self.predicting, attempt, lambda plan: self._report(step, plan))
        _thread.deferred = [*_thread.deferred, deferred]
        return result


def end_tail(spared: Deferred | None = None) -> None:
    """Take the mode off, and compute the small results that the loop has not read."""
    # Autograd puts back a mode that was taken off during a backward pass, so look at the stack.
    private.remove_modes(*private.function_modes(_Tail))
    waiting, _thread.deferred = _thread.deferred, [spared] if spared else ()
    for deferred in waiting:
        if deferred is not spared:
            deferred.settle()


def _forget_in_a_fork() -> None:
    _thread.deferred = ()
    end_tail()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_a_fork)


def _has_shadows(args: Sequence[Any]) -> bool:
    lists = (arg for arg in args if isinstance(arg, list | tuple))
    return any(isinstance(arg, Shadow) for arg in args) or any(map(_has_shadows, lists))


def _asks_for_a_fact(func: Callable[..., Any]) -> bool:
    """A shadow answers these by itself."""
    return getattr(func, "__name__", None) in ("__get__", "size", "dim", "numel")


def _is_inference(args: Any, kwargs: dict[str, Any]) -> bool:
    needs_gradient = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
    is_special = private.is_transformed() or private.is_tracing(args)
    return not (is_special or (needs_gradient and torch.is_grad_enabled()))


def _resized_bytes(input: Tensor, size: Any = None, scale_factor: Any = None, **more: Any) -> float:
    """The parameters are those of `F.interpolate`, which names all but the first."""
    axes, given = input.ndim - 2, size if scale_factor is None else scale_factor
    product = math.prod(given) if isinstance(given, Sequence) else (given or 0) ** axes
    places = product if scale_factor is None else product * math.prod(input.shape[2:])
    return float(places * math.prod(input.shape[:2]) * input.element_size())
