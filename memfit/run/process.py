"""Gives all the modules of a process one budget, and stores nothing in any of them."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.driver.calls import Call, intercept_calls
from memfit.autoscale.driver.open_step import step_for, thread
from memfit.autoscale.driver.tails import CallsWithTails
from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import Plan
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.step import Step
from memfit.run.compiled import CompiledFunctions
from memfit.run.inventory import Inventory

Send = Callable[..., None]
"""It tells the launcher of an event, given its name and its details."""


class _Thread(threading.local):
    module: nn.Module | None = None
    """This is the outermost module whose call is under way."""


class Process(CallsWithTails):
    """The outermost call of any module with weights opens a step, or is a prediction."""

    def __init__(self, budget: str, offload: bool, send: Send) -> None:
        self._inventory, self._send, self._thread = Inventory(), send, _Thread()
        super().__init__(Budget.parse(budget), Options(None, "auto", offload), self._inventory)
        self._offloads_beyond = Budget.parse(budget) if offload else None
        self._compiled = CompiledFunctions(self._report)
        self._loops = WeakIdKeyDictionary()
        """These modules take a whole step in their call, so their parts get the budget."""
        self._sent: set[int] = set()
        """A plan is sent whole only once, since a run may use it a million times."""

    def take_over(self) -> None:
        intercept_calls(self._gate, lambda module: self._offloads_beyond)
        private.extend_engine(self._engine)
        self._inventory.watch()
        self._compiled.watch()
        log = logging.getLogger("memfit")  # Its messages stay out of the tool's own logs.
        log.addHandler(_Relay(self._send))
        log.setLevel(logging.WARNING)
        log.propagate = False

    def _gate(self, plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        function, inputs = partial(plain, module), (args, kwargs)
        if torch.compiler.is_compiling() or private.is_tracing([*args, *kwargs.values()]):
            return function(*args, **kwargs)
        weights = tuple(map(id, module.parameters()))
        inner = private.uncompiled(module)
        is_a_wrapper = isinstance(inner, DistributedDataParallel | nn.DataParallel)
        if not weights or is_a_wrapper or module in self._loops:
            if inner is module:
                return function(*args, **kwargs)
            return self._compiled.call(module, function, args, kwargs)
        # A slice of an `nn.Sequential` is a new module each time, and must find its plans again.
        call = Call(function, inputs, module, module, hash((type(inner), weights)))
        outer, self._thread.module = self._thread.module, module
        try:
            with self._refusals_sent():
                return self.make(call)
        finally:
            self._thread.module = outer
            if thread.step:
                self._compiled.note(thread.step.described, thread.step.entry)

    def _engine(self, plain: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        step, module = step_for(args[0]), self._thread.module
        if private.running_autograd_node() is None and not step:
            if module is None:
                self._send("backward")
            elif options["accumulate_grad"]:  # As Lightning's manual optimisation does under DDP.
                self._loops[module] = True
        with self._refusals_sent():
            results = plain(*args, **options)
        if step and step.plan:
            self._report(step.described, step.plan)
        return results

    def _report(self, step: Step, plan: Plan) -> None:
        if step.loss_fn is None and (entry := self.predicting.latest_entry):
            self._compiled.note(step, entry)
        model = type(private.uncompiled(step.model)).__name__
        kind = "prediction" if step.loss_fn is None else "step"
        if (key := hash((model, kind, plan))) not in self._sent:
            self._send("plan", key=key, model=model, kind=kind, plan=plan.as_dict())
            self._sent.add(key)
        self._send("call", key=key)

    @contextmanager
    def _refusals_sent(self) -> Iterator[None]:
        """A tool may catch the error, or bury it under a long traceback."""
        try:
            yield
        except BudgetError as error:
            self._send("refusal", text=str(error), minimum_bytes=error.minimum_bytes)
            raise


class _Relay(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("warning", text=record.getMessage())
