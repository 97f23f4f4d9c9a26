"""An LSTM as two opaque operators, which work through its independent rows a chunk at a time.

Traced as it is, it would unroll, or call a kernel that keeps its gates for every row. Here the
backward operator computes each chunk's gates again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.ops.workspace import lstm_bytes_per_row

_CHUNK_BYTES = 64 * 10**6
"""Where planning starts from. The plan sets the size in the end."""

Options = tuple[bool, int, float, bool, bool, bool]
"""As `torch.lstm` takes them: biases, layers, dropout, training, bidirectional, batch first."""


def _chunks(h: Tensor, options: Options, size: int) -> Iterator[tuple[int, int, int]]:
    """The axis of the rows in a sequence tensor, and each chunk's first row and count."""
    axis, rows = int(not options[5]), h.shape[1]
    return ((axis, start, min(size, rows - start)) for start in range(0, rows, size))


def _narrowed(tensors: Sequence[Any], axis: int, start: int, count: int) -> list[Any]:
    """Of a sequence tensor and the two states."""
    axes = (axis, 1, 1)
    return [
        t if t is None else t.narrow(a, start, count) for t, a in zip(tensors, axes, strict=True)
    ]


def _results_like(x: Tensor, h: Tensor, options: Options) -> list[Tensor]:
    """Torch's output lies step by step in memory, and a dropout draws its mask in that order."""
    features, batch_first = h.shape[2] * (1 + options[4]), options[5]
    output = x.new_empty(x.shape[int(batch_first)], h.shape[1], features)
    states = x.new_empty(h.shape), x.new_empty(h.shape)
    return [output.transpose(0, 1) if batch_first else output, *states]


def lstm_rows(
    x: Tensor, h: Tensor, c: Tensor, weights: list[Tensor], options: Options, chunk: int
) -> list[Tensor]:
    results = _results_like(x, h, options)
    for rows in _chunks(h, options, chunk):
        sequences, *states = (tensor.contiguous() for tensor in _narrowed((x, h, c), *rows))
        parts = torch.lstm(sequences, states, weights, *options)
        for place, part in zip(_narrowed(results, *rows), parts, strict=True):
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
    for rows in _chunks(h, options, chunk):
        inputs = [t.detach().contiguous().requires_grad_() for t in _narrowed((x, h, c), *rows)]
        with torch.enable_grad():  # cuDNN has a backward pass only in training mode.
            parts = torch.lstm(inputs[0], inputs[1:], leaves, *options[:2], 0.0, True, *options[4:])
        seeds = _narrowed((grad, grad_h, grad_c), *rows)
        used = [(part, seed) for part, seed in zip(parts, seeds, strict=True) if seed is not None]
        found = torch.autograd.grad([p for p, _ in used], [*inputs, *leaves], [s for _, s in used])
        for place, part in zip(_narrowed(gradients, *rows), found, strict=False):
            place.copy_(part)
        for total, part in zip(totals, found[3:], strict=True):
            total.add_(part)
    return gradients + totals


def _record(recorder: Recorder, op: Any, results: list[Tensor], **args: Any) -> tuple[Tensor, ...]:
    def value(arg: Any) -> Any:
        return recorder.value(arg) if isinstance(arg, Tensor) else arg

    values = {
        key: [*map(value, arg)] if key == "weights" else value(arg) for key, arg in args.items()
    }
    row = lstm_bytes_per_row(args["x"].shape, args["h"].shape, args["x"].dtype)
    values["chunk"] = max(1, _CHUNK_BYTES // row)
    node = recorder.graph.add(op, [Value.of(result) for result in results], **values)
    for result, output in zip(results, node.results, strict=True):
        recorder.aliases.define(result, output)
    return tuple(results)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, options: Options, gates: int, *tensors: Tensor
    ) -> Any:
        x, h, c, *weights = tensors
        ctx.set_materialize_grads(False)
        ctx.recorder, ctx.options = recorder, options
        # The last is never read. It lets the meter see what the plain step would keep.
        ctx.save_for_backward(*tensors, x.new_empty(gates, dtype=torch.uint8))
        results = _results_like(x, h, options)
        return _record(
            recorder, lstm_rows, results, x=x, h=h, c=c, weights=weights, options=options
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        x, h, c, *weights, _ = ctx.saved_tensors
        results = [tensor.new_empty(tensor.shape) for tensor in (x, h, c, *weights)]
        args = dict(zip(("grad", "grad_h", "grad_c"), grads, strict=True), x=x, h=h, c=c)
        found = _record(
            ctx.recorder, lstm_rows_backward, results, **args, weights=weights, options=ctx.options
        )
        return None, None, None, *found


def traced_lstm(recorder: Recorder, x: Tensor, states: Any, weights: Any, *options: Any) -> Any:
    """Stands in for `torch.lstm`. Under autocast it computes in its weights' precision."""
    packed = isinstance(states, Tensor)
    if (
        packed
        or (options[2] and options[3] and options[1] > 1)
        or states[0].shape != states[1].shape
    ):
        recorder.refusal = UntraceableError("it has an LSTM with packing, dropout or a projection")
        raise recorder.refusal
    x, h, c = (tensor.to(weights[0].dtype) for tensor in (x, *states))
    gates = lstm_bytes_per_row(x.shape, h.shape, x.dtype) * h.shape[1] * torch.is_grad_enabled()
    results = _Traced.apply(recorder, options, gates, x, h, c, *weights)
    if x.dtype != torch.float32 or not torch.is_autocast_enabled(x.device.type):
        return results
    # The plain step's are 16-bit, and on CUDA a dropout's mask depends on its input's width.
    return tuple(result.to(torch.get_autocast_dtype(x.device.type)) for result in results)
