"""An operator's call on one piece of the batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from memfit.autoscale.ir.graph import Node, Number, Value, unambiguous, values_in
from memfit.autoscale.ops.reductions import Gather, Reduction
from memfit.autoscale.ops.rules import Rows
from memfit.autoscale.ops.windows import rows_of, with_item
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.runtime.instructions import Band, Frame, Instruction


class Call(Instruction):
    """Runs an operator on a micro-batch. Of its reduced outputs, this stage wants `reduced`."""

    def __init__(
        self, node: Node, partition: Partition, reduced: Sequence[Value] = (), chunk: int = 0
    ) -> None:
        self._node, self._split = node, partition.splits.get(node)
        self._given: dict[str, Any] = node.args | {"chunk": chunk} if chunk else node.args
        items = self._given.items()
        # Python's collector need not walk tuples of names, and a program has thousands of calls.
        self._singles = tuple(key for key, arg in items if isinstance(arg, Value))
        self._lists = tuple(k for k, arg in items if isinstance(arg, list | tuple) and _varies(arg))
        self._numbers = tuple(key for key, arg in items if isinstance(arg, Number))
        outputs = [(position, value) for position, value in enumerate(node.outputs) if value]
        self._results = tuple(i for i, value in outputs if not partition.is_reduced(value))
        self._reduced = tuple(pair for pair in outputs if pair[1] in reduced)
        self._compacted = tuple(partition.compacted_for(node))
        super().__init__(node.inputs, [value for i, value in outputs if i in self._results])

    def run(self, frame: Frame) -> None:
        returned = self._listed(self._node.op(**self._compact(self._arguments(frame))))
        for position, value in zip(self._results, self.writes, strict=True):
            frame.tensors[value] = returned[position]
        for position, value in self._reduced:
            self._reduction(frame, position, value).add(returned[position], *_samples(frame))

    def _arguments(self, frame: Frame) -> dict[str, Any]:
        tensors, args = frame.tensors, self._given.copy()
        for key in self._singles:
            args[key] = tensors[args[key]]
        for key in self._lists:
            args[key] = [
                tensors[x] if isinstance(x, Value) else x.value if isinstance(x, Number) else x
                for x in args[key]
            ]
        for key in self._numbers:
            args[key] = args[key].value
        if self._split and self._split.extent:
            key, item = self._split.extent
            size = args[key] if item is None else args[key][item]
            set_extent(args, self._split.extent, size // frame.batch * (frame.stop - frame.start))
        return args

    def _compact(self, args: dict[str, Any]) -> dict[str, Any]:
        for key in self._compacted:
            args[key] = self._given[key].dense_piece(args[key])
        return args

    def _listed(self, returned: Any) -> Sequence[Tensor]:
        if not isinstance(returned, Tensor):
            return returned  # type: ignore[no-any-return]
        return (unambiguous(returned) if self._node.view and self._split else returned,)

    def _reduction(self, frame: Frame, position: int, value: Value) -> Reduction:
        if value not in frame.reductions:
            make: Any = self._split and self._split.outputs[position]
            frame.reductions[value] = make(value, frame.batch, frame.offset)
        return frame.reductions[value]


class BandCall(Call):
    """Computes the rows that later calls need, and reduces the rows that the band owns."""

    def __init__(
        self, node: Node, partition: Partition, reduced: Sequence[Value] = (), chunk: int = 0
    ) -> None:
        super().__init__(node, partition, reduced, chunk)
        self._rows, self._height = partition.row_splits[node], partition.height_of(node)
        self._compacted = tuple(partition.compacted_for(node, in_bands=True))
        self._heights = {
            v: partition.height(v, partition.rows[v]) for v in node.inputs if v in partition.rows
        }
        """These inputs come in bands. The others come with all their rows."""

    def ask(self, band: Band) -> None:
        wanted = [band.rows[value] for value in self.writes if value in band.rows]
        if wanted:
            hull = min(top for top, _ in wanted), max(bottom for _, bottom in wanted)
            band.rows.update(dict.fromkeys(self.writes, hull))
        for rows in filter(None, self._ranges(band)):
            for key in self._rows.inputs:
                top, bottom = self._read(key, rows)
                for value in values_in(self._given.get(key)):
                    if height := self._heights.get(value):
                        band.need(
                            value, (min(max(top, 0), height - 1), max(min(bottom, height), 1))
                        )

    def run(self, frame: Frame) -> None:
        assert frame.band is not None
        needed, own = self._ranges(frame.band)
        if needed:
            returned = self._on_rows(frame, frame.band, needed)
            for position, value in zip(self._results, self.writes, strict=True):
                frame.tensors[value] = returned[position]
        if own:
            returned = returned if own == needed else self._on_rows(frame, frame.band, own)
            for position, value in self._reduced:
                self._reduce(frame, position, value, returned[position], own)

    def _ranges(self, band: Band) -> tuple[Rows | None, Rows | None]:
        needed = band.rows.get(self.writes[0]) if self.writes else None
        return needed, band.own(self._height) if self._reduced else None

    def _read(self, key: str, rows: Rows) -> Rows:
        window = self._rows.window
        return window.reads[key](rows) if window and key in window.reads else rows

    def _on_rows(self, frame: Frame, band: Band, rows: Rows) -> Sequence[Tensor]:
        args, split = self._arguments(frame), self._rows

        def part(value: Any, tensor: Any, axis: int, wanted: Rows) -> Any:
            if not isinstance(value, Value):
                return tensor
            return rows_of(
                tensor, axis, band.rows[value][0] if value in self._heights else 0, wanted
            )

        for key, axis in split.inputs.items():
            given, wanted = self._given.get(key), self._read(key, rows)
            if isinstance(given, list):
                args[key] = [
                    part(*pair, axis, wanted) for pair in zip(given, args[key], strict=True)
                ]
            elif given is not None:
                args[key] = part(given, args[key], axis, wanted)
        if split.extent:
            set_extent(args, split.extent, rows[1] - rows[0])
        op, args = self._node.op, self._compact(args)
        return self._listed(split.window.run(op, args, rows) if split.window else op(**args))

    def _reduce(self, frame: Frame, position: int, value: Value, part: Tensor, rows: Rows) -> None:
        over_samples, way = self._reduction(frame, position, value), self._rows.outputs[position]
        if isinstance(way, int):
            assert isinstance(over_samples, Gather)
            over_samples.add_band(part, *_samples(frame), way, rows[0])
            return
        if not rows[0]:
            frame.over_rows[value] = way(value, self._height, 0)
        frame.over_rows[value].add(part, *rows)
        if rows[1] == self._height:
            over_samples.add(frame.over_rows.pop(value).result(), *_samples(frame))


def _varies(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Value | Number) for item in items)


def _samples(frame: Frame) -> tuple[int, int]:
    return frame.offset + frame.start, frame.offset + frame.stop


def set_extent(args: dict[str, Any], extent: tuple[str, int | None], size: int) -> None:
    key, item = extent
    args[key] = size if item is None else with_item(args[key], item, size)
