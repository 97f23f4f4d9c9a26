"""Turns a schedule into instructions, and runs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from memfit.autoscale.ir.graph import Node, Number, Value, values_in
from memfit.autoscale.ops.allocation import cut
from memfit.autoscale.ops.batch_norm import unambiguous
from memfit.autoscale.ops.reductions import Reduction, narrow
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.partition.axes import Partition
from memfit.autoscale.runtime.pieces import Kept, Offloaded
from memfit.autoscale.runtime.stores import Store
from memfit.autoscale.schedule.actions import Kind
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.state.shard import Shard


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
    reductions: dict[Value, Reduction] = field(default_factory=dict)
    handed: list[list[Tensor]] = field(default_factory=list)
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
    def __init__(self, partition: Partition, schedule: Schedule) -> None:
        self.partition, self._batch = partition, partition.batch
        *builders, last = (_Builder(partition, schedule, i) for i in range(len(schedule.micro)))
        self._stages = [builder.build() for builder in builders if builder.has_work]
        self._stages.append(last.derive(partition.graph.outputs))

    def run(
        self, inputs: Callable[[], dict[Value, Tensor]], store: Store, shard: Shard | None
    ) -> Iterator[list[Tensor]]:
        """Yields what is handed over at each pause, and then the outputs.

        `inputs` gives those that exist so far. One that is only cut may be the shard alone.
        """
        offset, count = (shard.start, shard.count) if shard else (0, self._batch)
        frame = _Frame(inputs(), store, self._batch, offset, count)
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
            if shard and frame.reductions:
                group = shard.group
                group.add_up(
                    [each.summand(group.rank, group.size) for each in frame.reductions.values()]
                )
            for value in list(frame.reductions):
                tensors[value] = frame.reductions.pop(value).result()
            while frame.handed:
                yield frame.handed.pop()
                tensors.update(inputs())
        yield [tensors[value] for value in self.partition.graph.outputs]


class _Builder:
    def __init__(self, partition: Partition, schedule: Schedule, index: int) -> None:
        self._partition, self._axes = partition, partition.axes
        self._schedule, self._table, self._index = schedule, schedule.table, index
        self._stage = _Stage(schedule.micro[index])
        self._looping = schedule.table.loops[index]
        self._actions = [
            schedule.table.actions[action] for action in sorted(schedule.actions_at[index])
        ]
        self._present: set[Value] = set()
        self._leaves = {
            self._value(v): schedule.touches[v][index].leaves
            for action in self._actions
            for v in action.inputs + action.outputs
            if schedule.table.values[v] is not None
        }
        self.has_work = bool(self._actions)

    def _value(self, index: int) -> Value:
        value = self._table.values[index]
        assert value is not None
        return value

    def derive(self, outputs: Iterable[Value]) -> _Stage:
        for value in outputs:
            self._provide(value)
        return self._stage

    def build(self) -> _Stage:
        body, axes = self._stage.body, self._axes
        for action in self._actions:
            if action.kind is Kind.STORE:
                self._provide(value := self._value(action.inputs[0]))
                body.append(_store(value, axes[value]))
                continue
            if action.node is None:
                body.append(_load(value := self._value(action.outputs[0])))
                if not self._schedule.touches[action.inputs[0]][self._index].leaves:
                    self._stage.last_loads.append(value)
            else:
                for value in action.node.inputs:
                    self._provide(value)
                reduced = map(self._value, action.reduced if action.home == self._index else ())
                split = self._partition.splits.get(action.node)
                if action.node.pauses:
                    body.append(_hand_over(action.node))
                else:
                    compact = self._partition.compacted_for(action.node)
                    body.append(_call(action.node, split, list(reduced), action.chunk, compact))
            for value in map(self._value, action.outputs):
                self._present.add(value)
                if self._looping and self._leaves[value]:
                    body.append(_keep(value, axes[value], compact=action.slices))
        self._free_after_last_use()
        return self._stage

    def _provide(self, value: Value) -> None:
        node, axis = value.node, self._axes.get(value)
        if value in self._present or node is None:
            return
        self._present.add(value)
        if self._partition.is_derived(node):
            self._provide(node.args["self"])
            place = self._stage.before if self._looping and axis is None else self._stage.body
            split = self._partition.splits.get(node)
            place.append(
                _cut(node, self._axes[value]) if node.target is cut else _call(node, split, [])
            )
        elif axis is not None:
            self._stage.body.append(_take(value, release=not self._leaves[value]))

    def _free_after_last_use(self) -> None:
        stage = self._stage
        last = {
            v: step for step in (*stage.before, *stage.body) for v in (*step.reads, *step.writes)
        }
        for value, instruction in last.items():
            if value in self._axes:
                instruction.frees.append(value)
            elif value.node is not None and not self._leaves.get(value, False):
                (stage.frees if self._looping else instruction.frees).append(value)


def _call(
    node: Node,
    split: Split | None,
    reduced: list[Value],
    chunk: int = 0,
    compact: Sequence[str] = (),
) -> _Instruction:
    op = node.op
    given: dict[str, Any] = node.args | {"chunk": chunk} if chunk else node.args
    singles = [(key, arg) for key, arg in given.items() if isinstance(arg, Value)]
    lists = [
        (k, arg) for k, arg in given.items() if not isinstance(arg, Value) and any(values_in(arg))
    ]
    numbers = [(key, arg) for key, arg in given.items() if isinstance(arg, Number)]
    results: list[tuple[int, Value]] = []
    reductions: list[Any] = []
    for position, value in enumerate(node.outputs):
        if value and (split is None or isinstance(split.outputs[position], int)):
            results.append((position, value))
        elif split and value in reduced:
            reductions.append((position, value, split.outputs[position]))
    extent = split.extent if split else None
    cut_view = node.view and split is not None

    def run(frame: _Frame) -> None:
        tensors, args = frame.tensors, given.copy()
        for key, value in singles:
            args[key] = tensors[value]
        for key in compact:
            args[key] = node.args[key].dense_piece(args[key])
        for key, items in lists:
            args[key] = [tensors[item] if isinstance(item, Value) else item for item in items]
        for key, number in numbers:
            args[key] = number.value
        if extent:
            args[extent[0]] = _resized(args[extent[0]], extent[1], frame)
        returned = op(**args)
        if isinstance(returned, Tensor):
            returned = (unambiguous(returned) if cut_view else returned,)
        for position, value in results:
            tensors[value] = returned[position]
        for position, value, make_reduction in reductions:
            if frame.start == 0:
                frame.reductions[value] = make_reduction(value, frame.batch, frame.offset)
            start, stop = frame.offset + frame.start, frame.offset + frame.stop
            frame.reductions[value].add(returned[position], start, stop)

    return _Instruction(run, node.inputs, [value for _, value in results])


def _hand_over(node: Node) -> _Instruction:
    """It is the last of its stage."""

    def run(frame: _Frame) -> None:
        frame.handed.append([frame.tensors[value] for value in node.inputs])

    return _Instruction(run, node.inputs, [])


def _resized(size: Any, item: int | None, frame: _Frame) -> Any:
    if item is None:
        return size // frame.batch * (frame.stop - frame.start)
    return [*size[:item], _resized(size[item], None, frame), *size[item + 1 :]]


def _cut(node: Node, axis: int) -> _Instruction:
    whole, piece = node.args["self"], node.output

    def run(frame: _Frame) -> None:
        tensor = frame.tensors[whole]
        is_whole = tensor.shape[0] == whole.shape[0]
        count, offset = (frame.batch, frame.offset) if is_whole else (frame.count, 0)
        frame.tensors[piece] = narrow(
            tensor, axis, count, offset + frame.start, offset + frame.stop
        )

    return _Instruction(run, [whole], [piece])


def _keep(value: Value, axis: int, compact: bool) -> _Instruction:
    def run(frame: _Frame) -> None:
        if frame.start == 0:
            frame.kept[value] = Kept(value.as_made(frame.tensors[value], axis), axis, frame.batch)
        if compact:  # A kept slice would hold its whole base alive.
            frame.tensors[value] = frame.tensors[value].clone()
        frame.kept[value].put(frame.tensors[value], frame.start, frame.stop)

    return _Instruction(run, [value], [])


def _take(value: Value, release: bool) -> _Instruction:
    def run(frame: _Frame) -> None:
        frame.tensors[value] = frame.kept[value].take(frame.start, frame.stop, release)

    return _Instruction(run, [], [value])


def _store(value: Value, axis: int) -> _Instruction:
    def run(frame: _Frame) -> None:
        if frame.start == 0:
            made = value.as_made(frame.tensors[value], axis)
            frame.offloaded[value] = Offloaded(made, axis, frame.batch, frame.count, frame.store)
        frame.offloaded[value].put(frame.tensors[value], frame.start, frame.stop)

    return _Instruction(run, [value], [])


def _load(value: Value) -> _Instruction:
    def run(frame: _Frame) -> None:
        frame.tensors[value] = frame.offloaded[value].take(frame.start, frame.stop)

    return _Instruction(run, [], [value])
