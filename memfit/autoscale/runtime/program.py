"""Turns a schedule into instructions, and runs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from memfit.autoscale.ir.graph import Node, Value, values_in
from memfit.autoscale.ops.kernels import unambiguous
from memfit.autoscale.ops.reductions import Pool, narrow
from memfit.autoscale.runtime.pieces import Kept, Offloaded
from memfit.autoscale.runtime.stores import Store
from memfit.autoscale.schedule.actions import Kind, is_derived
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.state.shard import Share


@dataclass(slots=True)
class _Frame:
    """The state of one run."""

    tensors: dict[Value, Tensor]
    store: Store
    batch: int
    offset: int
    """Where this process's samples begin in the batch. `start` and `stop` count from there."""
    count: int
    kept: dict[Value, Kept] = field(default_factory=dict)
    offloaded: dict[Value, Offloaded] = field(default_factory=dict)
    pools: dict[Value, Pool] = field(default_factory=dict)
    start: int = 0
    stop: int = 0


@dataclass(slots=True)
class _Instruction:
    run: Callable[[_Frame], None]
    reads: list[Value]
    writes: list[Value]
    frees: list[Value] = field(default_factory=list)


@dataclass
class _Stage:
    micro_batch: int
    before: list[_Instruction] = field(default_factory=list)
    """Views of whole values, which all micro-batches share."""
    body: list[_Instruction] = field(default_factory=list)
    frees: list[Value] = field(default_factory=list)
    last_loads: list[Value] = field(default_factory=list)


