"""Keeps schedules from one run to the next, so that the search need not be repeated."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from operator import attrgetter
from typing import Any, Protocol

from memfit.autoscale.schedule.actions import Action, ActionTable
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.schedule import Schedule

FORMAT = 1


class Cache(Protocol):
    def get(self, key: str) -> Any: ...

    def put(self, key: str, content: Any) -> None: ...


_cache: ContextVar[Cache | None] = ContextVar("cache", default=None)
_numbers_of = attrgetter(*(item.name for item in fields(Action) if item.name != "node"))


@contextmanager
def schedules_kept_in(cache: Cache) -> Iterator[None]:
    token = _cache.set(cache)
    try:
        yield
    finally:
        _cache.reset(token)


class StoredSchedule:
    """For one search, which starts from `table`."""

    def __init__(self, table: ActionTable, options: Options, limit: float | None) -> None:
        # A schedule does not hold the sizes of chunks, which a search changes in the table.
        self._cache = None if any(action.chunk for action in table.actions) else _cache.get()
        self._key = "" if self._cache is None else f"{_digest(table)} {options} {limit}"

    def load(self, tables: Iterable[ActionTable]) -> Schedule | None:
        """Only onto the very table that it was found for. Its costs are worked out again."""
        stored = None if self._cache is None else self._cache.get(self._key)
        if not stored:
            return None
        for table in tables:
            if _digest(table) == stored["table"]:
                schedule = Schedule(table, table.batch)
                schedule.adopt(map(tuple, stored["runs"]), stored["micro"])
                return schedule if schedule.peak == stored["peak"] else None
        return None

    def save(self, schedule: Schedule) -> None:
        if self._cache is not None:
            content = {"table": _digest(schedule.table), "peak": schedule.peak}
            self._cache.put(self._key, content | {"runs": schedule.runs(), "micro": schedule.micro})


def _digest(table: ActionTable) -> str:
    """Of all that a schedule's soundness and costs depend on."""
    values = table.size, table.in_pieces, table.outputs
    stages = table.batch, table.loops, table.partition.banding, table.hardware
    text = repr((values, stages, list(map(_numbers_of, table.actions))))
    return hashlib.sha256(text.encode()).hexdigest()
