"""Finds the attributes and globals that a piece of Python code may have read."""

import gc
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from memfit.autoscale.device.torch_private import MODULE_FIELDS

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORKS = tuple(
    os.path.dirname(file) + os.sep
    for file in (torch.__file__, np.__file__, os.path.dirname(__file__))
)
_COMPUTED_ACCESS = {"getattr", "vars", "__dict__", "attrgetter"}


@cache
def is_users_file(path: str) -> bool:
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    return not (standard or path.startswith((*_FRAMEWORKS, "<frozen")))


class Reads:
    """The names in the bytecode of every function that ran: a superset of those it read."""

    def __init__(self) -> None:
        self.names = set(MODULE_FIELDS)
        self.globals: list[tuple[dict[str, Any], tuple[str, ...]]] = []
        self.computed = False
        """Whether the user's code may also have read attributes by computed names."""
        self._seen: set[CodeType] = set()

    @contextmanager
    def observed(
        self, on_globals: Callable[[dict[str, Any], tuple[str, ...]], None]
    ) -> Iterator[None]:
        """`on_globals` gets the globals of each of the user's functions before it first runs."""

        def on_call(frame: FrameType, event: str, arg: Any) -> None:
            code = frame.f_code
            if code in self._seen:
                return
            self._seen.add(code)
            self.names.update(code.co_names)
            if is_users_file(code.co_filename) and code.co_name != "<module>":
                self.computed |= not _COMPUTED_ACCESS.isdisjoint(code.co_names)
                self.globals.append((frame.f_globals, code.co_names))
                on_globals(frame.f_globals, code.co_names)

        collecting = gc.isenabled()
        gc.disable()  # A collection runs callbacks and finalisers that are no part of the step.
        try:
            with _tracer(on_call):
                yield
        finally:
            if collecting:
                gc.enable()


@contextmanager
def _tracer(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def unobserved() -> Any:
    """For our own work in the middle of observed code."""
    return _tracer(None)
