"""A local search for the fastest schedule under a limit.

It minimises `seconds + price * excess`, where the excess is the bytes over the limit, summed over
the stages. The price rises until there is no excess, so the cheapest savings are taken first, and
any choice can be taken back once others have made it needless. The search is deterministic.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import inf

import numpy as np

from memfit.autoscale.schedule.actions import Kind
from memfit.autoscale.schedule.moves import MoveCosts, Runs
from memfit.autoscale.schedule.schedule import Schedule

_PRICE_STEP = 2.2
_ROUNDS = 24
_SLOWEST = 8.0
"""A schedule may take this many times as long as the one that keeps everything."""
_RESTARTS = (12, 0.85), (9, 0.85), (10, 0.7), (9, 1.0)
"""Each restart goes back so many rounds, and first aims at this share of the limit."""
_TIGHT_ROUNDS = 4
_NEIGHBOURS = 4
"""At a dead end, so many stages before a full one get smaller pieces with it."""
_LONGEST_DROPPED = 12
"""`drop_values` keeps a value from which so many in a row are recomputed.

Else each residual block would recompute the sums of all those before it, in quadratic time.
"""

_deadline = ContextVar("deadline", default=inf)


class OutOfTimeError(BaseException):
    """A search has passed its deadline. The driver must not take this for a recoverable error."""


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Give up any search that is still going at `deadline`. Use it for plans that are advice."""
    if time.monotonic() > deadline:
        raise OutOfTimeError
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


@dataclass(frozen=True)
class SearchSpace:
    micro_batches: tuple[int, ...]
    """The sizes rise, and each divides the next, unless that is the whole batch."""
    recompute: bool
    offload: bool


