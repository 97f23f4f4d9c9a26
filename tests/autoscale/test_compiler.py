"""Each layer of the compiler by itself, on a graph of five nodes."""

import gc
import json
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from memfit import Autoscaler
from memfit.autoscale.device.hardware import CPU
from memfit.autoscale.driver.compiler import compile_graph
from memfit.autoscale.ir.graph import Graph, Value, aten
from memfit.autoscale.ir.printer import Printer
from memfit.autoscale.ops.allocation import handed_over
from memfit.autoscale.ops.batch_norm import bn_invstd
from memfit.autoscale.ops.reductions import SumOfVectors
from memfit.autoscale.partition.axes import partition_graph
from memfit.autoscale.partition.stages import cut_into_stages
from memfit.autoscale.passes.joining import join_calls
from memfit.autoscale.runtime.program import Program
from memfit.autoscale.runtime.stores import store_for
from memfit.autoscale.schedule import scheduler
from memfit.autoscale.schedule.actions import Kind, list_actions
from memfit.autoscale.schedule.known import KnownSchedules
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.schedule.printer import format_schedule
from memfit.autoscale.schedule.schedule import Schedule
from memfit.autoscale.schedule.scheduler import find_schedule
from memfit.autoscale.schedule.search import Search, SearchSpace
from memfit.autoscale.schedule.stored import schedules_kept_in
from memfit.models import FCHarDNet70
from tests.parity import assert_fully_split, assert_parity, cross_entropy, images, labels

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


def found_for(partition, options, hardware, limit):
    return find_schedule([lambda: partition], options, hardware, HOST, limit, KnownSchedules())


def action_of(schedule, name):
    return next(i for i, a in enumerate(schedule.table.actions) if a.node and a.node.name == name)


def test_the_partition_cuts_the_samples_and_reduces_the_sums(partition):
    nodes = partition.graph.nodes
    assert names(nodes) == ["cut", "exp", "sum", "sub", "mul", "sum"]
    assert [partition.axes.get(node.output) for node in nodes] == [0, 0, None, 0, 0, None]
    assert names(node for node in nodes if partition.is_reduced(node.output)) == ["sum", "sum"]
    assert partition.unsplit == []


def test_compiling_leaves_the_graph_alone_and_the_collector_on():
    graph = centred_squares()
    before = Printer(graph).graph()
    options = Options(None, "auto", True)
    compile_graph(graph, HOST, CPU, options, None, (BATCH, BATCH), True, KnownSchedules())
    assert Printer(graph).graph() == before
    assert gc.isenabled()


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


def test_the_search_narrows_two_stages_where_neither_gains_alone():
    x, row = Value.of(X), Value.of(X[0])
    graph = Graph(inputs=[x], model_inputs=[x])
    y = graph.call(aten.exp.default, x, self=x)
    for _ in range(3):
        total = graph.call(aten.sum.dim_IntList, row, self=y, dim=[0], keepdim=False, dtype=None)
        y = graph.call(aten.sub.Tensor, x, self=y, other=total, alpha=1)
    graph.outputs = [total]
    graph.drop_unused()
    partition, limit = partition_graph(graph, BATCH, BATCH), 1.8 * BATCH * ROW
    schedule = Schedule(list_actions(partition, cut_into_stages(partition), CPU, HOST), BATCH)
    search = Search(schedule, SearchSpace((1, 2, 4, 8), recompute=False, offload=False))
    assert not search.fit(limit)
    assert search.fit_past_a_dead_end(limit)
    assert schedule.peak <= limit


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
    schedule, _ = found_for(partition, options, CPU, limit)
    assert {schedule.table.actions[index].kind for index, _ in schedule.runs()} == kinds
    (given,), (output,) = partition.graph.inputs, partition.graph.outputs
    tensors = {given: X}
    ((result,),) = Program(schedule).run(lambda: tensors, store_for(HOST), None)
    assert set(tensors) == {given, output}
    torch.testing.assert_close(result, (X.exp() - X.exp().sum(0)).square().sum(0))


def test_a_weight_on_calls_changes_the_choice_and_not_the_time_that_is_reported(
    partition, schedule
):
    def found(weight):
        slow = replace(CPU, bytes_per_second=1e7, call_weight=weight)
        plain = Schedule(list_actions(partition, cut_into_stages(partition), slow, HOST), BATCH)
        options = Options(None, "auto", True)
        result, ratio = found_for(partition, options, slow, 0.8 * schedule.peak)
        assert ratio == pytest.approx(result.total_seconds / plain.total_seconds)
        return result

    fastest, fewest_calls = found(1), found(100)
    assert (fastest.recomputed, fastest.offloaded_bytes) == (0, BATCH * ROW)
    assert (fewest_calls.recomputed, fewest_calls.offloaded_bytes) == (1, 0)
    assert fastest.total_seconds < fewest_calls.total_seconds < 1.5 * fastest.total_seconds


