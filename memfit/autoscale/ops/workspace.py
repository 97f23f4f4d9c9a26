"""Rules for the memory that an operator takes inside a call, and that no value shows.

Those for the CPU are measured. Those for a GPU follow torch's CUDA kernels.
"""

from collections.abc import Callable

from memfit.autoscale.ir.graph import Node, Value

Bytes = tuple[int, int]
"""The first number of bytes scales with the size of a piece, and the second is fixed."""
Rule = Callable[[Node], Bytes]


def nothing(node: Node) -> Bytes:
    return 0, 0


def unknown(node: Node) -> Bytes:
    """Allow for a copy of every input and result."""
    return sum(value.nbytes for value in (*node.inputs, *node.results)), 0


def first_input(node: Node) -> Bytes:
    return node.inputs[0].nbytes, 0


def dense_copies(node: Node) -> Bytes:
    return sum(value.nbytes for value in node.inputs if not value.dense), 0


def contiguous_copies(node: Node) -> Bytes:
    return reordered(*node.inputs), 0


def promoted(node: Node) -> Bytes:
    """Count the copies that a CPU makes of 16-bit operands that meet wider ones."""
    values = [v for v in (*node.inputs, *node.results) if v.ndim and v.dtype.is_floating_point]
    widest = max((value.dtype.itemsize for value in values), default=0)
    return sum(value.numel * widest for value in values if value.dtype.itemsize == 2 < widest), 0


def reordered(*values: Value) -> int:
    return sum(v.nbytes for v in values if not v.dense or v.order != tuple(range(v.ndim)))
