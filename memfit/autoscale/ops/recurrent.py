"""An LSTM as two opaque operators, which work through its sequences a chunk at a time.

Traced directly, it would unroll, or call a kernel that keeps its gates for every sequence. Here the
backward operator computes each chunk's gates again.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Node
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.spec import define

Options = tuple[bool, int, float, bool, bool, bool]
"""These are `torch.lstm`'s: biases, layers, dropout, training, bidirectional and batch first."""


def _chunks(h: Tensor, options: Options, size: int) -> Iterator[tuple[int, int, int]]:
    """Yield the input's batch axis, with each chunk's first sequence and number of sequences."""
    axis, count = int(not options[5]), h.shape[1]
    return ((axis, start, min(size, count - start)) for start in range(0, count, size))


def _narrowed(tensors: Sequence[Any], axis: int, start: int, count: int) -> list[Any]:
    """Return one chunk of an input or output, and of the two states."""
    pairs = zip(tensors, (axis, 1, 1), strict=True)
    return [None if tensor is None else tensor.narrow(dim, start, count) for tensor, dim in pairs]


def results_like(x: Tensor, h: Tensor, options: Options) -> list[Tensor]:
    """Return empty results in torch's time-major layout, which a later dropout's mask follows."""
    features, batch_first = h.shape[2] * (1 + options[4]), options[5]
    output = x.new_empty(x.shape[int(batch_first)], h.shape[1], features)
    states = x.new_empty(h.shape), x.new_empty(h.shape)
    return [output.transpose(0, 1) if batch_first else output, *states]


def lstm_rows(
    x: Tensor, h: Tensor, c: Tensor, weights: list[Tensor], options: Options, chunk: int
) -> list[Tensor]:
    results = results_like(x, h, options)
    for span in _chunks(h, options, chunk):
        sequences, *states = (tensor.contiguous() for tensor in _narrowed((x, h, c), *span))
        parts = torch.lstm(sequences, states, weights, *options)
        for place, part in zip(_narrowed(results, *span), parts, strict=True):
            place.copy_(part)
    return results


def lstm_rows_backward(
    grad: Tensor | None,
    grad_h: Tensor | None,
    grad_c: Tensor | None,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    options: Options,
    chunk: int,
) -> list[Tensor]:
    gradients = [tensor.new_empty(tensor.shape) for tensor in (x, h, c)]
    totals = [torch.zeros_like(weight) for weight in weights]
    leaves = [weight.detach().requires_grad_() for weight in weights]
    for span in _chunks(h, options, chunk):
        inputs = [t.detach().contiguous().requires_grad_() for t in _narrowed((x, h, c), *span)]
        with torch.enable_grad():  # cuDNN has a backward pass only in training mode.
            parts = torch.lstm(inputs[0], inputs[1:], leaves, *options[:2], 0.0, True, *options[4:])
        seeds = _narrowed((grad, grad_h, grad_c), *span)
        used = [(part, seed) for part, seed in zip(parts, seeds, strict=True) if seed is not None]
        found = torch.autograd.grad([p for p, _ in used], [*inputs, *leaves], [s for _, s in used])
        for place, part in zip(_narrowed(gradients, *span), found, strict=False):
            place.copy_(part)
        for total, part in zip(totals, found[3:], strict=True):
            total.add_(part)
    return gradients + totals


def lstm_bytes_per_row(x: Sequence[int], states: Sequence[int], dtype: torch.dtype) -> int:
    """Return what an LSTM keeps of one sequence for its backward pass, as measured on a CPU."""
    steps = x[0] * x[1] // states[1]
    return steps * states[0] * (7 * states[2] + 2 * x[2]) * dtype.itemsize


def _splits(node: Node) -> Iterator[Split]:
    axis = int(not node.args["options"][5])
    cut = dict.fromkeys(("h", "c", "grad_h", "grad_c"), 1) | dict.fromkeys(("x", "grad"), axis)
    yield Split(cut, (axis, 1, 1, *[Sum] * (len(node.outputs) - 3)))


def _flops(passes: int, node: Node) -> int:
    """Count each operation three times, as such small products run at a third of full speed."""
    x, weights = node.args["x"], sum(weight.numel for weight in node.args["weights"])
    return int(6 * passes * weights * (x.numel // x.shape[2]))


def _workspace(node: Node) -> workspace.Bytes:
    x, h = node.args["x"], node.args["h"]
    each = lstm_bytes_per_row(x.shape, h.shape, x.dtype)
    return 0, 5 * each * min(node.args["chunk"], h.shape[1]) // 2


define(
    lstm_rows,
    lstm_rows_backward,
    splits=_splits,
    chunked_rows=lambda node: node.args["h"].shape[1],
    cpu_workspace=_workspace,
    gpu_workspace=_workspace,
)
define(lstm_rows, flops=partial(_flops, 1))
define(lstm_rows_backward, flops=partial(_flops, 4), launches=3)