class Program:
    def __init__(self, schedule: Schedule, outputs: list[Value], batch: int) -> None:
        self._batch = batch
        last = len(schedule.micro) - 1
        builders = [_Builder(schedule, stage) for stage in range(last + 1)]
        self._stages = [builder.build() for builder in builders[:last] if builder.has_work]
        self._stages.append(builders[last].derive(outputs))
        self.calls = sum(
            len(stage.before) + len(stage.body) * -(-schedule.stages.batch // stage.micro_batch)
            for stage in self._stages
        )

    def run(
        self, inputs: dict[Value, Tensor], store: Store, share: Share | None
    ) -> dict[Value, Tensor]:
        """Returns the inputs and the outputs. An input that is only cut may be the share alone."""
        offset, count = (share.start, share.count) if share else (0, self._batch)
        frame = _Frame(dict(inputs), store, self._batch, offset, count)
        tensors = frame.tensors
        for stage in self._stages:
            for instruction in stage.before:
                instruction.run(frame)
            for start in range(0, count, stage.micro_batch):
                frame.start, frame.stop = start, min(start + stage.micro_batch, count)
                for instruction in stage.body:
                    instruction.run(frame)
                    for value in instruction.frees:
                        del tensors[value]
            store.flush()
            for value in stage.frees:
                del tensors[value]
            for value in stage.last_loads:
                del frame.offloaded[value]
            if share and frame.pools:
                team = share.team
                team.add_up([pool.summand(team.rank, team.size) for pool in frame.pools.values()])
            for value in list(frame.pools):
                tensors[value] = frame.pools.pop(value).result()
        return tensors


class _Builder:
    def __init__(self, schedule: Schedule, index: int) -> None:
        self._schedule, self._stages, self._index = schedule, schedule.stages, index
        self._stage = _Stage(schedule.micro[index])
        self._looping = schedule.stages.split[index]
        self._tasks = [schedule.stages.tasks[task] for task in sorted(schedule.tasks_at[index])]
        self._present: set[Value] = set()
        self._leaves = {
            self._value(v): schedule.touches[v][index].leaves
            for task in self._tasks
            for v in task.inputs + task.outputs
            if schedule.stages.values[v] is not None
        }
        self.has_work = bool(self._tasks)

    def _value(self, index: int) -> Value:
        value = self._stages.values[index]
        assert value is not None
        return value

    def derive(self, outputs: Iterable[Value]) -> _Stage:
        for value in outputs:
            self._provide(value)
        return self._stage

    def build(self) -> _Stage:
        body = self._stage.body
        for task in self._tasks:
            if task.kind is Kind.SPILL:
                self._provide(self._value(task.inputs[0]))
                body.append(_spill(self._value(task.inputs[0])))
                continue
            if task.node is None:
                body.append(_load(self._value(task.outputs[0])))
                if not self._schedule.touches[task.inputs[0]][self._index].leaves:
                    self._stage.last_loads.append(self._value(task.outputs[0]))
            else:
                for value in task.node.inputs:
                    self._provide(value)
                pools = task.pools if task.home == self._index else ()
                body.append(_call(task.node, [self._value(pool) for pool in pools]))
            for value in map(self._value, task.outputs):
                self._present.add(value)
                if self._looping and self._leaves[value]:
                    body.append(_keep(value, compact=task.slices))
        self._free_after_last_use()
        return self._stage

    def _provide(self, value: Value) -> None:
        if value in self._present or value.node is None:
            return
        self._present.add(value)
        if is_derived(value.node):
            self._provide(value.node.args["self"])
            shared = self._looping and value.axis is None
            instruction = _cut(value.node) if value.node.name == "cut" else _call(value.node, [])
            (self._stage.before if shared else self._stage.body).append(instruction)
        elif value.axis is not None:
            self._stage.body.append(_take(value, release=not self._leaves[value]))

    def _free_after_last_use(self) -> None:
        stage = self._stage
        last = {
            v: step for step in (*stage.before, *stage.body) for v in (*step.reads, *step.writes)
        }
        for value, instruction in last.items():
            if value.axis is not None:
                instruction.frees.append(value)
            elif value.node is not None and not self._leaves.get(value, False):
                (stage.frees if self._looping else instruction.frees).append(value)


def _call(node: Node, pooled: list[Value]) -> _Instruction:
    op, split = node.op, node.split
    singles = [(key, arg) for key, arg in node.args.items() if isinstance(arg, Value)]
    lists = [
        (key, arg)
        for key, arg in node.args.items()
        if not isinstance(arg, Value) and any(values_in(arg))
    ]
    numbered = [(i, value) for i, value in enumerate(node.outputs) if value is not None]
    results = [(i, value) for i, value in numbered if split is None or value.axis is not None]
    pools: list[Any] = [
        (i, value, split.outputs[i]) for i, value in numbered if split and value in pooled
    ]
    extent = split.extent if split else None
    cut_view = node.view and split is not None

    def run(frame: _Frame) -> None:
        tensors, args = frame.tensors, node.args.copy()
        for key, value in singles:
            args[key] = tensors[value]
        for key, items in lists:
            args[key] = [tensors[item] if isinstance(item, Value) else item for item in items]
        if extent:
            args[extent[0]] = _resized(args[extent[0]], extent[1], frame)
        returned = op(**args)
        if isinstance(returned, Tensor):
            returned = (unambiguous(returned) if cut_view else returned,)
        for position, value in results:
            tensors[value] = returned[position]
        for position, value, make_pool in pools:
            if frame.start == 0:
                frame.pools[value] = make_pool(value, frame.batch, frame.offset)
            start, stop = frame.offset + frame.start, frame.offset + frame.stop
            frame.pools[value].add(returned[position], start, stop)

    return _Instruction(run, node.inputs, [value for _, value in results])


def _resized(size: Any, item: int | None, frame: _Frame) -> Any:
    if item is None:
        return size // frame.batch * (frame.stop - frame.start)
    return [*size[:item], _resized(size[item], None, frame), *size[item + 1 :]]


def _cut(node: Node) -> _Instruction:
    whole, piece, axis = node.args["self"], node.output, node.output.axis
    assert axis is not None

    def run(frame: _Frame) -> None:
        tensor = frame.tensors[whole]
        is_whole = tensor.shape[0] == whole.shape[0]
        count, offset = (frame.batch, frame.offset) if is_whole else (frame.count, 0)
        frame.tensors[piece] = narrow(
            tensor, axis, count, offset + frame.start, offset + frame.stop
        )

    return _Instruction(run, [whole], [piece])


def _as_made(value: Value, frame: _Frame) -> Value:
    assert value.axis is not None
    return value.as_made(frame.tensors[value], value.axis)


def _keep(value: Value, compact: bool) -> _Instruction:
    def run(frame: _Frame) -> None:
        if frame.start == 0:
            frame.kept[value] = Kept(_as_made(value, frame), frame.batch)
        if compact:  # A kept slice would hold its whole base alive.
            frame.tensors[value] = frame.tensors[value].clone()
        frame.kept[value].put(frame.tensors[value], frame.start, frame.stop)

    return _Instruction(run, [value], [])


def _take(value: Value, release: bool) -> _Instruction:
    def run(frame: _Frame) -> None:
        frame.tensors[value] = frame.kept[value].take(frame.start, frame.stop, release)

    return _Instruction(run, [], [value])


def _spill(value: Value) -> _Instruction:
    def run(frame: _Frame) -> None:
        if frame.start == 0:
            made = _as_made(value, frame)
            frame.offloaded[value] = Offloaded(made, frame.batch, frame.count, frame.store)
        frame.offloaded[value].put(frame.tensors[value], frame.start, frame.stop)

    return _Instruction(run, [value], [])


def _load(value: Value) -> _Instruction:
    def run(frame: _Frame) -> None:
        frame.tensors[value] = frame.offloaded[value].take(frame.start, frame.stop)

    return _Instruction(run, [], [value])
