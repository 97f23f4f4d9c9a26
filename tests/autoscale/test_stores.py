"""Offload: the scratch file, and the host store with the simulated GPU's streams."""

import ast
import gc
import inspect
import shutil
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from memfit import Autoscaler, BudgetError
from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.device import accelerator, host
from memfit.autoscale.device.hardware import CPU, GPU
from memfit.autoscale.errors import OffloadError
from memfit.autoscale.ir.graph import Graph
from memfit.autoscale.ops.reductions import Moments
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.runtime import stores
from memfit.autoscale.runtime.saved_tensors import Offloader
from memfit.autoscale.schedule.actions import Action, ActionTable, Kind
from memfit.autoscale.schedule.schedule import Schedule
from tests.autoscale.small import batch, net
from tests.autoscale.test_recovery import CONVOLUTION_BACKWARD, Failing, untraceable
from tests.parity import assert_parity, cross_entropy
from tests.simulated import counter, set_counters

SLAB = 4096
HOST = torch.device("cpu")


@pytest.fixture
def small_host(sim, gpu, monkeypatch):
    """It may pin 16 slabs."""
    monkeypatch.setattr(stores, "_SLAB_BYTES", SLAB)
    monkeypatch.setattr(stores, "_pinned", weakref.WeakValueDictionary())
    for module in (host, stores):
        monkeypatch.setattr(module, "host_memory", lambda: (10**9, 40 * SLAB))
    return sim


def test_all_stores_together_pin_two_fifths_in_sizes_that_torch_does_not_round(small_host):
    before = counter("pinned")
    regions = [stores.HostStore(small_host).reserve(int(4.4 * SLAB)) for _ in range(4)]
    assert (counter("pins"), counter("pinned") - before) == (16, 16 * SLAB)
    assert {sum(len(part) for _, part in region) for region in regions} == {int(4.4 * SLAB)}


