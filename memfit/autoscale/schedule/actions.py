"""Cuts a split graph into stages, and states it in the plain numbers that the search works on."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum

import torch

from memfit.autoscale.device.hardware import Hardware, flops
from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.partition.axes import SplitGraph


class Kind(Enum):
    COMPUTE = "compute"
    SPILL = "spill"
    LOAD = "load"


@dataclass(slots=True)
class Task:
    """Something that a stage can do. Tasks and values are named by their index."""

    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float
    """For the whole batch."""
    call_seconds: float
    node: Node | None = None
    home: int | None = None
    """The stage in which it runs if nothing is recomputed or offloaded."""
    pools: tuple[int, ...] = ()
    """Pooled outputs. Only the run in the home stage yields them."""
    pinned: bool = False
    """It must run in its home stage."""
    heavy: bool = False
    slices: bool = False
    """Its output is a part of its input, and is copied only if it outlives the stage."""
    workspace: int = 0
    """Bytes per sample in a split stage."""
    fixed_workspace: int = 0
    chunk: int = 0
    """If set, the rows that its operator takes at a time."""


@dataclass
class Stages:
    batch: int
    hardware: Hardware
    split: list[bool] = field(default_factory=list)
    """For each stage, whether it loops over micro-batches. The last one only holds the outputs."""
    tasks: list[Task] = field(default_factory=list)
    """In an order in which any subset of them can run."""
    values: list[Value | None] = field(default_factory=list)
    """None stands for the offloaded copy of a value."""
    size: list[int] = field(default_factory=list)
    """Bytes on the training device."""
    in_pieces: list[bool] = field(default_factory=list)
    producer: list[int] = field(default_factory=list)
    offloading: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The tasks that spill and load each value that can be offloaded."""
    outputs: list[int] = field(default_factory=list)


def is_derived(node: Node) -> bool:
    """A view costs nothing, so it is taken anew wherever it is read, and never stored."""
    if not node.view:
        return False
    source = node.args["self"]
    return source.axis is None or node.output.numel >= source.numel


def root_of(value: Value) -> Value:
    while value.node is not None and is_derived(value.node):
        value = value.node.args["self"]
    return value


def _pooled(node: Node) -> list[Value]:
    return [value for value in node.results if node.split and value.axis is None]


def cut_into_stages(
    split: SplitGraph,
    model_inputs: list[Value],
    hardware: Hardware,
    device: torch.device,
    fine: bool,
) -> Stages:
    """With `fine`, a stage also ends after each convolution or matrix product.

    That lets a step with few pools, or a batch of one, recompute and offload in depth.
    """
    nodes = [node for node in split.graph.nodes if not is_derived(node)]
    outputs = [root_of(value) for value in split.graph.outputs]
    levels = _levels(nodes, set(model_inputs), fine)
    order = sorted(set(levels.values()))
    stage_of = {level: stage for stage, level in enumerate(order)}
    stages = Stages(split.local_batch, hardware, [level % 2 == 1 for level in order] + [False])
    read = {*outputs, *(root_of(value) for node in nodes for value in node.inputs)}
    index: dict[Value, int] = {}

    def new_value(value: Value | None) -> int:
        stages.values.append(value)
        size = value.nbytes if value and value.device == device else 0
        whole = value is None or value.axis is None
        stages.size.append(size if whole else size // split.batch * split.local_batch)
        stages.in_pieces.append(value is None or value.axis is not None)
        stages.producer.append(len(stages.tasks))
        return len(stages.values) - 1

    for node in nodes:
        pools = _pooled(node)
        index.update({v: new_value(v) for v in node.results if v in read or v not in pools})
        inputs = dict.fromkeys(root_of(value) for value in node.inputs)
        workspace, fixed_workspace = hardware.workspace(node)
        if node.name != "gather":
            fixed_workspace += sum(value.nbytes for value in pools)
        task = Task(
            Kind.COMPUTE,
            inputs=tuple(index[value] for value in inputs if value.node is not None),
            outputs=tuple(index[value] for value in node.results if value not in pools),
            seconds=hardware.seconds(node) * (split.local_batch / split.batch if node.split else 1),
            call_seconds=hardware.seconds_per_call(node),
            node=node,
            home=stage_of[levels[node]],
            pools=tuple(index[value] for value in pools if value in read),
            heavy=flops(node) > 0,
            slices=node.view,
            workspace=workspace // split.batch if node.split else workspace,
            fixed_workspace=fixed_workspace,
            chunk=node.args["chunk"] if node.name.startswith("lstm_rows") else 0,
        )
        task.pinned = node.split is None or bool(task.pools)
        stages.tasks.append(task)
        for value in task.outputs if node.split else ():
            seconds = stages.size[value] / hardware.offload_bytes_per_second
            calls = 4 * hardware.call_seconds
            copy = new_value(None)
            stages.offloading[value] = len(stages.tasks), len(stages.tasks) + 1
            stages.tasks.append(Task(Kind.SPILL, (value,), (copy,), seconds, calls))
            stages.tasks.append(Task(Kind.LOAD, (copy,), (value,), seconds / 2, calls))
    stages.outputs = [index[value] for value in dict.fromkeys(outputs) if value.node is not None]
    return stages


def _levels(nodes: list[Node], model_inputs: set[Value], fine: bool) -> dict[Node, int]:
    """Whole operators get even levels, and the micro-batch loops between them odd ones."""
    inputs = {node: [root_of(value) for value in node.inputs] for node in nodes}
    from_model: set[Node] = set()
    for node in nodes:
        if any(value in model_inputs or value.node in from_model for value in inputs[node]):
            from_model.add(node)

    # What depends on the labels alone, such as a count of valid pixels, is pooled first. Then a
    # model without BatchNorm goes forward and back in a single loop: gradient accumulation.
    levels: dict[Node, int] = {}
    ready: dict[Value, int] = defaultdict(int)

    def place(node: Node, floor: int) -> None:
        level = max([floor, *(ready[value] for value in inputs[node])])
        levels[node] = level + (level % 2 != (node.split is not None))
        for value in node.results:
            ready[value] = levels[node] + (value in _pooled(node))

    for node in nodes:
        if node not in from_model:
            place(node, 0)
    start = max((ready[value] for node in levels for value in _pooled(node)), default=0)
    last_draw = 0
    for node in nodes:
        place(node, max(start if node in from_model else 0, last_draw if node.random else 0))
        if node.random:
            last_draw = levels[node]
        if fine and flops(node):
            start = max(start, levels[node] + 1)

    # Masks, casts of weights and the like wait until they are needed.
    needed: dict[Node | None, int] = {}
    next_draw = max(levels.values(), default=0)
    for node in reversed(nodes):
        early = node in from_model or _pooled(node) or _reads_pieces_whole(node, inputs[node])
        if node in needed and not early:
            level = min(needed[node], next_draw) if node.random else needed[node]
            levels[node] = level - (level % 2 != (node.split is not None))
        if node.random:
            next_draw = levels[node]
        for value in inputs[node]:
            level = levels[node] - (value.node is not None and value in _pooled(value.node))
            needed[value.node] = min(needed.get(value.node, level), level)
    return levels


def _reads_pieces_whole(node: Node, inputs: list[Value]) -> bool:
    return node.split is None and any(value.node and value.node.split for value in inputs)
