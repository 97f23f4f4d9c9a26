"""Runs an operator's call in every way that its rules allow, and compares that with torch's result.

A plan uses one split of an operator, along the axis where its batch happens to lie. Here each split
is tried, through the instructions that a program would run.
"""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import Graph, aten, is_strided, node_of_call
from memfit.autoscale.ops import rules
from memfit.autoscale.ops.losses import MEAN
from memfit.autoscale.ops.reductions import Sum, narrow
from memfit.autoscale.ops.spec import spec_of, unchanged
from memfit.autoscale.ops.windows import rows_of
from memfit.autoscale.partition.partition import Banding, Partition, aligned_inputs, cut_inputs
from memfit.autoscale.runtime.calls import BandCall, Call
from memfit.autoscale.runtime.instructions import Band, Frame
from tests.parity import TOLERANCE

_MOST_BANDS = 12


def difference(actual, expected):
    """Return what is wrong with `actual`, if anything. Float32 gets a tolerance of its own."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype} {[*actual.shape]} for {expected.dtype} {[*expected.shape]}"
    if torch.equal(actual, expected):
        return None
    if not (expected.is_floating_point() or expected.is_complex()):
        return "other integers"
    tolerance = max(TOLERANCE, 100 * torch.finfo(expected.dtype).eps)
    largest = max(1.0, expected.abs().nan_to_num(0, 0, 0).max().item())
    if torch.allclose(actual, expected, 0, tolerance * largest, equal_nan=True):
        return None
    return f"off by {(actual - expected).abs().max() / largest:.1e}"


def _copy(tensor):
    """Copy a tensor with its strides."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class Splitting(private.TorchDispatchMode):
    """Checks each distinct call that is made under it."""

    def __init__(self):
        super().__init__()
        self.faults = []
        self.exercised = set()
        """The operators that have run in pieces, each with "splits" or "bands"."""
        self._seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not _is_recordable(op, tensors):
            return op(*args, **kwargs)
        layouts = tree_map_only(
            torch.Tensor, lambda t: (t.dtype, t.shape, t.stride()), (args, kwargs)
        )
        if (call := f"{op}{layouts}") in self._seen:
            return op(*args, **kwargs)
        self._seen.add(call)
        before = tree_map_only(torch.Tensor, _copy, (args, kwargs))
        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if all(each is None or _is_plain(each) for each in results) and any(
            map(_is_plain, results)
        ):
            after = private.named_arguments(op, args, kwargs)
            try:
                faults = list(self._check(*_canonical(op, *before, results), results, after))
            except Exception as error:
                faults = [repr(error)]
            self.faults += [f"{call}: {fault}" for fault in faults]
        return result

    def _check(self, op, args, kwargs, results, after):
        def fresh():
            node = node_of_call(op, args, kwargs, filter(_is_plain, results))
            values = iter(node.outputs)
            node.outputs = [None if result is None else next(values) for result in results]
            given = tree_leaves(private.named_arguments(op, args, kwargs))
            return node, dict(zip(node.inputs, filter(_is_plain, given), strict=True))

        spec = spec_of(fresh()[0])
        has_rule = spec.splits is not rules.whole or spec.lower is not unchanged
        if not has_rule or "empty" in str(op):
            return
        expected = results + [after[name] for name in spec.hidden_writes]
        if "nll_loss" in str(op) and "forward" in str(op) and after["reduction"] != MEAN:
            expected.pop()  # Nothing reads it.
        for lower in dict.fromkeys([spec.lower, spec.lower_for_bands]):
            if lower is unchanged and spec.lower is not unchanged:
                continue
            graph, (node, tensors) = Graph(), fresh()
            if lower is not spec.lower and not node.output.numel:
                continue
            outputs = lower(graph, node)
            for part in graph.nodes:
                frame = Frame(tensors, None, 1, 0, 1)
                Call(part, Partition(graph, 1, 1)).run(frame)
                yield from self._check_splits(part, tensors)
                if lower is spec.lower_for_bands or spec.lower_for_bands is unchanged:
                    yield from self._check_bands(part, tensors)
            for position, (value, wanted) in enumerate(zip(outputs, expected, strict=False)):
                is_read = value and wanted is not None and wanted.numel()
                if is_read and (fault := difference(tensors[value], wanted)):
                    yield f"lowered, output {position} is {fault}"

    def _check_splits(self, node, tensors):
        for split in spec_of(node).splits(node):
            lengths = [value.shape[axis] for value, axis in _cut(node, split)]
            if all(lengths) and (batch := math.gcd(*lengths)) > 1:
                yield from _compared(node, split, _by_samples(node, split, tensors, batch), tensors)
                self.exercised.add((node.target, "splits"))

    def _check_bands(self, node, tensors):
        if not all(value.numel for value in (*node.inputs, *node.results)):
            return
        if spec_of(node).bands is rules.whole or any(tensors[v].isnan().any() for v in node.inputs):
            return  # A step with a NaN is skipped, wherever that spreads to.
        for split in spec_of(node).bands(node):
            aligned = [*aligned_inputs(node, split), *_cut_outputs(node, split)]
            heights = {value.shape[axis] for value, axis in aligned}
            if len(heights) == 1 and (height := min(heights)) > 1:
                for count in {2, min(height, _MOST_BANDS)}:
                    yield from _compared(
                        node, split, _by_bands(node, split, tensors, count), tensors
                    )
                self.exercised.add((node.target, "bands"))