def test_the_printers_show_the_cut_axis_and_what_is_kept(partition, schedule):
    printer = Printer(partition.graph, partition.axes)
    assert "%2: float64[8*, 1000] = exp(self=%1)" in printer.graph()
    first_stage = format_schedule(schedule, printer)[:3]
    assert first_stage[0].startswith("stage 0: micro-batches of 1, 0 bytes held")
    assert first_stage[1:] == ["  compute exp -> %2 keep %2", "  compute sum reduce %3"]


def inverse_deviations(graph, var):
    return graph.call(bn_invstd, var, var=[var], eps=[0.5])


def test_small_calls_are_joined_unless_one_needs_the_other_or_a_graph_break_parts_them():
    a, b, late = (Value.of(X[0]) for _ in range(3))
    graph = Graph(captured=[a, b, late])
    first = inverse_deviations(graph, a)
    again = inverse_deviations(graph, first)
    read = graph.call(aten.neg.default, a, self=again)
    beside = inverse_deviations(graph, b)
    graph.add(handed_over, [a], values=[read], workspace=0).pauses = True
    graph.outputs = [again, beside, inverse_deviations(graph, late)]
    join_calls(graph)
    nodes = graph.nodes
    assert names(nodes) == ["bn_invstd", "bn_invstd", "neg", "handed_over", "bn_invstd"]
    assert [nodes[at].args["var"] for at in (0, 1, 4)] == [[a, b], nodes[0].outputs[:1], [late]]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 40])
def test_vectors_that_wait_add_up(count):
    total, rows = SumOfVectors(Value.of(X[0]), count, 0), X.repeat(5, 1)[:count]
    for number, row in enumerate(rows):
        total.add(row.clone(), number, number + 1)
    total.summand(0, 2).mul_(2)  # As another process with the same parts would.
    torch.testing.assert_close(total.result(), 2 * rows.sum(0))


def normalised_layers(count):
    torch.manual_seed(0)
    layers = [
        (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, 10.0**-n, n / 20, n % 3 > 0), nn.ReLU())
        for n in range(1, count + 1)
    ]
    return nn.Sequential(*(layer for block in layers for layer in block)).double()


def test_joined_layers_keep_their_own_settings_and_a_shared_one_is_updated_twice():
    model = normalised_layers(5)
    model[4].eval()
    model[7].momentum = None
    model.append(model[1])
    batch = images(5, 4, 6, 6), labels(5, (6, 6), 4)
    assert_fully_split(assert_parity(model, cross_entropy, *batch, 3, micro_batch=2).plan, 2)


@pytest.mark.slow
def test_searching_again_finds_a_faster_plan_under_the_same_budget(monkeypatch):
    model, batch = FCHarDNet70(19), (torch.empty(8, 3, 256, 256), labels(8, (256, 256), 19))
    seconds, improve = [], Search.improve

    def watched(search, limit):
        seconds.append(search.schedule.total_seconds)
        improve(search, limit)
        seconds.append(search.schedule.total_seconds)
        assert search.schedule.peak <= limit

    monkeypatch.setattr(Search, "improve", watched)
    Autoscaler(model, cross_entropy, budget="103.5MB", offload=False, bands=1).prepare(*batch)
    assert seconds[1] < seconds[0]


class Remembering(dict):
    def put(self, key, content):
        self[key] = json.loads(json.dumps(content))


@pytest.mark.parametrize("bands", [None, 2])
def test_a_stored_schedule_is_exact_and_serves_only_its_own_search(monkeypatch, bands):
    def step(size=8, **options):
        batch = images(5, 4, size, size), labels(5, (size, size), 4)
        options |= dict(budget="min", bands=bands)
        return assert_parity(normalised_layers(3), cross_entropy, *batch, **options).plan

    searches, searched = [], scheduler._searched
    monkeypatch.setattr(scheduler, "_searched", lambda *a: searches.append(a) or searched(*a))
    with schedules_kept_in(cache := Remembering()):
        assert step() == step()
        assert len(searches) == 1
        step(10), step(offload=False)
        assert len(searches) == 3
        next(iter(cache.values()))["peak"] += 1  # As if the model of memory had changed since.
        step()
        assert len(searches) == 4
