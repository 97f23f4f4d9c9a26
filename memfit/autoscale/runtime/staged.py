"""Computes a tape in stages, a micro-batch at a time."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.ops.allocation import cut
from memfit.autoscale.runtime.program import Program
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.state.shard import Shard


class StagedRoute:
    """It changes nothing, so it can be started again."""

    def __init__(
        self, trace: Trace, program: Program, device: torch.device, shard: Shard | None = None
    ) -> None:
        self.trace, self.program, self._shard = trace, program, shard
        self._store = store_for(device)
        graph, axes = program.partition.graph, program.partition.axes
        self._values = {slot: value for value, slot in trace.slots.items()}
        self._read_whole = set(graph.outputs).union(
            *(n.inputs for n in graph.nodes if n.target is not cut or axes[n.output] != 0)
        )
        self._is_input = [program.partition.root_of(v).node is None for v in graph.outputs]

    def run(self, tape: Tape, early: Collection[int] = ()) -> Iterator[list[Tensor]]:
        """Yield what each graph break waits for. The tape may grow in between.

        Before those, it yields an empty list after each number of stages in `early`.
        """
        return self.run_on(tape, tape.inputs, early)

    def run_on(
        self, tape: Tape, inputs: dict[int, Tensor], early: Collection[int] = ()
    ) -> Iterator[list[Tensor]]:
        joined: dict[Value, Tensor] = {}

        def sources() -> dict[Value, Tensor]:
            self.trace.take_numbers(tape)
            given = {self._values[slot]: t for slot, t in inputs.items() if slot in self._values}
            for value, tensor in given.items() if self._shard else ():
                if (
                    value in self._read_whole
                    and value not in joined
                    and tensor.shape != value.shape
                ):
                    joined[value] = self._shard.joined(tensor)  # type: ignore[union-attr]
            return given | joined

        steps = self.program.run(sources, self._store, self._shard, early)
        try:
            for _ in range(
                len(early) + sum(node.pauses for node in self.program.partition.graph.nodes)
            ):
                yield next(steps)
            outputs = next(steps)
        finally:
            self._store.flush()
            del steps
        # Else a result could change under the caller when buffers or weights are written.
        pairs = zip(outputs[: len(self.trace.output_slots)], self._is_input, strict=False)
        yield [tensor.clone() if shared else tensor for tensor, shared in pairs]
