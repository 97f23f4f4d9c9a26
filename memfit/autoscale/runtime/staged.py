"""Replays a traced step in stages, a micro-batch at a time."""

from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.fallbacks import Untraceable, UnusedOutputs
from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.ops.allocation import cut
from memfit.autoscale.runtime.program import Program
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.state.shard import Shard
from memfit.autoscale.state.step import Outcome, tensors_in


class StagedRoute:
    """Changes nothing but the random generators: gradients and buffers come back in the outcome."""

    def __init__(self, trace: Trace, program: Program, shard: Shard | None = None) -> None:
        self.trace, self.program, self._shard = trace, program, shard
        self._store = store_for(trace.device)
        graph, axes = program.partition.graph, program.partition.axes
        self._compiled = dict(zip(trace.graph.outputs, graph.outputs, strict=True))
        self._draws = any(node.random for node in graph.nodes)
        self._read_whole = set(graph.outputs).union(
            *(n.inputs for n in graph.nodes if n.target is not cut or axes[n.output] != 0)
        )

    def run(self, inputs: Any, targets: Any, scale: float) -> Outcome | Untraceable | UnusedOutputs:
        """A loss that runs as it is may turn out not to do what the trace took it to."""
        if not (self._shard and self._draws):
            return self._run(inputs, targets, scale)
        with self._shard.same_random_numbers(self.trace.device):
            return self._run(inputs, targets, scale)

    def _run(
        self, inputs: Any, targets: Any, scale: float
    ) -> Outcome | Untraceable | UnusedOutputs:
        trace, partition = self.trace, self.program.partition
        graph, gathered = partition.graph, trace.gathered_loss
        given = [torch.full((), scale, dtype=torch.float32, device=trace.device)]
        given += tensors_in((inputs, targets if trace.loss_guard else None))
        sources = dict(zip(graph.inputs, given, strict=True)) | graph.captured
        versions = [private.version(sources[value]) for value in trace.writes]
        shard, plain = self._shard, {v: _plain(t) for v, t in sources.items()}
        if shard:
            plain |= shard.joined({v: plain[v] for v in graph.inputs if v in self._read_whole})
        if gathered:
            gathered.targets = shard.joined(targets) if shard else targets
        try:
            with torch.no_grad():
                tensors = self.program.run(plain, self._store, shard)
        finally:
            self._store.flush()
            if gathered:
                gathered.targets = None
        if versions != [private.version(sources[value]) for value in trace.writes]:
            return Untraceable("model", "the loss runs it again")

        def real(value: Value) -> Tensor:
            tensor = tensors[self._compiled[value]]
            # Else a result could change under the caller when buffers or weights are written.
            return (
                tensor.clone() if partition.root_of(self._compiled[value]).node is None else tensor
            )

        def for_source(source: Value, value: Value) -> tuple[Tensor, Tensor]:
            tensor, new = sources[source], real(value)
            return tensor, shard.own_rows(new) if shard and new.shape != tensor.shape else new

        outcome: Outcome | UnusedOutputs = Outcome(private.tree_map_only(Value, real, trace.result))
        if gathered:
            outcome = gathered.take_outcome()
        if not isinstance(outcome, Outcome):
            return outcome
        outcome.gradients += [for_source(*pair) for pair in trace.gradients.items()]
        outcome.writes = [for_source(*pair) for pair in trace.writes.items()]
        return outcome


def _plain(tensor: Tensor) -> Tensor:
    """Without what a subclass adds, such as MONAI's metadata."""
    return tensor if type(tensor) in (Tensor, torch.nn.Parameter) else tensor.as_subclass(Tensor)
