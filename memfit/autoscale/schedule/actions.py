"""States a partition's stages in the plain numbers that the search works on."""

from dataclasses import dataclass, field
from enum import Enum

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops import cost
from memfit.autoscale.ops.allocation import gather
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.partition.axes import Partition
from memfit.autoscale.partition.stages import Stage


class Kind(Enum):
    COMPUTE = "compute"
    STORE = "store"
    LOAD = "load"


@dataclass(slots=True)
class Action:
    """Something that a stage can do. Actions and values are named by their index."""

    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float
    """For the whole batch."""
    call_seconds: float
    node: Node | None = None
    home: int | None = None
    """The stage in which it runs if nothing is recomputed or offloaded."""
    reduced: tuple[int, ...] = ()
    """Outputs that are reduced over the batch. Only the run in the home stage yields them."""
    pinned: bool = False
    """It must run in its home stage."""
    heavy: bool = False
    slices: bool = False
    """Its output is a part of its input, and is copied only if it outlives the stage."""
    workspace: int = 0
    """Bytes per sample in a stage that loops."""
    fixed_workspace: int = 0
    chunk: int = 0
    """If set, the rows that its operator takes at a time."""


@dataclass
class ActionTable:
    batch: int
    hardware: Hardware
    loops: list[bool] = field(default_factory=list)
    """For each stage, whether it loops over micro-batches. The last one only holds the outputs."""
    actions: list[Action] = field(default_factory=list)
    """In an order in which any subset of them can run."""
    values: list[Value | None] = field(default_factory=list)
    """None stands for the offloaded copy of a value."""
    size: list[int] = field(default_factory=list)
    """Bytes on the training device."""
    in_pieces: list[bool] = field(default_factory=list)
    producer: list[int] = field(default_factory=list)
    offloading: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The actions that store and load each value that can be offloaded."""
    outputs: list[int] = field(default_factory=list)


def list_actions(
    partition: Partition, stages: list[Stage], hardware: Hardware, device: torch.device
) -> ActionTable:
    batch, local_batch = partition.batch, partition.local_batch
    table = ActionTable(local_batch, hardware, [stage.loops for stage in stages] + [False])
    homes = {node: number for number, stage in enumerate(stages) for node in stage.nodes}
    outputs = [partition.root_of(value) for value in partition.graph.outputs]
    read = {*outputs, *(partition.root_of(value) for node in homes for value in node.inputs)}
    index: dict[Value, int] = {}

    def new_value(value: Value | None) -> int:
        size = value.nbytes if value and value.device == device else 0
        table.values.append(value)
        table.size.append(size // batch * local_batch if value in partition.axes else size)
        table.in_pieces.append(value is None or value in partition.axes)
        table.producer.append(len(table.actions))
        return len(table.values) - 1

    for node in (node for node in partition.graph.nodes if node in homes):
        is_split = node in partition.splits
        reduced = list(filter(partition.is_reduced, node.results))
        index.update({v: new_value(v) for v in node.results if v in read or v not in reduced})
        inputs = dict.fromkeys(partition.root_of(value) for value in node.inputs)
        workspace, fixed_workspace = cost.workspace(node, hardware)
        workspace += sum(node.args[key].nbytes for key in partition.compacted_for(node))
        if node.target is not gather:
            fixed_workspace += sum(value.nbytes for value in reduced)
        action = Action(
            Kind.COMPUTE,
            inputs=tuple(index[value] for value in inputs if value.node is not None),
            outputs=tuple(index[value] for value in node.results if value not in reduced),
            seconds=cost.seconds(node, hardware) * (local_batch / batch if is_split else 1),
            call_seconds=cost.seconds_per_call(node, hardware),
            node=node,
            home=homes[node],
            reduced=tuple(index[value] for value in reduced if value in read),
            heavy=cost.flops(node) > 0,
            slices=node.view,
            workspace=workspace // batch if is_split else workspace,
            fixed_workspace=fixed_workspace,
            chunk=node.args["chunk"] if spec_of(node).chunked_rows else 0,
        )
        action.pinned = not is_split or bool(action.reduced)
        table.actions.append(action)
        for value in action.outputs if is_split else ():
            seconds = table.size[value] / hardware.offload_bytes_per_second
            calls, copy = 4 * hardware.call_seconds, new_value(None)
            table.offloading[value] = len(table.actions), len(table.actions) + 1
            table.actions.append(Action(Kind.STORE, (value,), (copy,), seconds, calls))
            table.actions.append(Action(Kind.LOAD, (copy,), (value,), seconds / 2, calls))
    table.outputs = [index[value] for value in dict.fromkeys(outputs) if value.node is not None]
    return table
