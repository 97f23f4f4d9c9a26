"""Each layer of the compiler by itself, on a graph of five nodes."""

import math

import pytest
import torch

from memfit.autoscale.device.hardware import CPU
from memfit.autoscale.ir.graph import Graph, Value, aten
from memfit.autoscale.ir.printer import Printer
from memfit.autoscale.partition.axes import partition_graph
from memfit.autoscale.partition.stages import cut_into_stages
from memfit.autoscale.runtime.program import Program
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.schedule.actions import Kind, list_actions
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.printer import format_schedule
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.scheduler import find_schedule
from memfit.autoscale.schedule.search import Search, SearchSpace

HOST = torch.device("cpu")
BATCH, WIDTH = 8, 1000
ROW = WIDTH * 8
X = torch.randn(BATCH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def centred_squares():
    """The sum over the samples of `(exp(x) - exp(x).sum(0))²`, which needs two passes."""
    x, row = Value.of(X), Value.of(X[0])
    graph = Graph(inputs=[x], model_inputs=[x])
    over_samples = dict(dim=[0], keepdim=False, dtype=None)
    y = graph.call(aten.exp.default, x, self=x)
    total = graph.call(aten.sum.dim_IntList, row, self=y, **over_samples)
    centred = graph.call(aten.sub.Tensor, x, self=y, other=total, alpha=1)
    squares = graph.call(aten.mul.Tensor, x, self=centred, other=centred)
    graph.outputs = [graph.call(aten.sum.dim_IntList, row, self=squares, **over_samples)]
    return graph


def names(nodes):
    return [node.name for node in nodes]


@pytest.fixture
def partition():
    return partition_graph(centred_squares(), BATCH, BATCH)


@pytest.fixture
def schedule(partition):
    return Schedule(list_actions(partition, cut_into_stages(partition), CPU, HOST), 1)


def action_of(schedule, name):
    return next(i for i, a in enumerate(schedule.table.actions) if a.node and a.node.name == name)


def test_the_partition_cuts_the_samples_and_reduces_the_sums(partition):
    nodes = partition.graph.nodes
    assert names(nodes) == ["cut", "exp", "sum", "sub", "mul", "sum"]
    assert [partition.axes.get(node.output) for node in nodes] == [0, 0, None, 0, 0, None]
    assert names(node for node in nodes if partition.is_reduced(node.output)) == ["sum", "sum"]
    assert partition.unsplit == []


def test_the_partition_leaves_its_graph_alone():
    graph = centred_squares()
    before = Printer(graph).graph()
    partition_graph(graph, BATCH, BATCH)
    assert Printer(graph).graph() == before


def test_an_operator_across_samples_gets_its_input_gathered():
    graph = centred_squares()
    x, y = graph.inputs[0], graph.nodes[0].output
    graph.outputs = [graph.call(aten.cumsum.default, x, self=y, dim=0, dtype=None)]
    graph.drop_unused()
    partition = partition_graph(graph, BATCH, BATCH)
    assert names(partition.graph.nodes) == ["cut", "exp", "gather", "cumsum"]
    assert names(partition.unsplit) == ["cumsum"]


def test_a_stage_ends_where_a_reduction_is_needed(partition):
    stages = [(names(stage.nodes), stage.loops) for stage in cut_into_stages(partition)]
    assert stages == [(["exp", "sum"], True), (["sub", "mul", "sum"], True)]


def test_a_schedule_holds_a_value_until_it_is_recomputed_and_can_take_that_back(schedule):
    kept = schedule.peak, schedule.total_seconds
    assert list(schedule.held) == [0, (BATCH + 1) * ROW, ROW]
    schedule.add(action_of(schedule, "exp"), 1)
    schedule.settle()
    assert (list(schedule.held), schedule.recomputed) == ([0, ROW, ROW], 1)
    assert schedule.peak < kept[0]
    assert schedule.total_seconds > kept[1]
    schedule.revert()
    assert (schedule.peak, schedule.total_seconds, schedule.recomputed) == (*kept, 0)


@pytest.mark.parametrize(
    ("recompute", "offload", "expected"),
    [
        (True, False, (True, 1, 0)),
        (False, True, (True, 0, BATCH * ROW)),
        (False, False, (False, 0, 0)),
    ],
)
def test_the_search_uses_only_the_means_that_it_is_given(schedule, recompute, offload, expected):
    fits = Search(schedule, SearchSpace((1,), recompute, offload)).fit(0.8 * schedule.peak)
    assert (fits, schedule.recomputed, schedule.offloaded_bytes) == expected


def test_the_search_spends_spare_memory_on_speed(schedule):
    search = Search(schedule, SearchSpace((1, 2, 4, 8), True, False))
    assert search.fit(0.8 * schedule.peak)
    search.relax(100 * BATCH * ROW)
    assert (schedule.recomputed, schedule.micro_batches) == (0, [8, 8])


@pytest.mark.parametrize(
    ("options", "limit", "kinds"),
    [
        (Options(3, False, False), math.inf, {Kind.COMPUTE}),
        (Options(None, True, False), None, {Kind.COMPUTE}),
        (Options(None, False, True), None, set(Kind)),
    ],
)
def test_the_program_computes_the_graph_and_keeps_nothing_else(partition, options, limit, kinds):
    schedule, _ = find_schedule([partition], options, CPU, HOST, limit)
    assert {schedule.table.actions[index].kind for index, _ in schedule.runs()} == kinds
    (given,), (output,) = partition.graph.inputs, partition.graph.outputs
    tensors = {given: X}
    ((result,),) = Program(schedule).run(lambda: tensors, store_for(HOST), None)
    assert set(tensors) == {given, output}
    torch.testing.assert_close(result, (X.exp() - X.exp().sum(0)).square().sum(0))


def test_the_printers_show_the_cut_axis_and_what_is_kept(partition, schedule):
    printer = Printer(partition.graph, partition.axes)
    assert "%2: float64[8*, 1000] = exp(self=%1)" in printer.graph()
    first_stage = format_schedule(schedule, printer)[:3]
    assert first_stage[0].startswith("stage 0: micro-batches of 1, 0 bytes held")
    assert first_stage[1:] == ["  compute exp -> %2 keep %2", "  compute sum reduce %3"]