class Search:
    def __init__(self, schedule: Schedule, space: SearchSpace) -> None:
        self.schedule, self._table, self._space = schedule, schedule.table, space
        actions = self._table.actions
        loops = -(-self._table.batch // space.micro_batches[0])
        calls = loops * sum(action.call_seconds for action in actions if action.home is not None)
        stores = sum(action.seconds for action in actions if action.home is None and space.offload)
        self._longest = _SLOWEST * (schedule.total_seconds + calls) + 4 * stores
        # The price at which all the memory is worth about a hundredth of the time.
        self._first_price = 0.01 * schedule.total_seconds / max(1.0, schedule.memory.sum())
        self._round = self._last_useful_round = 0
        self._rejections: dict[Hashable, tuple[int, int]] = {}
        """For each move that failed, how often it has, and the round of its next try."""
        self._aim(0, 0)

    def drop_values(self, heavy: bool) -> None:
        """Recompute whatever saves memory, but convolutions and the like only if `heavy`."""
        self._aim(0, 1e3 * self._first_price, offload=False)
        actions, chains = self._table.actions, Counter[int]()
        for value in reversed(range(len(self._table.size))):
            for before, stage in self._gaps(value) if chains[value] < _LONGEST_DROPPED else ():
                if stage == before + 1 or (before, stage) not in self._gaps(value):
                    continue
                _, runs = self._costs.eviction(value, before, stage)
                dropped = [actions[index] for index, _ in runs]
                allowed = runs and (heavy or not any(action.heavy for action in dropped))
                if allowed and self._attempt(partial(self._add, runs)):
                    for action in dropped:
                        length = 1 + max(chains[output] for output in action.outputs)
                        for source in action.inputs:
                            chains[source] = max(chains[source], length)

    def fit(self, limit: float, first_round: int = 0) -> bool:
        """Raise the price of memory until the schedule fits, if it can."""
        self._rejections.clear()
        for self._round in range(first_round, _ROUNDS):
            if self.schedule.peak <= limit:
                break
            self._take_round(limit)
        return self.schedule.peak <= limit

    def fit_past_a_dead_end(self, limit: float) -> bool:
        """Go on from where `fit` has failed, with smaller pieces in several stages at once.

        A stage gains nothing from smaller pieces while those before it hand on large ones, and
        those gain nothing while it takes them all at once.
        """
        schedule, loops = self.schedule, self._table.loops

        def narrow(stages: list[int], size: int) -> None:
            for stage in stages:
                schedule.resize(stage, min(size, schedule.micro[stage]))

        accepted = False
        for last in np.flatnonzero(schedule.memory > limit).tolist():
            stages = [each for each in range(max(0, last - _NEIGHBOURS), last + 1) if loops[each]]
            for size in self._space.micro_batches[::-1]:
                if self._costs.excess[last] and size < schedule.micro[last]:
                    accepted |= self._attempt(partial(narrow, stages, size))
        return accepted and self.fit(limit, self._last_useful_round)

    def improve(self, limit: float) -> None:
        """Search again from the schedule that `fit` has ended on, and keep the fastest that fits.

        The last bytes are saved at a high price, by whatever is at hand. So each restart lowers the
        price, which undoes those moves, and aims lower for a while, which finds cheaper ones.
        """
        schedule, last = self.schedule, self._last_useful_round

        def cost() -> tuple[float, float]:
            return max(schedule.peak, limit), schedule.total_seconds

        for back, share in _RESTARTS if last else ():
            before, best = cost(), (schedule.runs(), list(schedule.micro))
            first = max(0, last - back)
            self._take_back_at(share * limit, self._first_price * _PRICE_STEP**first)
            self._rejections.clear()
            for self._round in range(first, first + _TIGHT_ROUNDS):
                self._take_round(share * limit)
            if self.fit(limit, first + _TIGHT_ROUNDS):
                self.relax(limit)
            if cost() >= before:
                schedule.adopt(*best)

    def shrink(self) -> None:
        """Lower the peak for as long as that works, at any price."""
        schedule = self.schedule
        for factor in (0.5, 0.85):
            fits = schedule.peak > 0
            while fits:
                peak, best = schedule.peak, (schedule.runs(), list(schedule.micro))
                fits = self.fit(peak * factor, max(0, self._last_useful_round - 6))
                if schedule.peak >= peak:
                    schedule.adopt(*best)

    def relax(self, limit: float) -> None:
        """Spend whatever room is left under the limit on speed."""
        self._take_back_at(limit, 1e12)

    def _take_round(self, limit: float) -> None:
        self._aim(limit, self._first_price * _PRICE_STEP**self._round)
        if self._resize() + self._evict() + self._take_back() or self._load_what_is_recomputed():
            self._last_useful_round = self._round

    def _take_back_at(self, limit: float, price: float) -> None:
        self._aim(limit, price)
        self._rejections.clear()
        while self._take_back() + self._resize():
            self._round += 1

    def _aim(self, limit: float, price: float, offload: bool = True) -> None:
        self._limit, self._price = limit, price
        means = self._space.recompute, self._space.offload and offload
        self._price_moves = partial(MoveCosts, self.schedule, limit, price, *means)
        self._costs = self._price_moves()

    def _is_due(self, move: Hashable) -> bool:
        return self._rejections.get(move, (0, -1))[1] <= self._round

    def _attempt(self, change: Callable[[], None], move: Hashable = None) -> bool:
        """Make the change, work out exactly what it does, and keep it if it pays."""
        if time.monotonic() > _deadline.get():
            raise OutOfTimeError
        schedule = self.schedule
        seconds, excess = schedule.total_seconds, self._costs.excess.sum()
        change()
        schedule.settle()
        overflow = np.maximum(schedule.memory - self._limit, 0).sum() - excess
        added = schedule.total_seconds - seconds
        too_slow = added > 0 and schedule.total_seconds > self._longest
        if too_slow or added + self._price * overflow > -1e-9 * seconds:
            schedule.revert()
            failures = self._rejections.get(move, (0, 0))[0] + 1
            wait = 1 if overflow < 0 else min(2**failures, 6)  # Only the former is about the price.
            self._rejections[move] = failures, self._round + wait
            return False
        schedule.commit()
        self._costs = self._price_moves()
        return True

    def _add(self, runs: Runs) -> None:
        for index, stage in runs:
            if index not in self.schedule.actions_at[stage]:
                self.schedule.add(index, stage)

    def _gaps(self, value: int) -> list[tuple[int, int]]:
        """Return the pairs of stages between which a value of the batch lies idle in memory."""
        if not (
            self.schedule.spans[value] and self._table.in_pieces[value] and self._table.size[value]
        ):
            return []
        touches = self.schedule.touches[value]
        return [gap for gap in pairwise(touches) if touches[gap[0]].leaves]

    def _evict(self) -> int:
        gaps = (
            (value, *gap) for value in range(len(self._table.size)) for gap in self._gaps(value)
        )
        ranked = sorted((self._costs.eviction(*gap)[0], gap) for gap in gaps if self._is_due(gap))
        accepted = 0
        for ratio, gap in ranked:
            if ratio < inf and gap[1:] in self._gaps(gap[0]):
                _, runs = self._costs.eviction(*gap)
                if runs:
                    accepted += self._attempt(partial(self._add, runs), gap) or self._reload(*gap)
        return accepted

    def _reload(self, value: int, before: int, stage: int) -> bool:
        cost, runs = self._costs.reload(value, before, stage)
        promising = cost < self._costs.freeing(value, before - 1, stage)
        move = f"load {value} in {stage}"
        return promising and self._is_due(move) and self._attempt(partial(self._add, runs), move)

    def _load_what_is_recomputed(self) -> int:
        """Load values instead where a long recomputation itself fills a stage."""
        schedule, actions, accepted = self.schedule, self._table.actions, 0
        for index, stage in schedule.runs()[::-1] if self._space.offload else ():
            action = actions[index]
            present = self._costs.excess[stage] and index in schedule.actions_at[stage]
            if (
                present
                and action.kind is Kind.COMPUTE
                and len(action.outputs) == 1
                and action.home != stage
            ):
                earlier = [born for born in schedule.births[action.outputs[0]] if born < stage]
                accepted += bool(earlier) and self._reload(action.outputs[0], max(earlier), stage)
        return accepted

    def _take_back(self) -> int:
        schedule, actions, accepted = self.schedule, self._table.actions, 0
        runs = [
            (index, stage)
            for index, stage in schedule.runs()
            if actions[index].kind is not Kind.STORE and actions[index].home != stage
        ]
        for run in sorted(runs, key=lambda run: -self._costs.seconds(*run)):
            present = run[0] in schedule.actions_at[run[1]]
            if present and self._is_due(run) and self._costs.is_worth_removing(*run):
                accepted += self._attempt(partial(schedule.remove, *run), run)
        return accepted

    def _resize(self) -> int:
        schedule, sizes, accepted = self.schedule, self._space.micro_batches, 0
        for stage, loops in enumerate(self._table.loops):
            if not loops or not schedule.actions_at[stage]:
                continue
            at = sizes.index(schedule.micro[stage])
            # Smaller pieces are also freed sooner by the stages that follow.
            crowded = self._costs.excess[stage : stage + 3].any()
            larger = sizes[at + 1 : at + 2] if not self._costs.excess[stage] else ()
            for size in (*(sizes[:at][::-1] if crowded else ()), *larger):
                move = f"{stage}: {schedule.micro[stage]} to {size}"
                if self._is_due(move):
                    accepted += self._attempt(partial(schedule.resize, stage, size), move)
        return accepted
