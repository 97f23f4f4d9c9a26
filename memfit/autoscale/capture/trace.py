"""Traces the user's unedited whole-batch step: forward, loss and backward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from memfit.autoscale.capture.fallbacks import Untraceable
from memfit.autoscale.capture.gathered_loss import GatheredLoss
from memfit.autoscale.capture.guard import Guard
from memfit.autoscale.capture.interception import (
    Interception,
    cumulative_averages_marked,
    sync_batch_norm_made_plain,
)
from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Graph, Value
from memfit.autoscale.state.random_state import RandomState
from memfit.autoscale.state.step import Step, leaves_of


@dataclass
class Trace:
    graph: Graph
    """Its inputs are the loss scale, then the tensors of `inputs`, then those of `targets`."""
    device: torch.device
    meter: Meter
    """What the plain step would have allocated."""
    model_guard: Guard
    loss_guard: Guard | None = None
    gathered_loss: GatheredLoss | None = None
    result: Any = None
    """As `Outcome.result`, with values in place of tensors."""
    gradients: dict[Value, Value] = field(default_factory=dict)
    writes: dict[Value, Value] = field(default_factory=dict)


def trace_step(
    step: Step, inputs: Any, targets: Any, hardware: Hardware, gathered: GatheredLoss | None = None
) -> Trace | Untraceable:
    """Leaves weights, buffers, attributes and random state as they were.

    Args:
        gathered: Makes the loss one opaque node instead of tracing it.
    """
    random_state = RandomState(step.device)
    recorder = Recorder(step.device)
    meter = Meter(step.device, hardware)
    trace = Trace(recorder.graph, step.device, meter, Guard(step.model, inputs))
    tracer = _Tracer(step, recorder, trace, random_state)
    try:
        tracer.run(inputs, targets, gathered)
    except UntraceableError as error:  # It has unwound the user's code.
        return Untraceable(tracer.part, str(error))
    finally:
        random_state.restore()
    trace.writes = recorder.aliases.written_inputs()
    if reason := _shared_memory(trace):
        return Untraceable("model", reason)
    results = [leaf for leaf in private.tree_leaves(trace.result) if isinstance(leaf, Value)]
    trace.graph.outputs = [*results, *trace.gradients.values(), *trace.writes.values()]
    trace.graph.drop_unused()
    return trace


@dataclass
class _Tracer:
    step: Step
    recorder: Recorder
    trace: Trace
    random_state: RandomState
    part: Literal["model", "loss"] = "model"

    def run(self, inputs: Any, targets: Any, gathered: GatheredLoss | None) -> None:
        step, trace, recorder = self.step, self.trace, self.recorder
        scale = recorder.placeholder(torch.empty((), dtype=torch.float32, device=step.device))
        fake_inputs = private.tree_map_only(Tensor, self._placeholder, inputs)
        trace.graph.model_inputs = trace.graph.inputs[1:]

        with self._recording("model", trace.model_guard):
            if step.loss_fn is None:
                trace.result = self._values(step.predict(fake_inputs))
                return
            output = step.forward(fake_inputs)

        if gathered:
            trace.gathered_loss = gathered
            roots, seeds = gathered.record(recorder, output, targets, trace.meter)
        else:
            trace.loss_guard = Guard(step.loss_fn, targets)
            fake_targets = private.tree_map_only(Tensor, self._placeholder, targets)
            with self._recording("loss", trace.loss_guard):
                loss, extras = step.loss(output, fake_targets)
                trace.result = self._values((loss, extras))
                roots, seeds = [loss], [scale.to(loss.device, loss.dtype).reshape(loss.shape)]
        del output

        leaves = leaves_of(*roots)
        with (
            private.gradient_hooks_muted(leaves),
            self._recording("model", trace.model_guard),
        ):
            gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
            for leaf, gradient in zip(leaves, gradients, strict=True):
                source = recorder.source(leaf)
                if gradient is not None and source is not None:
                    trace.gradients[source] = recorder.value(gradient)

    def _placeholder(self, tensor: Tensor) -> Tensor:
        """Every process traces the whole batch's step."""
        shard = self.step.shard
        rows = shard.batch if shard and shard.is_part(tensor) else None
        return self.recorder.placeholder(tensor, rows)

    def _values(self, tree: Any) -> Any:
        for leaf in private.tree_leaves(tree):
            if not isinstance(leaf, Tensor | int | float | str | None):
                raise UntraceableError(f"it returns a {type(leaf).__name__}")
        return private.tree_map_only(Tensor, self.recorder.value, tree)

    @contextmanager
    def _recording(self, part: Literal["model", "loss"], guard: Guard) -> Iterator[None]:
        recorder, self.part = self.recorder, part
        try:
            with ExitStack() as stack:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(private.views_replayed())
                stack.enter_context(cumulative_averages_marked(guard.modules))
                if self.step.shard:
                    stack.enter_context(sync_batch_norm_made_plain(guard.modules))
                stack.enter_context(guard.watching())
                for mode in (recorder, self.trace.meter, Interception(recorder)):
                    stack.enter_context(mode)
                yield
            if recorder.refusal:
                raise recorder.refusal
            recorder.check_generators()
            if self.random_state.python_or_numpy_moved():
                raise UntraceableError("it draws Python's or NumPy's random numbers")
            guard.freeze()
        except UntraceableError:
            raise
        except Exception as error:
            # If the fault is in the user's code, it will come up again, unchanged, on real tensors.
            summary = str(error).strip().partition("\n")[0][:160]
            raise UntraceableError(f"tracing it raised {type(error).__name__}: {summary}") from None


def _shared_memory(trace: Trace) -> str | None:
    """The graph takes its inputs to be independent, which is untrue if a written one has a twin."""
    owners: dict[int, list[Value]] = {}
    for value, tensor in trace.graph.captured.items():
        if tensor.numel() and not isinstance(tensor, private.FakeTensor):
            owners.setdefault(tensor.untyped_storage().data_ptr(), []).append(value)
    written = trace.writes.keys()
    if any(len(values) > 1 and not written.isdisjoint(values) for values in owners.values()):
        return "it writes to a tensor that shares its memory with another"
    return None if written.isdisjoint(trace.graph.model_inputs) else "it writes to its inputs"
