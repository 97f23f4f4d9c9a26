"""A value of the batch between two stages, which may each cut it in their own way."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Value
from memfit.autoscale.ops.reductions import narrow
from memfit.autoscale.ops.windows import rows_of
from memfit.autoscale.runtime.stores import Spans, Store


class Piece(NamedTuple):
    """A range of samples by a range of rows."""

    start: int
    stop: int
    top: int
    bottom: int


class Shape(NamedTuple):
    """How a value is cut. One that has no bands counts as one row high."""

    value: Value
    batch: int
    axis: int
    rows: int | None = None
    height: int = 1

    def of(self, piece: Piece) -> list[int]:
        shape = list(self.value.shape)
        shape[self.axis] = shape[self.axis] // self.batch * (piece.stop - piece.start)
        if self.rows is not None and not self.has_all_rows(piece):
            shape[self.rows] = piece.bottom - piece.top
        return shape

    def has_all_rows(self, piece: Piece) -> bool:
        return piece.bottom - piece.top == self.height

    def part(self, tensor: Tensor, piece: Piece, wanted: Piece) -> Tensor:
        """Return a view of the part of `piece` that lies inside `wanted`."""
        start, stop = max(piece.start, wanted.start), min(piece.stop, wanted.stop)
        if (start, stop) != piece[:2]:
            count = piece.stop - piece.start
            tensor = narrow(tensor, self.axis, count, start - piece.start, stop - piece.start)
        rows = max(piece.top, wanted.top), min(piece.bottom, wanted.bottom)
        if self.rows is not None and rows != piece[2:]:
            tensor = rows_of(tensor, self.rows, piece.top, rows)
        return tensor

    def as_made(self, piece: Tensor) -> "Shape":
        return self._replace(value=self.value.as_made(piece, self.axis, self.rows))


class Kept:
    """Holds a value in memory as the pieces that were made, so that each can be freed alone."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._pieces: list[tuple[Piece, Tensor]] = []

    def put(self, tensor: Tensor, piece: Piece) -> None:
        self._pieces.append((piece, tensor))

    def take(self, wanted: Piece) -> Tensor:
        shape = self._shape
        parts = [
            (p, t)
            for p, t in self._candidates(wanted)
            if p.bottom > wanted.top and p.top < wanted.bottom
        ]
        views = [shape.part(tensor, piece, wanted) for piece, tensor in parts]
        if len(views) == 1:
            return views[0]
        joined = shape.value.empty(shape.of(wanted))
        if shape.has_all_rows(wanted) and shape.has_all_rows(parts[0][0]):
            return torch.cat(views, shape.axis, out=joined)
        for (piece, _), view in zip(parts, views, strict=True):
            shape.part(joined, wanted, piece).copy_(view)
        return joined

    def release(self, start: int, stop: int, row: int) -> None:
        """Free the pieces that lie before that row of those samples."""
        last = stop if row == self._shape.height else start

        def is_done(piece: Piece) -> bool:
            return piece.stop <= last or (piece.stop <= stop and piece.bottom <= row)

        del self._pieces[: sum(1 for _ in takewhile(lambda each: is_done(each[0]), self._pieces))]

    def _candidates(self, wanted: Piece) -> list[tuple[Piece, Tensor]]:
        pieces = self._pieces
        first = bisect_right(pieces, wanted.start, key=lambda each: each[0].stop)
        if first < len(pieces) and (stop := pieces[first][0].stop) >= wanted.stop:
            first = bisect_right(pieces, (stop, wanted.top), key=lambda each: each[0][1::2])
            last = bisect_right(pieces, (stop, wanted.bottom - 1), key=lambda each: each[0][1:3])
        else:
            last = bisect_right(pieces, wanted.stop - 1, key=lambda each: each[0].start)
        return pieces[first:last]


class Offloaded:
    """Holds this process's `count` samples of a value in a store, one row after another."""

    def __init__(self, shape: Shape, count: int, store: Store) -> None:
        self._shape, self._store = shape, store
        outer = dict.fromkeys(axis for axis in (shape.axis, shape.rows) if axis is not None)
        self._order = [*outer, *(axis for axis in shape.value.order if axis not in outer)]
        self._sample_bytes = shape.value.nbytes // shape.batch
        self._region = store.reserve(self._sample_bytes * count)
        self._ahead: dict[Piece, Callable[[], Tensor]] = {}

    def put(self, tensor: Tensor, piece: Piece) -> None:
        flat, spans = tensor.permute(self._order).contiguous(), self._spans(piece)
        for (offset, _), part in zip(spans, flat.chunk(len(spans)), strict=True):
            self._store.write(self._region, offset, part)

    def take(self, piece: Piece) -> Tensor:
        finish = self._ahead.pop(piece, None)
        flat = finish() if finish else self._store.read_all(*self._request(piece))
        tensor = flat.permute([self._order.index(axis) for axis in range(flat.ndim)])
        return self._shape.value.dense_piece(tensor)

    def fetch_ahead(self, piece: Piece) -> None:
        self._ahead[piece] = self._store.read_ahead(*self._request(piece))

    def _request(self, piece: Piece) -> tuple[Any, Spans, Callable[[], Tensor]]:
        value, shape = self._shape.value, self._shape.of(piece)
        size = [shape[axis] for axis in self._order]
        blank = partial(torch.empty, size, dtype=value.dtype, device=value.device)
        return self._region, self._spans(piece), blank

    def _spans(self, piece: Piece) -> Spans:
        shape, start = self._shape, piece.start * self._sample_bytes
        size = (piece.stop - piece.start) * self._sample_bytes
        if shape.has_all_rows(piece):
            return [(start, size)]
        count = 1 if shape.rows == shape.axis else shape.of(piece)[shape.axis]
        row = size // count // shape.height
        first, length = start + piece.top * row, (piece.bottom - piece.top) * row
        return [(first + index * shape.height * row, length) for index in range(count)]
