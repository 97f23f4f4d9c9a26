"""The host store, with stand-ins for pinned memory and for CUDA's streams."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from memfit import Autoscaler, BudgetError
from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.device.hardware import CPU, GPU
from memfit.autoscale.errors import OffloadError
from memfit.autoscale.ir.graph import Graph
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.runtime import stores
from memfit.autoscale.runtime.saved_tensors import Offloader
from memfit.autoscale.schedule.actions import Action, ActionTable, Kind
from memfit.autoscale.schedule.schedule import Schedule
from tests.autoscale.small import batch, net
from tests.autoscale.test_recovery import untraceable
from tests.parity import assert_parity, cross_entropy

SLAB = 4096
HOST = torch.device("cpu")


@pytest.fixture
def pins(monkeypatch):
    """The size of each request for pinned memory, on a host whose quarter is 16 slabs."""
    sizes, empty = [], torch.empty

    def pinning(*shape, pin_memory=False, **options):
        if pin_memory:
            sizes.extend(shape)
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", pinning)
    monkeypatch.setattr(stores, "_SLAB_BYTES", SLAB)
    monkeypatch.setattr(stores, "_pinned", weakref.WeakValueDictionary())
    monkeypatch.setattr(stores, "host_memory", lambda: (10**9, 64 * SLAB))
    return sizes


@pytest.fixture
def events(pins, monkeypatch):
    """Which stream is told to wait, in order."""
    log = []
    work, copies = (
        SimpleNamespace(wait_stream=lambda other, name=name: log.append(f"{name} waits"))
        for name in ("work", "copy")
    )
    copies.record_event, work.wait_event = lambda: log.append("fetch"), log.append
    monkeypatch.setattr(stores.HostStore, "_stream", copies)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: work)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for module in ("runtime.staged", "driver.recorded_step"):
        monkeypatch.setattr(f"memfit.autoscale.{module}.store_for", stores.HostStore)
    return log


def test_all_stores_together_pin_a_quarter_as_torch_rounds_it(pins):
    regions = [stores.HostStore(HOST).reserve(int(4.4 * SLAB)) for _ in range(4)]
    assert sum(1 << (size - 1).bit_length() for size in pins) == 16 * SLAB
    assert {sum(len(part) for _, part in region) for region in regions} == {int(4.4 * SLAB)}


def test_processes_share_the_quarter(pins, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    stores.HostStore(HOST).reserve(20 * SLAB)
    assert sum(pins) == 4 * SLAB


def test_a_step_reuses_its_slabs_and_then_gives_them_up(pins):
    store = stores.HostStore(HOST)
    lasting = store.reserve(SLAB)
    for _ in range(5):
        store.reserve(3 * SLAB)
    assert len(pins) == 4
    del lasting
    assert not stores._pinned


def test_values_come_back_across_slabs_and_pageable_memory(pins):
    store, values = stores.HostStore(HOST), torch.randn(5, 7, 500)
    regions = [store.reserve(value.nbytes) for value in values]
    for region, value in zip(regions, values, strict=True):
        for index, row in enumerate(value):
            store.write(region, index * row.nbytes, row)
    for region, value in zip(regions, values, strict=True):
        store.read(region, 2 * 2000, rows := torch.zeros(5, 500))
        assert torch.equal(rows, value[2:])
    assert sum(pins) < values.nbytes


def test_a_piece_is_freed_only_and_as_soon_as_the_work_waits_for_its_copy(events):
    store = stores.HostStore(HOST)
    region = store.reserve(1200)
    for index in range(3):
        piece = torch.zeros(100)
        weakref.finalize(piece.untyped_storage(), events.append, f"{index} is freed")
        store.write(region, 400 * index, piece)
        del piece
    store.read(region, 0, torch.zeros(300))
    each = (["copy waits", "work waits", f"{index} is freed"] for index in range(3))
    assert events == [event for three in each for event in three]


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


def test_a_staged_step_is_exact_through_it_and_leaves_nothing_waiting(events):
    auto = assert_parity(net(), cross_entropy, *batch(24, side=16), steps=2, budget="min")
    assert auto.plan.offloaded_bytes
    assert events.count("copy waits") == events.count("work waits") > 0


def test_each_band_but_the_first_is_fetched_ahead_and_waited_for(events):
    options = dict(budget="min", checkpointing=False, bands=4)
    assert assert_parity(net(), cross_entropy, *batch(2, side=32), **options).plan.offloaded_bytes
    assert events.count("fetch") == events.count(None) > 0
    assert events.count("fetch") % 3 == 0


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
    monkeypatch.setattr(stores.shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(BudgetError, match=r"would keep .*B in .* where 1 kB are free; .*TMPDIR"):
        Autoscaler(model, cross_entropy, budget=needed, **options).prepare(*data)


def test_nor_does_one_start_that_host_memory_would_not_hold(pins):
    with pytest.raises(OffloadError, match="would keep 2 GB in host memory, where 1 GB are free"):
        stores.HostStore(HOST).require(2 * 10**9)


def test_code_that_runs_as_it_is_is_exact_through_it_and_leaves_nothing_waiting(events):
    auto = assert_parity(net(untraceable()), cross_entropy, *batch(), steps=2, budget="min")
    assert auto.plan.offloaded_bytes
    assert events.count("copy waits") == events.count("work waits") > 0


def test_a_saved_tensor_on_another_device_stays_there():
    """As the host's index into a CUDA tensor does."""
    meter, index = Meter(HOST, CPU), torch.arange(200)
    meter.count(index)
    assert Offloader(stores.HostStore(torch.device("cuda", 0)), meter, 0)(index) is None
    assert torch.equal(Offloader(stores.FileStore(HOST), meter, 0)(index)(), index)
