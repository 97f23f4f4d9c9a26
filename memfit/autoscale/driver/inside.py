"""Marks the code that memfit runs itself, in which a module with a budget is a plain one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


def is_inside() -> bool:
    return getattr(_thread, "is_inside", False)


@contextmanager
def inside() -> Iterator[None]:
    before, _thread.is_inside = is_inside(), True
    try:
        yield
    finally:
        _thread.is_inside = before
