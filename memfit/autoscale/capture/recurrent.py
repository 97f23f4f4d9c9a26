"""Records an LSTM as one operator for each pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ops.recurrent import (
    Options,
    lstm_bytes_per_row,
    lstm_rows,
    lstm_rows_backward,
    results_like,
)

_CHUNK_BYTES = 64 * 10**6
"""Where planning starts from. The plan sets the size in the end."""


def _forward_shapes(x: Tensor, h: Tensor, options: Options, **others: Any) -> list[Tensor]:
    return results_like(x, h, options)


def _backward_shapes(x: Tensor, h: Tensor, c: Tensor, weights: Any, **others: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, h, c, *weights)]


def _record(recorder: Recorder, op: Any, shapes: Any, **args: Any) -> tuple[Tensor, ...]:
    row = lstm_bytes_per_row(args["x"].shape, args["h"].shape, args["x"].dtype)
    with private.without_modes():
        return tuple(recorder.call(op, (), args | {"chunk": max(1, _CHUNK_BYTES // row)}, shapes))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, options: Options, gates: int, *tensors: Tensor
    ) -> Any:
        x, h, c, *weights = tensors
        ctx.set_materialize_grads(False)
        ctx.recorder, ctx.options = recorder, options
        # The last is never read. It lets the meter see what the plain step would keep.
        ctx.save_for_backward(*tensors, x.new_empty(gates, dtype=torch.uint8))
        args = dict(x=x, h=h, c=c, weights=weights, options=options)
        return _record(recorder, lstm_rows, _forward_shapes, **args)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        x, h, c, *weights, _ = ctx.saved_tensors
        args: dict[str, Any] = dict(zip(("grad", "grad_h", "grad_c"), grads, strict=True))
        args |= dict(x=x, h=h, c=c, weights=weights, options=ctx.options)
        gradients = _record(ctx.recorder, lstm_rows_backward, _backward_shapes, **args)
        return None, None, None, *gradients


def recorded_lstm(recorder: Recorder, x: Tensor, states: Any, weights: Any, *options: Any) -> Any:
    """Stands in for `torch.lstm`. Under autocast it computes in its weights' precision.

    With packing, dropout or a projection it is left to torch.
    """
    if (
        not recorder.recording
        or isinstance(states, Tensor)
        or (options[2] and options[3] and options[1] > 1)
        or states[0].shape != states[1].shape
    ):
        return torch.lstm(x, states, weights, *options)
    x, h, c = (tensor.to(weights[0].dtype) for tensor in (x, *states))
    saved_rows = h.shape[1] if torch.is_grad_enabled() else 0
    gates = lstm_bytes_per_row(x.shape, h.shape, x.dtype) * saved_rows
    results = _Recorded.apply(recorder, options, gates, x, h, c, *weights)
    if x.dtype != torch.float32 or not torch.is_autocast_enabled(x.device.type):
        return results
    # The plain step's are 16-bit, and on a GPU a dropout's mask depends on its input's width.
    return tuple(result.to(torch.get_autocast_dtype(x.device.type)) for result in results)