def test_processes_share_that(small_host, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    stores.HostStore(small_host).reserve(20 * SLAB)
    assert counter("pins") == 4


def test_a_step_reuses_its_slabs_and_then_gives_them_up(small_host):
    store = stores.HostStore(small_host)
    lasting = store.reserve(SLAB)
    for _ in range(5):
        store.reserve(3 * SLAB)
    assert counter("pins") == 4
    del lasting
    assert not stores._pinned


def test_pageable_slabs_last_from_step_to_step_and_go_with_the_stores(small_host):
    def pageable(store):
        slabs = (slab.memory for slab, _ in store.reserve(20 * SLAB))
        return {weakref.ref(memory) for memory in slabs if not memory.is_pinned()}

    store = stores.HostStore(small_host)
    first = pageable(store)
    assert len(first) == 4
    assert {id(each()) for each in first} == {id(each()) for each in pageable(store)}
    del store
    gc.collect()
    assert [each() for each in first] == [None] * 4


def test_values_come_back_across_slabs_and_pageable_memory(small_host):
    store, values = stores.HostStore(small_host), torch.randn(5, 7, 500, device=small_host)
    regions = [store.reserve(value.nbytes) for value in values]
    for region, value in zip(regions, values, strict=True):
        for index, row in enumerate(value):
            store.write(region, index * row.nbytes, row)
    for region, value in zip(regions, values, strict=True):
        store.read(region, 2 * 2000, rows := values.new_zeros(5, 500))
        assert torch.equal(rows, value[2:])
    assert counter("pins") * SLAB < values.nbytes


def test_offload_goes_to_the_host_whatever_the_default_device_is(small_host):
    with torch.device(small_host):
        region = stores.HostStore(small_host).reserve(20 * SLAB)
    assert {part.device for _, part in region} == {HOST}


def comes_back(store):
    """Uses it as a program does. Each way of reading comes straight after a write."""
    values = torch.arange(300.0).view(3, 100)
    for ahead in (False, True):
        region = store.reserve(values.nbytes)
        for index, row in enumerate(values):
            store.write(region, index * row.nbytes, row.to(store.device) * 1)
        request = region, [(0, values.nbytes)], lambda: torch.empty(3, 100, device=store.device)
        found = store.read_ahead(*request)() if ahead else store.read_all(*request)
        if not torch.equal(found.cpu(), values):
            return False
        store.flush()
    return True


def waits_in(tree):
    names = "wait_stream", "wait_event", "flush"
    calls = (n for n in ast.walk(tree) if isinstance(n, ast.Expr) and isinstance(n.value, ast.Call))
    return [node for node in calls if getattr(node.value.func, "attr", None) in names]


SOURCE = inspect.getsource(stores.HostStore)


@pytest.mark.parametrize("index", range(len(waits_in(ast.parse(SOURCE)))))
def test_without_any_one_of_its_waits_the_values_are_wrong(index, sim):
    assert comes_back(stores.HostStore(sim))
    assert counter("races") == 0
    tree, names = ast.parse(SOURCE), dict(vars(stores))
    waits_in(tree)[index].value = ast.Constant(None)
    exec(compile(ast.fix_missing_locations(tree), "a store without one wait", "exec"), names)
    assert not comes_back(names["HostStore"](sim))
    set_counters(races=0)


def test_a_piece_is_freed_at_the_next_write_and_the_host_never_waits(sim):
    store, before = stores.HostStore(sim), counter("live")
    region = store.reserve(1200)
    for index in range(3):
        store.write(region, 400 * index, torch.zeros(100, device=sim))
        assert counter("live") - before == 400
    store.read(region, 0, torch.empty(300, device=sim))
    assert (counter("live"), counter("waits")) == (before, 0)


@pytest.mark.parametrize(("hardware", "peak"), [(CPU, 1000), (GPU, 1100)])
def test_the_plan_counts_the_piece_that_waits_for_its_copy(hardware, peak):
    """Pieces of 100 bytes go to the store, and after each comes a call that needs 1,000."""
    actions = [
        Action(Kind.COMPUTE, (), (0,), 1, 0, home=0),
        Action(Kind.STORE, (0,), (1,), 1, 0),
        Action(Kind.LOAD, (1,), (0,), 1, 0),
        Action(Kind.COMPUTE, (), (), 1, 0, home=0, pinned=True, workspace=1000),
        Action(Kind.COMPUTE, (0,), (), 1, 0, home=1, pinned=True),
    ]
    stages = ActionTable(
        Partition(Graph(), 4, 4),
        4,
        hardware,
        [True, True, False],
        actions,
        size=[400, 0],
        in_pieces=[True, True],
    )
    schedule = Schedule(stages, micro_batch=1)
    schedule.add(1, 0)
    schedule.add(2, 1)
    schedule.settle()
    assert schedule.peak == peak


OFFLOADING = {
    "samples": (net, (24, 16), {}),
    "bands": (net, (2, 32), {"checkpointing": False, "bands": 4}),
    "eager code": (lambda: net(untraceable()), (5, 8), {}),
}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", OFFLOADING)
def test_a_step_is_exact_through_it(name):
    build, sizes, options = OFFLOADING[name]
    auto = assert_parity(build(), cross_entropy, *batch(*sizes), steps=2, budget="min", **options)
    assert auto.plan.offloaded_bytes


def test_each_band_but_the_first_is_fetched_ahead(small_host, monkeypatch):
    calls = []
    for name in ("read_ahead", "read_all"):

        def noting(*args, name=name, method=getattr(stores.HostStore, name)):  # noqa: B008
            calls.append(name)
            return method(*args)

        monkeypatch.setattr(stores.HostStore, name, noting)
    assert_parity(net(), cross_entropy, *batch(2, 32), budget="min", **OFFLOADING["bands"][2])
    assert calls.count("read_ahead") == 3 * calls.count("read_all") > 0


@pytest.mark.usefixtures("gpu")
def test_a_stage_ends_with_no_piece_on_its_way(sim, monkeypatch):
    """The plan counts such a piece only in the stage that writes it."""
    auto = Autoscaler(net(), cross_entropy, budget="min", checkpointing=False)
    store, held = stores.HostStore(sim), []

    def at_a_stages_end(self, plain=Moments.result):
        held.append(store._in_flight is not None)
        return plain(self)

    monkeypatch.setattr("memfit.autoscale.runtime.staged.store_for", lambda device: store)
    monkeypatch.setattr(Moments, "result", at_a_stages_end)
    auto.backward(*batch(24, side=16))
    assert auto.plan.offloaded_bytes
    assert set(held) == {False}


@pytest.mark.usefixtures("sim", "gpu")
def test_an_error_leaves_no_copy_running_into_freed_memory():
    auto = Autoscaler(net(), cross_entropy, budget="min", **OFFLOADING["bands"][2])
    for point in range(4):
        with pytest.raises(KeyError), Failing(KeyError(), {point}, CONVOLUTION_BACKWARD):
            auto.backward(*batch(2, 32))
        gc.collect()
        assert counter("races") == 0


@pytest.mark.usefixtures("sim", "gpu")
def test_it_goes_on_when_pinning_is_refused():
    set_counters(pinnable=0)
    auto = assert_parity(net(), cross_entropy, *batch(24, side=16), steps=2, budget="min")
    assert auto.plan.offloaded_bytes
    assert counter("pins") == 1


@pytest.mark.usefixtures("sim", "gpu")
def test_pageable_offload_is_priced_and_named(monkeypatch):
    def plan(**pinning):
        rates = dict(flops_per_second=1e8, offload_bytes_per_second=1e12, **pinning)
        monkeypatch.setattr(accelerator, "_accelerators", {})
        monkeypatch.setattr(accelerator, "calibrate", lambda *args: replace(args[2], **rates))
        plain = Autoscaler(model, cross_entropy).prepare(*data).peak_bytes
        return Autoscaler(model, cross_entropy, budget=plain // 3, bands=1).prepare(*data)

    model, data = net(*(torch.nn.Conv2d(6, 6, 3, 1, 1) for _ in range(6))), batch(16, side=32)
    roomy, short = plan(), plan(pinnable_bytes=1000, pageable_bytes_per_second=1e5)
    assert short.offloaded_bytes < roomy.offloaded_bytes
    assert short.relative_time > roomy.relative_time
    assert roomy.notes == ()
    assert "to pageable memory" in plan(pinnable_bytes=1000).notes[0]


def test_a_scratch_file_reuses_the_room_of_what_is_freed():
    store = stores.FileStore(HOST)
    first, second, third = (store.reserve(size) for size in (100, 50, 100))
    del second
    regions = first, third, store.reserve(60), store.reserve(40)
    assert [region.start for region in regions] == [0, 150, 250, 100]


def test_a_plan_that_the_scratch_disk_would_not_hold_is_refused_beforehand(monkeypatch):
    model, data = net(), batch(24, side=16)
    options = dict(checkpointing=False, bands=1)
    needed = Autoscaler(model, cross_entropy, budget="min", **options).prepare(*data).peak_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(BudgetError, match=r"would keep .*B in .* where 1 kB are free; .*TMPDIR"):
        Autoscaler(model, cross_entropy, budget=needed, **options).prepare(*data)


def test_nor_does_one_start_that_host_memory_would_not_hold(small_host):
    with pytest.raises(OffloadError, match="would keep 2 GB in host memory, where 1 GB are free"):
        stores.HostStore(small_host).require(2 * 10**9)


def test_a_saved_tensor_on_another_device_stays_there(sim):
    """As the host's index into a GPU's tensor does."""
    meter, index = Meter(HOST, CPU), torch.arange(200)
    meter.count(index)
    assert Offloader(stores.HostStore(sim), meter, 0)(index) is None
    assert torch.equal(Offloader(stores.FileStore(HOST), meter, 0)(index)(), index)
