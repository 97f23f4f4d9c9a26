"""Records an LSTM as one operator for each pass."""

from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.device.torch_private import tree_map_only
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.ops.recurrent import (
    Options,
    lstm_bytes_per_row,
    lstm_rows,
    lstm_rows_backward,
    results_like,
)

_CHUNK_BYTES = 64 * 10**6
"""Where planning starts from. The plan sets the size in the end."""


def _record(recorder: Recorder, op: Any, results: list[Tensor], **args: Any) -> tuple[Tensor, ...]:
    values = tree_map_only(Tensor, recorder.value, args)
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
        results = results_like(x, h, options)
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
