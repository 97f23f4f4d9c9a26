"""Turns a partition's stages into a table of actions, sizes and times for the search."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import torch

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.device.host_tensor import loaded, offloaded
from memfit.autoscale.ir.graph import Node, Value, values_in
from memfit.autoscale.ops import cost
from memfit.autoscale.ops.allocation import gather
from memfit.autoscale.ops.reductions import statistics_dtype
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.partition.rows import reach
from memfit.autoscale.partition.stages import Stage


class Kind(Enum):
    COMPUTE = "compute"
    STORE = "store"
    LOAD = "load"


class Transfer(NamedTuple):
    """Describes a weight's way to the device, or a gradient's from it, once in a stage."""

    moved: int
    held: int = 0
    """The stage has so many bytes for it, after any cast."""
    passing: int = 0
    """So many more are taken while it arrives."""


@dataclass(slots=True)
class Action:
    """A stage can compute, store or load. Actions and values are named by their index."""

    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float = 0.0
    """Its time for the whole batch, without the cost of the calls."""
    call_seconds: float = 0.0
    node: Node | None = None
    home: int | None = None
    """The stage in which it runs if nothing is recomputed or offloaded."""
    reduced: tuple[int, ...] = ()
    """Outputs that are reduced over the batch. Only the run in the home stage yields them."""
    pinned: bool = False
    """Whether it must run in its home stage."""
    heavy: bool = False
    slices: bool = False
    """Whether its output is a slice of its input, which is copied only if it outlives the stage."""
    workspace: int = 0
    """The workspace's bytes for each piece, in a stage that loops."""
    fixed_workspace: int = 0
    chunk: int = 0
    """If set, the rows that its operator takes at a time."""
    reach: tuple[float, ...] = ()
    """In bands, by how many pieces more than its own it reads each input."""
    row: float = 0.0
    """How many pieces one of its rows spans."""
    band_workspace: int = 0
    """The further bytes of workspace for each piece, where the pieces are bands."""
    band_sums: int = 0
    """Bytes in which one sample's bands are reduced."""
    band_kernels: int = 0
    """Bytes that the libraries keep for good once it has run in bands."""
    transfers: tuple[int, ...] = ()