def _is_plain(tensor):
    return is_strided(tensor) and tensor.dtype != torch.complex32


def _is_recordable(op, tensors):
    """An in-place call reaches the rules as its out-of-place variant, and a random one never."""
    if private.written_arguments(op):
        return False
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op):
        return False
    return all(
        _is_plain(t) and not (t.is_conj() or t.is_neg() or t._is_zerotensor()) for t in tensors
    )


def _canonical(op, args, kwargs, results):
    """Write a view as a graph holds it."""
    if op in (aten.view.default, aten._unsafe_view.default):
        return aten.reshape.default, (args[0], [*results[0].shape]), {}
    if op is aten.expand.default:
        return op, (args[0], [*results[0].shape]), {}
    if op is aten.permute.default:
        return op, (args[0], [dim % args[0].ndim for dim in args[1]]), {}
    return op, args, kwargs


def _cut_outputs(node, split):
    pairs = zip(node.outputs, split.outputs, strict=True)
    return [(value, axis) for value, axis in pairs if value and isinstance(axis, int)]


def _cut_inputs(node, split):
    return [(value, axis) for value, axis in cut_inputs(node, split) if axis is not None]


def _cut(node, split):
    return _cut_inputs(node, split) + _cut_outputs(node, split)


def _compared(node, split, made, tensors):
    if node.name == "blank":  # It holds no values.
        made = {value: tensor.copy_(tensors[value]) for value, tensor in made.items()}
    for position, value in enumerate(node.outputs):
        if value and (fault := difference(made[value], tensors[value])):
            yield f"{node.name} cut along {split.inputs}, output {position} is {fault}"


def _joined(node, split, pieces, frame):
    whole = {value: reduction.result() for value, reduction in frame.reductions.items()}
    for value, axis in _cut_outputs(node, split):
        whole[value] = torch.cat([piece[value] for piece in pieces], axis)
    return whole


def _by_samples(node, split, tensors, batch):
    """Run it on the first sample, and then on the others."""
    partition = Partition(Graph(), batch, batch, axes=dict(_cut(node, split)), splits={node: split})
    call = Call(node, partition, list(filter(partition.is_reduced, node.results)))
    frame, pieces = Frame({}, None, batch, 0, batch), []
    for frame.start, frame.stop in ((0, 1), (1, batch)):
        frame.tensors = {value: tensors[value] for value in node.inputs}
        for value, axis in _cut_inputs(node, split):
            frame.tensors[value] = narrow(tensors[value], axis, batch, frame.start, frame.stop)
        call.run(frame)
        pieces.append(frame.tensors)
    return _joined(node, split, pieces, frame)


def _by_bands(node, split, tensors, count):
    """Run it on each band, with no rows but those that it asks for."""
    rows, made = dict(_cut(node, split)), dict(_cut_outputs(node, split))
    one_piece = rules.Split({}, (Sum,) * len(node.outputs))
    partition = Partition(Graph(), 1, 1, Banding(count, 2), axes=dict(rows), rows=rows)
    partition.splits[node], partition.row_splits[node] = one_piece, split
    call = BandCall(node, partition, list(filter(partition.is_reduced, node.results)))
    frame, pieces = Frame({}, None, 1, 0, 1, stop=1), []
    for index in range(count):
        band = frame.band = Band(index, count)
        for value, axis in made.items():
            band.need(value, band.own(value.shape[axis]))
        call.ask(band)
        frame.tensors = {value: tensors[value] for value in node.inputs}
        for value, axis in _cut_inputs(node, split):
            frame.tensors[value] = rows_of(tensors[value], axis, 0, band.rows[value])
        call.run(frame)
        pieces.append(frame.tensors)
    return _joined(node, split, pieces, frame)
