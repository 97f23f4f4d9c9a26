"""Plans allow for what torch's caching allocator reserves beyond the live bytes.

A plan is replayed on fake CUDA tensors, with the cost model's workspace, through a simulation of
that allocator. It gives the smallest cap under which three steps get through.
"""

import weakref
from bisect import insort
from typing import Any

import pytest

from benchmarks.cases import CITYSCAPES, Problem
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import EXPANDABLE_SEGMENTS, GPU
from memfit.autoscale.estimate import CudaEstimator
from memfit.autoscale.ir.graph import node_of_call
from memfit.autoscale.ops import cost
from memfit.autoscale.state.batch import tensors_in
from tests.autoscale.test_cuda_graphs import needs_fake_cuda
from tests.replay import planned, replay

MIB = 2**20
PAGE_BYTES = EXPANDABLE_SEGMENTS.page_bytes
_STEPS = 3
_CASES = [
    (CITYSCAPES, 4e9),
    (Problem("hardnet", 16, 512, "cpu"), 2e9),
    (Problem("unet", 16, 512, "cpu", "bf16"), 1.2e9),
]

Event = tuple[int, int]
"""An allocation's number and its size, which is 0 when it is freed."""


class _Events(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self._known: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        made = [tensor for tensor in tensors_in(result) if tensor.is_cuda]
        if op.is_view or not made:
            return result
        given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in made):
            if storage.nbytes() and id(storage) not in given:
                weakref.finalize(storage, self.events.append, (len(self.events), 0))
                self.events.append((len(self.events), storage.nbytes()))
        if workspace := sum(cost.workspace(node_of_call(op, args, kwargs or {}, made), GPU)):
            self.events += [(len(self.events), workspace), (len(self.events), 0)]
        return result


class _Pool:
    """Best fit among the free ranges. Fixed segments lie a byte apart, so that none merge."""

    def __init__(self, page: int) -> None:
        self.page = page
        self.free: list[tuple[int, int]] = []
        self.segments: set[tuple[int, int]] = set()
        """Those that are reserved, or for an expandable segment its mapped pages."""

    def take(self, size: int, least_rest: int) -> tuple[int, int] | None:
        fitting = [(stop - start, start, stop) for start, stop in self.free if stop - start >= size]
        if not fitting:
            return None
        _, start, stop = min(fitting)
        self.free.remove((start, stop))
        if stop - start - size < least_rest:
            return start, stop
        insort(self.free, (start + size, stop))
        return start, start + size

    def give_back(self, start: int, stop: int) -> None:
        for other in [free for free in self.free if free[1] == start or free[0] == stop]:
            self.free.remove(other)
            start, stop = min(start, other[0]), max(stop, other[1])
        insort(self.free, (start, stop))

    def add_segment(self, size: int) -> None:
        start = max((stop + 1 for _, stop in self.segments), default=0)
        self.segments.add((start, start + size))
        self.give_back(start, start + size)

    def map_pages(self, size: int) -> None:
        """At the lowest address where unmapped pages and free ranges make up the size."""
        start = 0
        for first, last in self._used():
            unmapped = any(page not in self.segments for page in self._pages(start, first))
            if first - start >= size and unmapped:
                break
            start = last
        for page in self._pages(start, start + size):
            if page not in self.segments:
                self.segments.add(page)
                self.give_back(*page)

    def release(self) -> None:
        for start, stop in sorted(self.segments):
            if around := next((f for f in self.free if f[0] <= start and stop <= f[1]), None):
                self.segments.remove((start, stop))
                self.free.remove(around)
                for rest in ((around[0], start), (stop, around[1])):
                    if rest[0] < rest[1]:
                        insort(self.free, rest)

    def _pages(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [(at, at + self.page) for at in range(start - start % self.page, stop, self.page)]

    def _used(self) -> list[tuple[int, int]]:
        edges = sorted(edge for span in (*self.segments, *self.free) for edge in span)
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]


def _fits(events: list[Event], cap: float, expandable: bool) -> bool:
    small, large = _Pool(2 * MIB), _Pool(PAGE_BYTES)
    blocks = {}

    def total() -> int:
        return sum(stop - start for pool in (small, large) for start, stop in pool.segments)

    for _ in range(_STEPS):
        for number, size in events:
            if not size:
                pool, block = blocks.pop(number)
                pool.give_back(*block)
                continue
            size += -size % 512
            pool = small if size <= MIB else large
            least_rest = 512 if pool is small or expandable else MIB + 1
            if not (block := pool.take(size, least_rest)):
                segment = pool.page if size < 10 * MIB else size + -size % (2 * MIB)
                if total() + segment > cap:
                    small.release()
                    large.release()
                if total() + segment > cap:
                    return False
                if expandable:
                    pool.map_pages(size)
                else:
                    pool.add_segment(segment)
                block = pool.take(size, least_rest)
            blocks[number] = pool, block
    return True


def _needed(events: list[Event], live: int, expandable: bool) -> float:
    """The lowest budget, in steps of 1%, that is enough and has two more above it that are."""
    enough: list[float] = []
    cap = float(live)
    while len(enough) < 3:
        enough = [*enough, cap] if _fits(events, cap, expandable) else []
        cap += live / 100
    return enough[0] + (PAGE_BYTES if expandable else 0)


def _live(events: list[Event]) -> int:
    sizes, live, peak = {}, 0, 0
    for number, size in events:
        live += sizes.setdefault(number, size) if size else -sizes[number]
        peak = max(peak, live)
    return peak


@pytest.mark.slow
@needs_fake_cuda
@pytest.mark.parametrize(("problem", "budget"), _CASES, ids=str)
def test_a_plan_allows_for_the_gaps_between_its_tensors(problem, budget):
    auto = CudaEstimator(problem.build(), problem.loss, budget=budget, precision=problem.precision)
    step = planned(auto, *problem.data())
    replay(step, log := _Events())
    choice, live = step.choice, _live(log.events)
    predicted = GPU.allocator.live(choice.plan.peak_bytes - choice.resident - choice.context)
    assert live == pytest.approx(predicted, rel=0.02)
    assert _needed(log.events, live, expandable=True) <= EXPANDABLE_SEGMENTS.reserved(predicted)
    assert _needed(log.events, live, expandable=False) > live
