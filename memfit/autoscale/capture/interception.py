"""Calls that must be caught above the dispatcher, where the recorder cannot see them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.recurrent import recorded_lstm
from memfit.autoscale.capture.shadow import READERS, WRITERS
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.torch_private import BatchNorm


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
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """The same operator on every device, where torch would choose cuDNN's or MIOpen's."""
    statistics = running_mean, running_var
    if (training and x.numel() <= x.shape[1]) or not x.numel():  # Torch has words for these.
        return F.batch_norm(x, *statistics, weight, bias, training, momentum, eps)
    return torch.native_batch_norm(x, weight, bias, *statistics, training, momentum, eps)[0]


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
        if weight is not None and bias is not None and weight.dtype == bias.dtype == x.dtype:
            return torch.group_norm(x, x.shape[1], weight, bias, eps)
        y = torch.group_norm(x, x.shape[1], None, None, eps)
    per_channel = (-1, *[1] * (x.ndim - 2))
    y = y if weight is None else y * weight.view(per_channel)
    return (y if bias is None else y + bias.view(per_channel)).to(x.dtype)


class Interception(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._replaced: dict[Any, Callable[..., Any]] = {
            F.batch_norm: _batch_norm,
            F.instance_norm: _instance_norm,
            torch.lstm: partial(recorded_lstm, recorder),
            Tensor.data.__set__: self._set_data,  # type: ignore[attr-defined]
        }
        for name in (*READERS, *WRITERS):
            self._replaced[getattr(Tensor, name)] = partial(self._on_numbers, name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replaced.get(func, func)(*args, **(kwargs or {}))

    def _on_numbers(self, name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A real tensor too may be waiting for a recorded write."""
        self._recorder.expose([tensor], name, writable=name in WRITERS)
        with private.without_dispatch_modes():
            return getattr(tensor, name)(*args, **kwargs)

    def _set_data(self, tensor: Tensor, data: Any) -> None:
        self._recorder.expose([tensor, data], "an assignment to .data", writable=False)
        with private.without_modes():
            self._recorder.tensors.journal.before_rebinding(tensor)
            private.set_data(tensor, data)
