"""Calls that must be caught above the dispatcher, where the recorder cannot see them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.recurrent import traced_lstm
from memfit.autoscale.device.torch_private import BatchNorm
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.state.step import tensors_in

_REFUSED: dict[Any, str] = {
    **dict.fromkeys(
        (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr),
        "it reads a tensor's values outside torch",
    ),
    **dict.fromkeys(
        (Tensor.register_hook, Tensor.retain_grad, Tensor.backward, torch.autograd.backward),
        "it hooks into or runs the backward pass",
    ),
    **dict.fromkeys(
        (torch.gru, torch.rnn_tanh, torch.rnn_relu), "it has a recurrent layer other than an LSTM"
    ),
    Tensor.data.__set__: "it assigns to a tensor's .data",  # type: ignore[attr-defined]
    Tensor.grad.__get__: "it reads a tensor's .grad",  # type: ignore[union-attr]
    Tensor.grad.__set__: "it assigns to a tensor's .grad",  # type: ignore[union-attr]
}


@dataclass
class _CumulativeAverage:
    """Stands in for `momentum=None`, which BatchNorm would turn into a new number every step."""

    batches: Tensor


@contextmanager
def cumulative_averages_marked(modules: Iterable[nn.Module]) -> Iterator[None]:
    marked: list[Any] = [
        module
        for module in modules
        if isinstance(module, BatchNorm) and module.momentum is None and module.track_running_stats
    ]
    for module in marked:
        module.momentum = _CumulativeAverage(module.num_batches_tracked)
    try:
        yield
    finally:
        for module in marked:
            module.momentum = None


@contextmanager
def sync_batch_norm_made_plain(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The trace holds the batch of all processes, over which plain BatchNorm is the same."""
    synchronised = [module for module in modules if type(module) is nn.SyncBatchNorm]
    for module in synchronised:
        vars(module)["forward"] = partial(BatchNorm.forward, module)
    try:
        yield
    finally:
        for module in synchronised:
            del vars(module)["forward"]


def _batch_norm(
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | _CumulativeAverage = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """The same operator on every device, where torch would choose cuDNN's or MIOpen's."""
    if training and x.numel() <= x.shape[1]:
        raise ValueError("BatchNorm needs more than one value per channel when training")
    running = [running_mean, running_var]
    if not isinstance(momentum, _CumulativeAverage):
        return torch.native_batch_norm(
            x, weight, bias, running[0], running[1], training, momentum, eps
        )[0]
    if not training:
        return _batch_norm(x, running_mean, running_var, weight, bias, False, 0.0, eps)
    mean, var = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    y = _batch_norm(x, mean, var, weight, bias, True, 1.0, eps)
    for average, observed in zip(running, (mean, var), strict=True):
        average.data.add_((observed - average) / momentum.batches)
    return y


def _instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As GroupNorm, which is plainly per-sample. Torch would fold the batch into channels."""
    if running_mean is not None or x.numel() <= x.shape[0] * x.shape[1]:
        running = (running_mean, running_var)
        return F.instance_norm(x, *running, weight, bias, use_input_stats, momentum, eps)
    # Autocast would run GroupNorm, unlike InstanceNorm, in float32.
    with torch.autocast(x.device.type, enabled=False):
        y = torch.group_norm(x, x.shape[1], None, None, eps)
    per_channel = (-1, *[1] * (x.ndim - 2))
    y = y if weight is None else y * weight.view(per_channel)
    return (y if bias is None else y + bias.view(per_channel)).to(x.dtype)


_REPLACED: dict[Any, Callable[..., Tensor]] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
}


class Interception(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reason = _REFUSED.get(func)
        if func in (torch.tensor, torch.as_tensor, torch.asarray) and _holds_tensors(args):
            reason = "it builds a tensor from a list of tensors"
        if reason:
            self._recorder.refusal = UntraceableError(reason)
            raise self._recorder.refusal
        if func is torch.lstm:
            return traced_lstm(self._recorder, *args)
        return _REPLACED.get(func, func)(*args, **(kwargs or {}))


def _holds_tensors(args: Any) -> bool:
    return any(isinstance(arg, list | tuple) and tensors_in(arg) for arg in args)
