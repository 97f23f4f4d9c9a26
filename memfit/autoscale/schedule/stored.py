"""Keeps schedules on disk, so that a second run need not repeat the first one's search."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from operator import attrgetter
from typing import Any, Protocol

from memfit.autoscale.schedule.actions import Action, ActionTable
from memfit.autoscale.schedule.known import Sketch
from memfit.autoscale.schedule.options import Options

FORMAT = 3


class Cache(Protocol):
    def get(self, key: str) -> Any: ...

    def put(self, key: str, content: Any) -> None: ...


_cache: ContextVar[Cache | None] = ContextVar("cache", default=None)
_fields_of = attrgetter(*(item.name for item in fields(Action) if item.name != "node"))


@contextmanager
def schedules_kept_in(cache: Cache) -> Iterator[None]:
    token = _cache.set(cache)
    try:
        yield
    finally:
        _cache.reset(token)


class StoredSketch:
    """The stored result of one search, which has exactly these sizes, costs, options and limit."""

    def __init__(self, table: ActionTable, options: Options, limit: float | None) -> None:
        self._cache, self._key = _cache.get(), ""
        if self._cache is not None:
            costs = (
                table.size,
                table.transfers,
                table.hardware,
                list(map(_fields_of, table.actions)),
            )
            text = repr((table.structure, table.batch, table.partition.banding, costs))
            self._key = f"{hashlib.sha256(text.encode()).hexdigest()} {options} {limit}"

    def load(self) -> Sketch | None:
        stored = None if self._cache is None else self._cache.get(self._key)
        return Sketch(**stored) if stored else None

    def save(self, sketch: Sketch) -> None:
        if self._cache is not None:
            self._cache.put(self._key, vars(sketch))
