"""Sizes the chunks of the operators that work through their rows a few at a time, as LSTMs do."""

from collections.abc import Iterable
from dataclasses import replace

from memfit.autoscale.ops import cost
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.schedule.actions import Action, ActionTable
from memfit.autoscale.schedule.schedule import Schedule

_NARROWING = 16


def chunks_of(table: ActionTable) -> list[int]:
    return [action.chunk for action in table.actions if action.chunk]


def set_chunks(table: ActionTable, chunks: Iterable[int]) -> None:
    for action, rows in zip([a for a in table.actions if a.chunk], chunks, strict=True):
        _resize(table, action, rows)


def narrow_chunks(table: ActionTable) -> None:
    """Prepare for the smallest plan. Still narrower chunks would save little and take very long."""
    set_chunks(table, [max(1, rows // _NARROWING) for rows in chunks_of(table)])


def widen_chunks(schedule: Schedule, limit: float) -> None:
    """Make each chunk as wide as the limit allows."""
    table = schedule.table
    for index, action in enumerate(table.actions):
        if not (action.chunk and action.node and (rows := spec_of(action.node).chunked_rows)):
            continue
        places = [stage for stage, actions in enumerate(schedule.actions_at) if index in actions]
        samples = max((schedule.micro[stage] for stage in places), default=0)
        fitting = action.chunk
        too_many = rows(action.node) * samples // table.batch + 1
        while too_many - fitting > 1:
            _resize(table, action, (fitting + too_many) // 2)
            schedule.refresh(places)
            if schedule.memory[places].max() <= limit:
                fitting = action.chunk
            else:
                too_many = action.chunk
        _resize(table, action, fitting)
        schedule.refresh(places)


def _resize(table: ActionTable, action: Action, rows: int) -> None:
    assert action.node is not None
    for count, sign in ((action.chunk, -1), (rows, 1)):
        node = replace(action.node, args=action.node.args | {"chunk": count})
        action.fixed_workspace += sign * cost.workspace(node, table.hardware)[1]
    action.chunk = rows
