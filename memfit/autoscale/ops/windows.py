"""The geometry of operators that slide a window along rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from memfit.autoscale.ir.graph import unambiguous
from memfit.autoscale.ops.rules import Rows, Window

FEW_ROWS = 7
"""A result with at most so many rows is summed over the bands, and then exists whole."""


def rows_of(tensor: Tensor, axis: int, first: int, wanted: Rows) -> Tensor:
    """Return the wanted rows of a band that begins at row `first`, with zeros for any it lacks."""
    start, stop, count = wanted[0] - first, wanted[1] - first, tensor.shape[axis]
    if (start, stop) == (0, count):
        return tensor
    if stop <= 0 or start >= count:
        return tensor.new_zeros(with_item(tensor.shape, axis, stop - start))
    inside = unambiguous(tensor.narrow(axis, max(start, 0), min(stop, count) - max(start, 0)))
    if start >= 0 and stop <= count:
        return inside
    inner = [0, 0] * (tensor.ndim - 1 - axis)
    return F.pad(inside, [*inner, max(-start, 0), max(stop - count, 0)])


def blank_with_rows(like: Tensor, axis: int, count: int) -> Tensor:
    """Return a stand-in with `count` rows, for an argument whose values are not read."""
    shape = with_item(like.shape, axis, count)
    if like.stride(1) != 1 or like.shape[1] == 1:
        return like.new_empty(shape)
    return like.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def with_item(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def for_each_axis(setting: Sequence[int], rank: int) -> list[int]:
    return list(setting) * rank if len(setting) == 1 else list(setting)


def shifted(offset: int) -> Callable[[Rows], Rows]:
    return lambda rows: (rows[0] + offset, rows[1] + offset)


@dataclass(frozen=True)
class Sliding:
    """Maps the rows of a convolution's or a pool's input to those of its output, and back."""

    span: int
    stride: int
    padding: int

    @classmethod
    def of(cls, args: dict[str, Any], kernel: Sequence[int], rank: int, index: int) -> "Sliding":
        settings = kernel, args["dilation"], args["stride"] or kernel, args["padding"]
        size, dilation, stride, padding = (for_each_axis(each, rank)[index] for each in settings)
        return cls(dilation * (size - 1) + 1, stride, padding)

    def under(self, rows: Rows) -> Rows:
        """Return the input rows that the windows of those output rows cover."""
        start, last = (row * self.stride - self.padding for row in (rows[0], rows[1] - 1))
        return start, last + self.span

    def over(self, rows: Rows) -> Rows:
        """Return the output rows whose windows meet those input rows, or else lie round them."""
        start, last = rows[0] + self.padding, rows[1] - 1 + self.padding
        top, bottom = (-((self.span - 1 - row) // self.stride) for row in (start, last))
        return min(top, start // self.stride), max(bottom, last // self.stride) + 1


def regrouping(
    axis: int, before: int, after: int, resize: Callable[[dict[str, Any], int], dict[str, Any]]
) -> Window:
    """Return the window of an operator that regroups blocks of rows, as reshape does.

    `resize` gives the arguments for a result with so many rows.
    """
    blocks = math.gcd(before, after)
    taken, made = before // blocks, after // blocks

    def reads(rows: Rows) -> Rows:
        return rows[0] // made * taken, -(-rows[1] // made) * taken

    def run(op: Callable[..., Any], args: dict[str, Any], rows: Rows) -> Tensor:
        start, stop = (row // taken * made for row in reads(rows))
        return rows_of(op(**resize(args, stop - start)), axis, start, rows)

    return Window({"self": reads}, run)
