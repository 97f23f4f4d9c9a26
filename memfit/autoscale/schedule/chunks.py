"""Sizes the chunks of the operators that work through their rows a few at a time, as LSTMs do."""

from dataclasses import replace

from memfit.autoscale.schedule.actions import Stages, Task
from memfit.autoscale.schedule.schedule import Schedule

_NARROWING = 16


def narrow_chunks(stages: Stages) -> None:
    """For the smallest plan. Still narrower ones would save little, and take very long."""
    for task in stages.tasks:
        if task.chunk:
            _resize(stages, task, max(1, task.chunk // _NARROWING))


def widen_chunks(schedule: Schedule, limit: float) -> None:
    """Make them as wide as the limit allows, and tell the operators."""
    stages = schedule.stages
    for index, task in enumerate(stages.tasks):
        if not (task.chunk and task.node):
            continue
        places = [stage for stage, tasks in enumerate(schedule.tasks_at) if index in tasks]
        samples = max((schedule.micro[stage] for stage in places), default=0)
        fitting = task.chunk
        too_many = task.node.args["h"].shape[1] * samples // stages.batch + 1
        while too_many - fitting > 1:
            _resize(stages, task, (fitting + too_many) // 2)
            schedule.refresh(places)
            if schedule.memory[places].max() <= limit:
                fitting = task.chunk
            else:
                too_many = task.chunk
        _resize(stages, task, fitting)
        schedule.refresh(places)
        task.node.args["chunk"] = fitting


def _resize(stages: Stages, task: Task, rows: int) -> None:
    assert task.node is not None
    before, after = (
        stages.hardware.workspace(replace(task.node, args=task.node.args | {"chunk": count}))[1]
        for count in (task.chunk, rows)
    )
    task.chunk = rows
    task.fixed_workspace += after - before
