"""What a stage does for each piece of the batch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from memfit.autoscale.device.memory import host_bytes
from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.reductions import Reduction, narrow
from memfit.autoscale.ops.rules import Rows
from memfit.autoscale.ops.windows import rows_of
from memfit.autoscale.runtime.pieces import Kept, Offloaded, Piece, Shape
from memfit.autoscale.runtime.stores import Store


@dataclass(slots=True)
class Band:
    """One of the `count` into which a stage cuts each sample. Every row belongs to one band."""

    index: int
    count: int
    following: "Band | None" = None
    rows: dict[Value, Rows] = field(default_factory=dict)
    """The band needs these rows of each value, halo included."""
    later: dict[Value, int] = field(default_factory=dict)
    """The first row of each value that a later band needs."""

    def own(self, height: int) -> Rows | None:
        top, bottom = (height * edge // self.count for edge in (self.index, self.index + 1))
        return (top, bottom) if top < bottom else None

    def need(self, value: Value, rows: Rows) -> None:
        top, bottom = self.rows.get(value, rows)
        self.rows[value] = min(top, rows[0]), max(bottom, rows[1])


@dataclass(slots=True)
class Frame:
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
    over_rows: dict[Value, Reduction] = field(default_factory=dict)
    handed: list[list[Tensor]] = field(default_factory=list)
    start: int = 0
    stop: int = 0
    band: Band | None = None


class Instruction(ABC):
    def __init__(self, reads: list[Value], writes: list[Value]) -> None:
        self.reads, self.writes = reads, writes
        self.frees: tuple[Value, ...] = ()

    @abstractmethod
    def run(self, frame: Frame) -> None: ...

    def ask(self, band: Band) -> None:
        """Note the rows that it reads in that band. All that follows it has asked already."""
        return


class HandOver(Instruction):
    """Hands values to the user's code at a graph break, which ends the stage."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.results)
        self._values = node.args["values"]

    def run(self, frame: Frame) -> None:
        frame.handed.append([frame.tensors[value] for value in self._values])
        frame.tensors[self.writes[0]] = host_bytes(0)


class Cut(Instruction):
    def __init__(self, node: Node, axis: int) -> None:
        super().__init__(node.inputs, node.results)
        self._axis = axis

    def run(self, frame: Frame) -> None:
        tensor = frame.tensors[self.reads[0]]
        is_whole = tensor.shape[0] == self.reads[0].shape[0]
        count, offset = (frame.batch, frame.offset) if is_whole else (frame.count, 0)
        samples = offset + frame.start, offset + frame.stop
        frame.tensors[self.writes[0]] = narrow(tensor, self._axis, count, *samples)


class _Leaving(Instruction):
    """Passes on the rows that the band owns."""

    def __init__(self, shape: Shape) -> None:
        super().__init__([shape.value], [])
        self._shape = shape

    def ask(self, band: Band) -> None:
        if own := band.own(self._shape.height):
            band.need(self._shape.value, own)

    def run(self, frame: Frame) -> None:
        shape, band = self._shape, frame.band
        if own := band.own(shape.height) if band else (0, shape.height):
            tensor = frame.tensors[shape.value]
            if band and shape.rows is not None:
                tensor = rows_of(tensor, shape.rows, band.rows[shape.value][0], own)
            self._put(frame, tensor, Piece(frame.start, frame.stop, *own))

    @abstractmethod
    def _put(self, frame: Frame, tensor: Tensor, piece: Piece) -> None: ...


class Keep(_Leaving):
    def __init__(self, shape: Shape, is_slice: bool) -> None:
        super().__init__(shape)
        self._is_slice = is_slice

    def _put(self, frame: Frame, tensor: Tensor, piece: Piece) -> None:
        value = self._shape.value
        if not piece.start and not piece.top:
            frame.kept[value] = Kept(self._shape.as_made(tensor))
        # A part would hold all the memory that it lies in.
        if self._is_slice or (frame.band and tensor.untyped_storage().nbytes() > tensor.nbytes):
            tensor = tensor.clone()
            if not frame.band or frame.band.rows[value] == piece[2:]:
                frame.tensors[value] = tensor
        frame.kept[value].put(tensor, piece)


class Offload(_Leaving):
    def _put(self, frame: Frame, tensor: Tensor, piece: Piece) -> None:
        value = self._shape.value
        if not piece.start and not piece.top:
            frame.offloaded[value] = Offloaded(
                self._shape.as_made(tensor), frame.count, frame.store
            )
        frame.offloaded[value].put(tensor, piece)


class _Arriving(Instruction):
    def __init__(self, shape: Shape) -> None:
        super().__init__([], [shape.value])
        self._shape = shape

    def _from(self, source: Any, frame: Frame) -> None:
        value = self._shape.value
        if rows := frame.band.rows.get(value) if frame.band else (0, self._shape.height):
            frame.tensors[value] = source[value].take(Piece(frame.start, frame.stop, *rows))


class Take(_Arriving):
    def __init__(self, shape: Shape, is_last: bool) -> None:
        super().__init__(shape)
        self._is_last = is_last

    def run(self, frame: Frame) -> None:
        self._from(frame.kept, frame)
        if self._is_last:
            value, height = self._shape.value, self._shape.height
            row = frame.band.later.get(value, height) if frame.band else height
            frame.kept[value].release(frame.start, frame.stop, row)


class Load(_Arriving):
    def run(self, frame: Frame) -> None:
        self._from(frame.offloaded, frame)
        following, value = frame.band and frame.band.following, self._shape.value
        if following and (rows := following.rows.get(value)):
            frame.offloaded[value].fetch_ahead(Piece(frame.start, frame.stop, *rows))
