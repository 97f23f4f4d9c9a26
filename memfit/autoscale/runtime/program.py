"""Turns a schedule into instructions, and runs them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product

from torch import Tensor

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.allocation import cut
from memfit.autoscale.ops.tiles import tiled
from memfit.autoscale.runtime.calls import BandCall, Call
from memfit.autoscale.runtime.instructions import (
    Band,
    Cut,
    Frame,
    HandOver,
    Instruction,
    Keep,
    Load,
    Offload,
    Take,
)
from memfit.autoscale.runtime.pieces import Shape
from memfit.autoscale.runtime.stores import Store
from memfit.autoscale.runtime.tiles import TiledCall
from memfit.autoscale.schedule.actions import Kind
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.state.shard import Shard


@dataclass
class _Stage:
    samples: int
    band_count: int
    before: list[Instruction] = field(default_factory=list)
    """These take the views of whole values, which all pieces share."""
    body: list[Instruction] = field(default_factory=list)
    frees: tuple[Value, ...] = ()
    last_loads: list[Value] = field(default_factory=list)

    @cached_property
    def bands(self) -> Sequence[Band | None]:
        """Return the bands, with the rows that each needs, found backwards from those it owns."""
        if self.band_count == 1:
            return [None]
        bands = [Band(index, self.band_count) for index in range(self.band_count)]
        taken = [step.writes[0] for step in self.body if isinstance(step, Take)]
        later: dict[Value, int] = {}
        for band, following in pairwise(bands):
            band.following = following
        for band in reversed(bands):
            for instruction in reversed(self.body):
                instruction.ask(band)
            band.later, later = later, dict(later)
            for value in filter(band.rows.__contains__, taken):
                later[value] = min(band.rows[value][0], later.get(value, band.rows[value][0]))
        return bands


class Program:
    def __init__(self, schedule: Schedule) -> None:
        self.partition = partition = schedule.table.partition
        self._batch = partition.batch
        *builders, last = (_Builder(schedule, i) for i in range(len(schedule.micro)))
        self._stages = [builder.build() for builder in builders if builder.has_work]
        self._stages.append(last.derive(partition.graph.outputs))

    def run(
        self,
        inputs: Callable[[], dict[Value, Tensor]],
        store: Store,
        shard: Shard | None,
        early: Collection[int] = (),
    ) -> Iterator[list[Tensor]]:
        """Yields after each number of stages in `early`, at each pause, and last the outputs.

        `inputs` gives those that exist so far. One that is only cut may be the shard alone.
        """
        offset, count = (shard.start, shard.count) if shard else (0, self._batch)
        frame = Frame(inputs(), store, self._batch, offset, count)
        tensors = frame.tensors
        for done, stage in enumerate(self._stages, 1):
            for instruction in stage.before:
                instruction.run(frame)
                for value in instruction.frees:
                    del tensors[value]
            for start, frame.band in product(range(0, count, stage.samples), stage.bands):
                frame.start, frame.stop = start, min(start + stage.samples, count)
                for instruction in stage.body:
                    instruction.run(frame)
                    for value in instruction.frees:
                        tensors.pop(value, None)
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
            if done in early:
                frame.handed.append([])
            while frame.handed:
                yield frame.handed.pop()
                tensors.update(inputs())
        yield [tensors[value] for value in self.partition.graph.outputs]


class _Builder:
    def __init__(self, schedule: Schedule, index: int) -> None:
        self._partition = partition = schedule.table.partition
        self._axes, micro = partition.axes, schedule.micro[index]
        self._schedule, self._table, self._index = schedule, schedule.table, index
        self._stage = _Stage(partition.samples_in(micro), partition.bands_for(micro))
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
        body = self._stage.body
        for action in self._actions:
            if action.kind is Kind.STORE:
                self._provide(value := self._value(action.inputs[0]))
                body.append(Offload(self._shape(value)))
                continue
            if action.node is None:
                body.append(Load(self._shape(value := self._value(action.outputs[0]))))
                if not self._schedule.touches[action.inputs[0]][self._index].leaves:
                    self._stage.last_loads.append(value)
            else:
                for value in action.node.inputs:
                    self._provide(value)
                reduced = map(self._value, action.reduced if action.home == self._index else ())
                if action.node.pauses:
                    body.append(HandOver(action.node))
                else:
                    body.append(self._call(action.node, list(reduced), action.chunk))
            for value in map(self._value, action.outputs):
                self._present.add(value)
                if self._looping and self._leaves[value]:
                    body.append(Keep(self._shape(value), action.slices))
        self._free_after_last_use()
        return self._stage

    def _call(self, node: Node, reduced: Sequence[Value] = (), chunk: int = 0) -> Call:
        banded = self._stage.band_count > 1 and node in self._partition.row_splits
        kind = TiledCall if node.target is tiled else BandCall if banded else Call
        return kind(node, self._partition, reduced, chunk)

    def _shape(self, value: Value) -> Shape:
        partition, rows = self._partition, self._partition.rows.get(value)
        height = 1 if rows is None else partition.height(value, rows)
        return Shape(value, partition.batch, self._axes[value], rows, height)

    def _provide(self, value: Value) -> None:
        node, axis = value.node, self._axes.get(value)
        if value in self._present or node is None:
            return
        self._present.add(value)
        if self._partition.is_derived(node):
            self._provide(node.args["self"])
            place = self._stage.before if self._looping and axis is None else self._stage.body
            place.append(Cut(node, self._axes[value]) if node.target is cut else self._call(node))
        elif axis is not None:
            self._stage.body.append(Take(self._shape(value), not self._leaves[value]))

    def _free_after_last_use(self) -> None:
        stage = self._stage
        last = {
            v: step for step in (*stage.before, *stage.body) for v in (*step.reads, *step.writes)
        }
        before = set(stage.before)
        for value, instruction in last.items():
            if value in self._axes:
                instruction.frees += (value,)
            elif value.node is not None and not self._leaves.get(value, False):
                (stage if self._looping and instruction not in before else instruction).frees += (
                    value,
                )