@dataclass
class ActionTable:
    partition: Partition
    batch: int
    """How many of the smallest pieces there are: samples, or else bands of them."""
    hardware: Hardware
    loops: list[bool] = field(default_factory=list)
    """For each stage, whether it loops over micro-batches. The last one only holds the outputs."""
    actions: list[Action] = field(default_factory=list)
    """Any subset of them can run in this order."""
    values: list[Value | None] = field(default_factory=list)
    """None stands for the offloaded copy of a value."""
    size: list[int] = field(default_factory=list)
    """Each value's bytes on the training device."""
    in_pieces: list[bool] = field(default_factory=list)
    producer: list[int] = field(default_factory=list)
    offloading: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The actions that store and load each value that can be offloaded."""
    outputs: list[int] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)

    def transfers_of(self, actions: Iterable[Action]) -> list[Transfer]:
        return [self.transfers[index] for index in {i for a in actions for i in a.transfers}]

    @cached_property
    def structure(self) -> str:
        """A digest of the actions and their stages, which leaves out every size."""
        work = [a for a in self.actions if a.node]
        wiring = [(a.inputs, a.outputs, a.reduced, a.home, a.pinned, a.chunk > 0) for a in work]
        text = repr((wiring, self.loops, self.in_pieces, self.outputs))
        return hashlib.sha256(text.encode()).hexdigest()

    @cached_property
    def labels(self) -> list[str]:
        """Names for the actions, which count from the latest convolution or matrix product."""
        labels, layer, name, seen = [], 0, "", Counter[str]()
        for action in self.actions:
            if action.heavy:
                layer += 1
                seen.clear()
            if action.node:
                seen[action.node.name] += 1
                name = f"{layer} {action.node.name} {seen[action.node.name]}"
            else:
                name += "+"
            labels.append(name)
        return labels

    def plain_seconds(self, pieces: int = 1) -> float:
        """Return the time of the batch in so many pieces, with every value kept."""
        work = [a for a in self.actions if a.node]
        last_read = {v: a.home for a in sorted(work, key=lambda a: a.home or 0) for v in a.inputs}
        last_read |= dict.fromkeys(self.outputs, len(self.loops))
        copied = [v for a in work if a.slices for v in a.outputs if last_read.get(v) != a.home]
        copying = 2 * sum(self.size[v] for v in copied) / self.hardware.bytes_per_second
        calls = len(copied) * self.hardware.call_seconds
        calls += (pieces - 1) * sum(a.call_seconds for a in work if self.loops[a.home or 0])
        return sum(a.seconds + a.call_seconds for a in work) + copying + calls


def list_actions(
    partition: Partition, stages: list[Stage], hardware: Hardware, device: torch.device
) -> ActionTable:
    batch, banding = partition.batch, partition.banding
    local_batch = _local_batch(partition)
    share = banding.samples / banding.bands / batch  # One piece's share of the whole batch.
    table = ActionTable(
        partition, partition.pieces, hardware, [stage.loops for stage in stages] + [False]
    )
    homes = {node: number for number, stage in enumerate(stages) for node in stage.nodes}
    outputs = [partition.root_of(value) for value in partition.graph.outputs]
    read = set(outputs).union(*partition.sources.values())
    index: dict[Value, int] = {}
    transfers: dict[Node, int] = {}

    def new_value(value: Value | None) -> int:
        size, is_cut = (
            value.nbytes if value and value.device == device else 0,
            value in partition.axes,
        )
        if value and value.node and value.node.target is offloaded:
            size = 0
        if value and value.node and value.node.target is not gather and partition.is_reduced(value):
            size *= statistics_dtype(value.dtype).itemsize // value.dtype.itemsize  # It is a sum.
        table.values.append(value)
        table.size.append(size // batch * local_batch if is_cut else size)
        table.in_pieces.append(is_cut or value is None)
        table.producer.append(len(table.actions))
        return len(table.values) - 1

    for node, inputs in partition.sources.items():
        is_split, results = node in partition.splits, node.results
        reduced = list(filter(partition.is_reduced, results))
        index.update({v: new_value(v) for v in results if v in read or v not in reduced})
        workspace, fixed_workspace = cost.workspace(node, hardware)
        workspace += sum(node.args[key].nbytes for key in partition.compacted_for(node))
        if node.target is not gather:
            fixed_workspace += sum(value.nbytes for value in reduced)
        action = Action(
            Kind.COMPUTE,
            inputs=tuple(index[value] for value in inputs if value.node is not None),
            outputs=tuple(index[value] for value in results if value not in reduced),
            node=node,
            home=homes[node],
            reduced=tuple(index[value] for value in reduced if value in read),
            heavy=cost.flops(node) > 0,
            slices=node.view,
            workspace=int(workspace * share) if is_split else workspace,
            fixed_workspace=fixed_workspace,
            chunk=node.args["chunk"] if spec_of(node).chunked_rows else 0,
        )
        if partition.graph.on_host or node.target is offloaded:
            copies = [node] if node.target is offloaded else map(partition.load_behind, node.inputs)
            numbers = (transfers.setdefault(copy, len(transfers)) for copy in copies if copy)
            action.transfers = tuple(numbers)
        action.pinned = not is_split or bool(action.reduced)
        if node in partition.row_splits:
            _note_bands(action, node, partition, share)
            if spec_of(node).is_convolution:
                action.band_kernels = hardware.banded_convolution_bytes
        table.actions.append(action)
        for value in action.outputs if is_split else ():
            copy = new_value(None)
            table.offloading[value] = len(table.actions), len(table.actions) + 1
            made = table.values[value]
            reordered = made and not partition.lies_together(made, partition.rows.get(made))
            extra = table.size[value] // table.batch if reordered else 0
            for kind, source, result in ((Kind.STORE, value, copy), (Kind.LOAD, copy, value)):
                moving = Action(kind, (source,), (result,), workspace=extra)
                moving.reach, moving.row = (0.0,), action.row
                table.actions.append(moving)
    table.outputs = [index[value] for value in dict.fromkeys(outputs) if value.node is not None]
    table.transfers = [_transfer(partition, node, hardware) for node in transfers]
    set_times(table, hardware)
    return table


def _transfer(partition: Partition, node: Node, hardware: Hardware) -> Transfer:
    if node.target is offloaded:
        return Transfer(node.output.nbytes)
    moved = partition.root_of(node.output).nbytes
    # On a CPU, the mapped file's pages count while they are read.
    copies = (node.target is not loaded) + (hardware.kind == "cpu")
    return Transfer(moved, node.output.nbytes, copies * moved)


def set_times(table: ActionTable, hardware: Hardware) -> None:
    table.hardware, partition = hardware, table.partition
    share = _local_batch(partition) / partition.batch
    for action in table.actions:
        if node := action.node:
            action.seconds = cost.seconds(node, hardware) * (
                share if node in partition.splits else 1
            )
            action.call_seconds = cost.seconds_per_call(node, hardware)
    for value, (store, load) in table.offloading.items():
        seconds = table.size[value] / hardware.offload_bytes_per_second
        table.actions[store].seconds, table.actions[load].seconds = seconds, seconds / 2
        for index in (store, load):
            table.actions[index].call_seconds = 4 * hardware.call_seconds


def _local_batch(partition: Partition) -> int:
    """Return the samples of one process, with its last piece counted as full."""
    return partition.pieces // partition.banding.bands * partition.banding.samples


def _note_bands(action: Action, node: Node, partition: Partition, share: float) -> None:
    bands, window = partition.banding.bands, partition.row_splits[node].window
    reaches: dict[Value, float] = {}
    for key, arg in node.args.items():
        for value in values_in(arg):
            wider = reach(partition, node, key)
            while value.node and partition.is_derived(value.node):
                wider, value = wider + reach(partition, value.node, "self"), value.node.args["self"]
            if value.node:
                reaches[value] = max(reaches.get(value, 0.0), wider * bands)
    action.reach, action.row = tuple(reaches.values()), bands / partition.height_of(node)
    if node.target is not gather:
        action.band_sums = sum(v.nbytes for v in node.results if partition.is_reduced(v))
    # At the border, an input is copied to give it its zeros.
    copied = {*partition.compacted_for(node, in_bands=True), *(window.reads if window else ())}
    copies = sum(node.args[key].nbytes for key in copied - {*partition.compacted_for(node)})
    own = window.workspace * partition.batch if window else 0
    action.band_workspace = int((own + (0 if node.view else copies)) * share)
