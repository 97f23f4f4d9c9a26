"""Measures a step that cannot be traced, by rehearsing it on two samples."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.snapshot import rehearsal
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.device.torch_private import tree_leaves, version
from memfit.autoscale.eager.recompute import Forward, forward_wrapped
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.errors import OffloadError, is_out_of_memory
from memfit.autoscale.runtime.stores import Store
from memfit.autoscale.state.step import Step, batch_size, samples

_SAMPLES = 2  # BatchNorm after global pooling refuses one.
_SEGMENTS = 6


@dataclass(frozen=True)
class Measurement:
    kept: float
    """Bytes per sample at the peak, with saved tensors in memory."""
    offloaded: float
    """The same, with them offloaded."""
    stored: float
    """Bytes per sample that go to the store."""
    fixed: int
    convolutions: int


class Probe:
    """Rehearses with offload if it may, so that measuring needs no more memory than any plan."""

    def __init__(
        self, step: Step, inputs: Any, targets: Any, hardware: Hardware, store: Store | None
    ) -> None:
        self._step, self._hardware, self._store = step, hardware, store
        self._allocated: dict[nn.Module, int] = {}
        self._unrepeatable: set[nn.Module] = set()
        size = batch_size(inputs)
        if size > _SAMPLES:
            self._batch = samples((inputs, targets), size, 0, _SAMPLES)
            try:
                self.plain = self.measure()
                return
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, OffloadError):
                    raise
        # Either the code needs its whole batch, or it has a fault that the user should now see.
        self._batch = inputs, targets
        self.plain = self.measure()

    def segments(self) -> list[nn.Module]:
        """The largest modules that each allocate a small share of what the model does."""
        model = self._step.model
        share = self._allocated.get(model, 0) / _SEGMENTS
        chosen: dict[nn.Module, None] = {}

        def choose(module: nn.Module) -> None:
            children = list(module.children())
            size = self._allocated.get(module, 0)
            # A chain of single layers can be cut no further.
            small = size <= share or not any(any(child.children()) for child in children)
            if size and small and module is not model and module not in self._unrepeatable:
                if children or isinstance(module, nn.RNNBase):
                    chosen[module] = None
            else:
                for child in children:
                    choose(child)

        choose(model)
        return list(chosen)

    def measure(self, segments: Sequence[nn.Module] = ()) -> Measurement:
        step = self._step
        weights = [p for p in step.model.parameters() if p.requires_grad and step.loss_fn]
        shapes = {shape for p in weights for shape in (tuple(p.shape), tuple(p.shape)[::-1])}
        kept, offloaded = (Meter(step.device, self._hardware, shapes) for _ in range(2))
        inputs, targets = self._batch
        stored = 0

        def on_offload(tensor: Tensor, copy: object) -> None:
            nonlocal stored
            stored += tensor.nbytes
            kept.hold(tensor, copy)

        route = EagerRoute(step, segments, self._store, on_offload=on_offload, quiet=True)
        with ExitStack() as stack:
            for module in () if segments else step.model.modules():
                stack.enter_context(forward_wrapped(module, partial(self._watched, kept)))
            with rehearsal([step.model, step.loss_fn], step.device), kept, offloaded:
                route.run(inputs, targets, 1.0)
        count = batch_size(inputs)
        fixed = kept.fixed_workspace + sum(weight.nbytes for weight in weights)
        return Measurement(
            kept.peak / count, offloaded.peak / count, stored / count, fixed, len(kept.convolutions)
        )

    def _watched(self, meter: Meter, module: nn.Module, forward: Forward) -> Forward:
        def describe(arguments: Any) -> list[Any]:
            leaves = tree_leaves(arguments)
            return [(id(x), version(x)) if isinstance(x, Tensor) else id(x) for x in leaves]

        def watched(*args: Any, **kwargs: Any) -> Any:
            before, allocated = describe((args, kwargs)), meter.allocated
            result = forward(*args, **kwargs)
            self._allocated[module] = self._allocated.get(module, 0) + meter.allocated - allocated
            plain = all(
                isinstance(x, Tensor | int | float | str | None)
                for x in tree_leaves((args, kwargs))
            )
            if not plain or describe((args, kwargs)) != before:
                self._unrepeatable.add(module)
            return result

        return watched
