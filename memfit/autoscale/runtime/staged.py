"""Replays a traced step in stages, a micro-batch at a time."""

from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.partition.axes import SplitGraph
from memfit.autoscale.runtime.program import Program
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.schedule.actions import root_of
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.state.shard import Share
from memfit.autoscale.state.step import Outcome, tensors_in


class StagedRoute:
    """Changes nothing but the random generators: gradients and buffers come back in the outcome."""

    def __init__(
        self,
        trace: Trace,
        split: SplitGraph,
        schedule: Schedule,
        device: torch.device,
        share: Share | None = None,
    ) -> None:
        self.trace = trace
        self.program = Program(schedule, split.graph.outputs, split.batch)
        self._whole = split.whole_outputs
        self._device = device
        self._store = store_for(device)
        self._share = share
        self._draws = any(node.random for node in split.graph.nodes)
        self._read_whole = set(split.graph.outputs).union(
            *(n.inputs for n in split.graph.nodes if n.name != "cut" or n.output.axis != 0)
        )

    def run(self, inputs: Any, targets: Any, scale: float) -> Outcome:
        if not (self._share and self._draws):
            return self._run(inputs, targets, scale)
        with self._share.same_random_numbers(self._device):
            return self._run(inputs, targets, scale)

    def _run(self, inputs: Any, targets: Any, scale: float) -> Outcome:
        trace, graph, gathered = self.trace, self.trace.graph, self.trace.gathered_loss
        given = [
            torch.full((), scale, dtype=torch.float32, device=self._device),
            *tensors_in(inputs),
        ]
        given += tensors_in(targets) if trace.loss_guard else []
        sources = dict(zip(graph.inputs, given, strict=True)) | graph.captured
        versions = [private.version(sources[value]) for value in trace.writes]
        share, plain = self._share, {v: _plain(t) for v, t in sources.items()}
        if share:
            plain |= share.joined({v: plain[v] for v in graph.inputs if v in self._read_whole})
        if gathered:
            gathered.targets = share.joined(targets) if share else targets
        try:
            with torch.no_grad():
                tensors = self.program.run(plain, self._store, share)
        finally:
            self._store.flush()
            if gathered:
                gathered.targets = None
        if versions != [private.version(sources[value]) for value in trace.writes]:
            raise UntraceableError("the loss runs it again")

        def real(value: Value) -> Tensor:
            tensor = tensors[self._whole[value]]
            # Else a result could change under the caller when buffers or weights are written.
            return tensor.clone() if root_of(self._whole[value]).node is None else tensor

        def for_source(source: Value, value: Value) -> tuple[Tensor, Tensor]:
            tensor, new = sources[source], real(value)
            return tensor, share.own_rows(new) if share and new.shape != tensor.shape else new

        outcome = (
            gathered.take_outcome()
            if gathered
            else Outcome(private.tree_map_only(Value, real, trace.result))
        )
        outcome.gradients += [for_source(*pair) for pair in trace.gradients.items()]
        outcome.writes = [for_source(*pair) for pair in trace.writes.items()]
        return outcome


def _plain(tensor: Tensor) -> Tensor:
    """Without what a subclass adds, such as MONAI's metadata."""
    return tensor if type(tensor) in (Tensor, torch.nn.Parameter) else tensor.as_subclass(Tensor)
