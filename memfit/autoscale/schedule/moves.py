"""Estimates quickly which changes to a schedule would pay, at a given price of memory."""

from math import inf

import numpy as np

from memfit.autoscale.schedule.schedule import Schedule

Runs = list[tuple[int, int]]
"""Actions, each with the stage to run it in."""

_LONGEST_CHAIN = 24
"""The most actions in a row that one move may recompute."""
_NOTHING: tuple[float, Runs] = (inf, [])


class MoveCosts:
    """Prices moves from the present schedule, in seconds. A byte over `limit` costs `price`."""

    def __init__(
        self, schedule: Schedule, limit: float, price: float, recompute: bool, offload: bool
    ) -> None:
        self._schedule, self._table = schedule, schedule.table
        self._price, self._recompute, self._offload = price, recompute, offload
        over = schedule.memory - limit
        self.excess = np.maximum(over, 0)
        self._room = np.maximum(-over, 0)
        # By the size of a value, running sums over the stages.
        self._overflows: dict[int, np.ndarray] = {}
        self._reliefs: dict[int, np.ndarray] = {}

    def seconds(self, index: int, stage: int) -> float:
        table, action = self._table, self._table.actions[index]
        calls = action.call_seconds * -(-table.batch // self._schedule.micro[stage])
        moved = sum(table.transfers[each].moved for each in action.transfers)
        return action.seconds + calls + moved / table.hardware.offload_bytes_per_second

    def holding(self, value: int, after: int, until: int) -> float:
        """Return the cost of keeping a value in memory between two stages."""
        size = self._table.size[value]
        if size not in self._overflows:
            self._overflows[size] = np.maximum(size - self._room, 0).cumsum()
        sums = self._overflows[size]
        return self._price * float(sums[until] - sums[after])

    def freeing(self, value: int, after: int, until: int) -> float:
        """Return the gain from not keeping a value in memory between two stages."""
        size = self._table.size[value]
        if size not in self._reliefs:
            self._reliefs[size] = np.minimum(self.excess, size).cumsum()
        sums = self._reliefs[size]
        return self._price * float(sums[until] - (sums[after] if after >= 0 else 0))

    def eviction(self, value: int, before: int, stage: int) -> tuple[float, Runs]:
        """Return the ratio of cost to gain of dropping a value between two stages, and the runs."""
        gain = self.freeing(value, before - (stage == before + 1), stage)
        if not gain:
            return _NOTHING
        schedule = self._schedule
        # If nothing reads it in the earlier stage, computing it later is a mere delay.
        delayed = before not in schedule.uses[value]
        refund = self.seconds(schedule.births[value][before], before) if delayed else 0.0
        best = self.reload(value, before, stage)
        cost, runs = self.recomputation(value, stage, min(gain, best[0]) + refund)
        cost, runs = min((cost - refund, runs), best)
        return (cost / gain, runs) if cost < gain else _NOTHING

    def recomputation(
        self,
        value: int,
        stage: int,
        bound: float,
        known: dict[int, Runs] | None = None,
        depth: int = 0,
    ) -> tuple[float, Runs]:
        """Return the cheapest way to compute a value in a stage, if it costs less than `bound`."""
        index = self._table.producer[value]
        cost, runs = self.seconds(index, stage), [(index, stage)]
        if not self._recompute or depth > _LONGEST_CHAIN or cost >= bound:
            return _NOTHING
        known = {} if known is None else known
        for source in self._table.actions[index].inputs:
            if source not in known:  # Two paths to one value pay for it once.
                extra, needed = self._provision(source, stage, bound - cost, known, depth + 1)
                cost += extra
                if cost >= bound:
                    return _NOTHING
                known[source] = needed
            runs += known[source]
        return cost, list(dict.fromkeys(runs))

    def _provision(
        self, value: int, stage: int, bound: float, known: dict[int, Runs], depth: int
    ) -> tuple[float, Runs]:
        """Return the cheapest way to have a value in a stage: to keep, load or recompute it."""
        before, best = -1, _NOTHING
        for met, touch in self._schedule.touches[value].items():
            if met > stage:
                break
            if met == stage:
                return 0.0, []
            before, stays = met, touch.leaves
        if before >= 0:
            if stays:
                return 0.0, []
            best = min((self.holding(value, before, stage), []), self.reload(value, before, stage))
        if self._table.in_pieces[value]:
            best = min(best, self.recomputation(value, stage, min(bound, best[0]), known, depth))
        return best

    def reload(self, value: int, before: int, stage: int) -> tuple[float, Runs]:
        """Return the cost and the runs of loading a value that was last in memory in `before`."""
        if not self._offload or value not in self._table.offloading:
            return _NOTHING
        store, load = self._table.offloading[value]
        births = self._schedule.births
        if any(stored < stage for stored in births[self._table.actions[store].outputs[0]]):
            return self.seconds(load, stage), [(load, stage)]
        born = max(born for born in births[value] if born <= before)
        return self.seconds(load, stage) + self.seconds(store, born), [(load, stage), (store, born)]

    def is_worth_removing(self, index: int, stage: int) -> bool:
        """Say whether to keep an action's earlier result rather than run it again in this stage."""
        action, touches = self._table.actions[index], self._schedule.touches
        if action.pinned and action.home == stage:
            return False
        cost = 0.0
        for value in action.outputs:
            before = max((met for met in touches[value] if met < stage), default=None)
            if before is None:
                return False
            cost += self.holding(value, before, stage - 1)
        return not cost or cost < self._saving(index, stage)

    def _saving(self, index: int, stage: int) -> float:
        """Return what removing a run saves: its time, and whatever only it needed."""
        schedule, saving = self._schedule, self.seconds(index, stage)
        for value in self._table.actions[index].inputs:
            piece, leaves = schedule.touches[value][stage]
            if schedule.uses[value][stage] > 1 or leaves:
                continue
            if piece == 0:
                saving += self._saving(schedule.births[value][stage], stage)
                continue
            before = max(met for met in schedule.touches[value] if met < stage)
            saving += self.freeing(value, before, stage)
            if before not in schedule.uses[value]:
                saving += self.seconds(schedule.births[value][before], before)
        return saving
