"""Turns a tape into a graph of operators without side effects."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from memfit.autoscale.capture.aliases import Aliases
from memfit.autoscale.capture.effects import add_draw
from memfit.autoscale.capture.signature import Signature
from memfit.autoscale.capture.tape import Call, GraphBreak, Input, Tape
from memfit.autoscale.ir.graph import Graph, Number, Value
from memfit.autoscale.ops.allocation import handed_over, overwritten
from memfit.autoscale.ops.spec import spec_of


class EagerPart(NamedTuple):
    """Describes the memory that the user's code takes after a graph break."""

    peak: int
    held: Value
    """It holds so many bytes while the program goes on."""


@dataclass
class Trace:
    """It holds no tensor, and serves every tape of the same structure."""

    graph: Graph = field(default_factory=Graph)
    slots: dict[Value, int] = field(default_factory=dict)
    """Where on the tape each of the graph's inputs and captured values is."""
    numbers: list[tuple[Number, int, str]] = field(default_factory=list)
    """Each scalar argument comes with its call's position on the tape, and its name."""
    output_slots: tuple[int, ...] = ()
    """Any further output only stands for memory that the user's code holds."""

    def take_numbers(self, tape: Tape) -> None:
        """Take the scalar arguments from the calls that this tape has made so far.

        The others lose their values, so that no stage can read one of an earlier step.
        """
        entries = tape.entries
        for number, position, name in self.numbers:
            if position < len(entries):
                number.value = entries[position].arguments[name]  # type: ignore[union-attr]
            elif hasattr(number, "value"):
                del number.value


def whole_trace(tape: Tape, eager_parts: Iterable[EagerPart]) -> Trace:
    """Trace a finished tape, with room for the code that follows each graph break."""
    calls = list(tape.calls())[:-1]
    calls = [c for c in calls if c.position >= tape.start or not isinstance(c.what, GraphBreak)]
    return _Tracer(tape, eager_parts).trace(calls, tape.wanted)


def partial_trace(tape: Tape, slots: Sequence[int]) -> Trace:
    """Computes those slots from the tape's inputs, without stopping at a graph break."""
    return _Tracer(tape, ()).trace(tape.needed_for(slots), slots)


class _Tracer:
    def __init__(self, tape: Tape, eager_parts: Iterable[EagerPart]) -> None:
        self._tape, self._eager_parts = tape, iter(eager_parts)
        self._held: list[Value] = []
        self._trace = Trace()
        self._graph = self._trace.graph
        self._aliases = Aliases(self._graph)

    def trace(self, calls: Iterable[Call], outputs: Sequence[int]) -> Trace:
        graph = self._graph
        for call in calls:
            first = len(graph.nodes)
            if isinstance(call.what, Input):
                self._input(call.what, call.results[0])
            elif isinstance(call.what, GraphBreak):
                self._break(call.operands)
            else:
                self._call(call.what, call)
                for node in graph.nodes[first:]:
                    node.place, node.position = call.what.place, call.position
        graph.outputs = [self._aliases.read(slot) for slot in outputs] + self._held
        self._trace.output_slots = tuple(outputs)
        graph.drop_unused()
        return self._trace

    def _input(self, what: Input, slot: int) -> None:
        graph, value = self._graph, what.meta.value.like()
        (graph.captured if what.role == "other" else graph.inputs).append(value)
        if what.role == "model":
            graph.model_inputs.append(value)
        self._trace.slots[value] = slot
        self._aliases.define(slot, value)

    def _break(self, slots: Sequence[int]) -> None:
        """The user's code gets copies, which it may change."""
        graph, copies = self._graph, []
        for slot in slots:
            like = self._tape.metas[slot].value.like(dtype=self._tape.metas[slot].dtype)
            copies.append(
                graph.call(overwritten, like, self=self._aliases.read(slot), **like.layout)
            )
        # The peak includes all that this call reads and makes, so the rest may be negative.
        peak, held = next(self._eager_parts)
        counted = (value for value in (*copies, *self._held, held) if value.device == held.device)
        workspace = peak - sum(value.nbytes for value in counted)
        node = graph.add(handed_over, [held], values=copies, held=self._held, workspace=workspace)
        node.pauses, self._held = True, node.results

    def _call(self, signature: Signature, call: Call) -> None:
        aliases, numbers = self._aliases, signature.new_numbers()
        self._trace.numbers += [(number, call.position, name) for name, number in numbers.items()]
        if signature.views is not None:
            for slot, steps in zip(call.results, signature.views, strict=True):
                aliases.define_view(slot, call.operands[0], steps, numbers)
            return
        values = [aliases.read(slot) for slot in call.operands]
        node = signature.node(values)
        node.args |= numbers
        spec = spec_of(node)
        if signature.random:  # Its generator's state is its last operand.
            first = signature.operands[0] if signature.operands else None
            lowered = add_draw(self._graph, node, signature.op, first, values[-1])
        else:
            lowered = spec.lower(self._graph, node)

        count = len(signature.results)
        results = [value for value in lowered[:count] if value]
        if signature.target is not None:
            aliases.write(call.operands[signature.target], results[0])
            return
        for name, value in zip(spec.hidden_writes, lowered[count:], strict=False):
            if value is not None:
                aliases.write(call.operands[signature.arguments[name].index], value)
        for slot, value in zip(call.results, results, strict=False):
            aliases.define(slot, value)
