"""The simulated GPU is as strict as the other tests need it to be."""

import threading

import pytest
import torch
from torch.nn import functional as F

from memfit.autoscale.device.streams import working_on
from tests.simulated import counter, plugged_in, set_counters


def pinned(size):
    return torch.zeros(size).pin_memory()


def raced():
    """A race that a test has asked for must not fail it."""
    count = counter("races")
    set_counters(races=0)
    return count > 0


def test_its_memory_is_counted_exactly_and_capped(sim):
    before = counter("live")
    with plugged_in(capacity=before + 10_000):
        x = torch.ones(1000, device=sim)
        (x + 1).neg_()
        assert (counter("live") - before, counter("peak") - before) == (4000, 8000)
        with pytest.raises(torch.OutOfMemoryError):
            (x + 1) * 2


def test_tensors_of_the_host_do_not_mix_with_its_own(sim):
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(3, device=sim) + torch.ones(3)


def test_a_copy_to_the_host_lands_only_when_it_is_waited_for(sim):
    x = torch.ones(5, device=sim)
    on_host = x.to("cpu", non_blocking=True)
    (x.new_ones(5) * 2).sum()
    assert on_host.isnan().all()
    torch.accelerator.synchronize()
    assert on_host.tolist() == [1] * 5


def test_a_copy_from_pinned_memory_reads_it_late_and_one_from_pageable_memory_waits(sim):
    source = pinned(5)
    x = source.to(sim, non_blocking=True)
    source.fill_(7)
    assert counter("waits") == 0
    torch.zeros(5).to(sim, non_blocking=True)
    assert (counter("waits"), counter("transferred"), x.sum().item()) == (1, 40, 35)


@pytest.mark.parametrize("waits", [True, False])
def test_a_copy_that_could_overtake_the_work_is_wrong(waits, sim):
    x, host, side = torch.ones(5, device=sim), pinned(5), torch.Stream(sim)
    if waits:
        side.wait_stream(torch.accelerator.current_stream(sim))
    with working_on(side):
        host.copy_(x, non_blocking=True)
    side.synchronize()
    assert (host.tolist() == [1] * 5, raced()) == (waits, not waits)


def test_memory_that_is_freed_under_another_streams_copy_is_lost(sim):
    x, host, side = torch.ones(5, device=sim), pinned(5), torch.Stream(sim)
    side.wait_stream(torch.accelerator.current_stream(sim))
    with working_on(side):
        host.copy_(x, non_blocking=True)
    del x
    side.synchronize()
    assert host.isnan().all()


def test_it_draws_from_a_generator_of_its_own(sim):
    hosts, own = torch.get_rng_state(), torch.sim.get_rng_state()
    first = torch.rand(4, device=sim)
    assert torch.equal(hosts, torch.get_rng_state())
    assert not torch.equal(first, torch.rand(4, device=sim))
    torch.sim.set_rng_state(own)
    assert torch.equal(first, torch.rand(4, device=sim))


def test_its_autocast_is_cudas(sim):
    x = torch.ones(1, 1, 4, 4, device=sim)
    with torch.autocast("sim", torch.float16):
        y = F.conv2d(x, x, padding=1)
        assert (y.dtype, F.interpolate(y, 8).dtype) == (torch.float16, torch.float32)


def test_autograd_has_a_thread_for_it(sim):
    x, threads = torch.ones(1, device=sim, requires_grad=True), []
    x.register_hook(lambda gradient: threads.append(threading.get_ident()))
    (x * 2).sum().backward()
    assert threads != [threading.get_ident()]
    assert len(threads) == 1
