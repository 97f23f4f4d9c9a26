"""Lets a compiled function that calls models stay compiled, once its steps are known to fit.

Nothing inside compiled code can be intercepted, so the choice is made before each call of it.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from memfit.autoscale.capture.shadow_run import Uncompiled
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.driver.inside import inside, is_inside
from memfit.autoscale.driver.open_step import thread
from memfit.autoscale.driver.plan_cache import Entry
from memfit.autoscale.driver.tails import end_tail
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import sizes_of
from memfit.autoscale.state.step import Step

_Steps = dict[int, tuple[Step, Entry]]


class _Thread(threading.local):
    steps: _Steps | None = None
    """The function that is running uncompiled has begun or joined these."""


class CompiledFunctions:
    def __init__(self, report: Callable[[Step, Plan], None]) -> None:
        self._report, self._thread = report, _Thread()
        self._seen = WeakIdKeyDictionary()
        """For each function and each size of its arguments, this has its steps."""

    def watch(self) -> None:
        private.put_in_front(torch, "compile", self._compile)

    def note(self, step: Step, entry: Entry) -> None:
        if self._thread.steps is not None:
            self._thread.steps[id(entry)] = step, entry

    def call(self, owner: Any, compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        known = self._seen.setdefault(owner, {})
        key = torch.is_grad_enabled(), sizes_of((args, kwargs))
        steps: _Steps | None = known.get(key)
        is_recording = thread.step and not thread.step.is_closed and thread.step.is_recording
        if steps is not None and not is_recording and all(e.is_eager for _, e in steps.values()):
            if steps:
                end_tail()
            for step, entry in steps.values():
                assert entry.choice is not None
                self._report(step, entry.choice.plan)
            with inside():
                return compiled(*args, **kwargs)
        outer, self._thread.steps = self._thread.steps, {}
        try:
            with Uncompiled():
                result = compiled(*args, **kwargs)
            known[key] = self._thread.steps
        finally:
            self._thread.steps = outer if outer is None else outer | self._thread.steps
        return result

    def _compile(self, plain: Callable[..., Any], /, model: Any = None, **options: Any) -> Any:
        if model is None:
            return lambda model: self._compile(plain, model, **options)
        compiled = plain(model, **options)
        if isinstance(compiled, nn.Module | type):  # A module's call is intercepted anyway.
            return compiled

        @wraps(compiled)
        def gated(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or is_inside():
                return compiled(*args, **kwargs)
            return self.call(compiled, compiled, args, kwargs)

        return gated
