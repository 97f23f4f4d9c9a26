"""Calls that must be caught above the dispatcher, where the recorder cannot see them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from memfit.autoscale.capture.instance_norm import recorded_instance_norm
from memfit.autoscale.capture.proposals import pools_proposals, recorded_pooling
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.recurrent import recorded_lstm
from memfit.autoscale.capture.saved import SavedTensors
from memfit.autoscale.capture.shadow import READERS, WRITERS, Shadow
from memfit.autoscale.capture.watch import Watch
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.torch_private import BatchNorm
from memfit.autoscale.state.step import Step


@contextmanager
def layers_adapted(step: Step, interception: "Interception") -> Iterator[None]:
    """A few layers need another `forward` for as long as a call is intercepted."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in step.modules:
        if type(module) is nn.SyncBatchNorm and step.shard:
            # The tape holds the batch of all processes, over which plain BatchNorm is the same.
            forwards[module] = partial(BatchNorm.forward, module)
        elif isinstance(module, nn.TransformerEncoder) and not module.training:
            forwards[module] = partial(_encoded, module.forward, interception)
        elif pools_proposals(module):
            forwards[module] = partial(recorded_pooling, interception.recorder, module)
            interception.recorder.spares_maps = True
    forwards = {m: forward for m, forward in forwards.items() if "forward" not in vars(m)}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _encoded(forward: Callable[..., Any], mode: "Interception", *args: Any, **kwargs: Any) -> Any:
    """Its fast path, which any function mode switches off, has other values in the padding."""
    padding = kwargs.get("src_key_padding_mask", args[2] if len(args) > 2 else None)
    with nullcontext() if padding is None else private.modes_removed(mode):
        return forward(*args, **kwargs)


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


def _reshaped_in_place(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Autograd replays a view's history, from which it would leave out such a step."""
    if not (private.is_a_view(tensor) and tensor.requires_grad):
        return getattr(tensor, f"{name}_")(*args, **kwargs)
    view = getattr(tensor, name)(*args, **kwargs)
    refs = getattr(view, "ref", None), getattr(tensor, "ref", None)
    private.swap(tensor, view)
    for each, ref in zip((tensor, view), refs, strict=True):
        if isinstance(each, Shadow):
            each.ref = ref
    return tensor


class Interception(TorchFunctionMode):
    """While the recorder is off, it only watches whether the step outgrows the one that fitted."""

    def __init__(
        self, recorder: Recorder, saved: SavedTensors, watch: Watch, outgrown: Callable[[], None]
    ) -> None:
        super().__init__()
        self.recorder, self._watch, self._outgrown = recorder, watch, outgrown
        self._saving = torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack)
        self.between_calls: Callable[[], None] = lambda: None
        """This comes before each function that the user's loop calls outside the model."""
        self.is_handling = False
        self._replaced: dict[Any, Callable[..., Any]] = {
            F.batch_norm: _batch_norm,
            F.instance_norm: recorded_instance_norm,
            torch.lstm: partial(recorded_lstm, recorder),
            Tensor.data.__set__: self._set_data,  # type: ignore[attr-defined]
        }
        for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims"):
            self._replaced[getattr(Tensor, f"{name}_")] = partial(_reshaped_in_place, name)
        for name in (*READERS, *WRITERS):
            self._replaced[getattr(Tensor, name)] = partial(self._on_values, name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        recorder, watch = self.recorder, self._watch
        was_handling, self.is_handling = self.is_handling, True
        try:
            if not recorder.is_in_a_call:
                self.between_calls()
            if recorder.is_on:
                result = self._recorded(func, args, kwargs or {})
            else:
                result = func(*args, **(kwargs or {}))
        finally:
            self.is_handling = was_handling
        has_outgrown = recorder.is_in_a_call and watch.note(result) and not recorder.is_on
        # The end of either block would take the recorder's dispatch keys away again.
        if has_outgrown and not (torch.is_inference_mode_enabled() or private.is_transformed()):
            self._outgrown()
        return result

    def _recorded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if private.is_transformed():
            return func(*args, **kwargs)
        if self.recorder.is_in_a_call and any(isinstance(arg, nn.Parameter) for arg in args):
            with private.no_torch_function():
                self.recorder.meet([arg for arg in args if isinstance(arg, Tensor)])
        if not self.recorder.is_in_a_call and private.is_in_a_custom_function():
            self.recorder.before_compiled_code([arg for arg in args if isinstance(arg, Tensor)])
        # The hooks are set for one call at a time, since torch.func refuses to start under any.
        saves = torch.is_grad_enabled() and private.may_hook_saved_tensors()
        is_backward = getattr(func, "__name__", None) in ("backward", "grad")
        with self._saving if saves and not is_backward else nullcontext():
            return self._replaced.get(func, func)(*args, **kwargs)

    def _on_values(self, name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A real tensor too may be waiting for a recorded write."""
        self.recorder.expose([tensor], name, writable=name in WRITERS)
        with private.without_dispatch_modes():
            return getattr(tensor, name)(*args, **kwargs)

    def _set_data(self, tensor: Tensor, data: Any) -> None:
        self.recorder.expose([tensor, data], "an assignment to .data", writable=False)
        with private.without_modes():
            self.recorder.tensors.journal.before_rebinding(tensor)
            private.set_data(tensor, data)
