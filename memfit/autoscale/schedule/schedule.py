"""Says which actions run in which stage, and keeps the resulting time and memory up to date."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any

import numpy as np

from memfit.autoscale.ops.transfers import fetched
from memfit.autoscale.schedule.actions import ActionTable, Kind
from memfit.autoscale.schedule.simulation import Simulation, Touch


class Schedule:
    """A stage reads the latest copy of a value, which stays in memory until its last reader.

    So the runs and the micro-batches decide everything. After `add`, `remove` or `resize`,
    `settle` updates the costs, and then `commit` keeps the change or `revert` undoes it.
    """

    def __init__(
        self, table: ActionTable, micro_batch: int | list[int], runs: Iterable[Sequence[int]] = ()
    ) -> None:
        """Without `runs`, each action runs in its home stage and every value is kept."""
        self.table, count = table, len(table.loops)
        sizes = [micro_batch] * count if isinstance(micro_batch, int) else micro_batch
        self.micro = [sizes[i] if loops else table.batch for i, loops in enumerate(table.loops)]
        self.actions_at: list[set[int]] = [set() for _ in range(count)]
        self.births: list[dict[int, int]] = [{} for _ in table.size]
        """For each value, the action that produces it in each stage where one does."""
        self.uses: list[dict[int, int]] = [{} for _ in table.size]
        self.touches: list[dict[int, Touch]] = [{} for _ in table.size]
        self.spans: list[list[tuple[int, int]]] = [[] for _ in table.size]
        self.held = np.zeros(count)
        """Bytes in memory as each stage begins."""
        self.working = np.zeros(count)
        """The most bytes that each stage adds to those that it begins with."""
        self.kernels = np.zeros(count)
        """The bytes that the libraries keep throughout the step for each stage's bands."""
        self.seconds = np.zeros(count)
        self._simulate = Simulation(table, self.touches).run
        self._stale_values: set[int] = set()
        self._stale_stages: set[int] = set()
        self._undo: list[tuple[Any, ...]] = []

        for value in table.outputs:
            self.uses[value][count - 1] = 1
        at_home = ((i, a.home) for i, a in enumerate(table.actions) if a.home is not None)
        for index, stage in runs or at_home:
            self._toggle(index, stage)
        self.settle()
        self.commit()

    @property
    def memory(self) -> np.ndarray:
        memory: np.ndarray = self.held + self.working + self.kernels.sum()
        return memory

    @property
    def peak(self) -> float:
        return float(self.memory.max())

    @property
    def total_seconds(self) -> float:
        return float(self.seconds.sum())

    @property
    def recomputed(self) -> int:
        """How many runs repeat an earlier one's work."""
        actions = self.table.actions
        work = [i for i, _ in self.runs() if actions[i].kind is Kind.COMPUTE and actions[i].seconds]
        return len(work) - len(set(work))

    @property
    def offloaded_bytes(self) -> int:
        actions = (self.table.actions[index] for index, _ in self.runs())
        return sum(self.table.size[a.inputs[0]] for a in actions if a.kind is Kind.STORE)

    @property
    def transferred_bytes(self) -> int:
        """All that crosses the bus: weights, gradients, offloaded values and the batch."""
        table, total = self.table, 0
        for indices in self.actions_at:
            actions = [table.actions[index] for index in indices]
            total += sum(each.moved for each in table.transfers_of(actions))
            for action in (a for a in actions if not a.node or a.node.target is fetched):
                total += sum(table.size[value] for value in action.inputs + action.outputs)
        return total

    @property
    def micro_batches(self) -> list[int]:
        """The samples in a micro-batch, for each stage that loops and has work."""
        return list(map(self.table.partition.samples_in, self._loops))

    @property
    def bands(self) -> int:
        """The most bands that any stage uses."""
        return max(map(self.table.partition.bands_for, self._loops), default=1)

    @property
    def stored_bytes(self) -> int:
        """The most bytes that are offloaded at one time."""
        stored = np.zeros(len(self.held))
        for value, (store, _) in self.table.offloading.items():
            for born, last in self.spans[self.table.actions[store].outputs[0]]:
                stored[born : last + 1] += self.table.size[value]
        return int(stored.max())

    @property
    def _loops(self) -> list[int]:
        stages = zip(self.micro, self.table.loops, self.actions_at, strict=True)
        return [micro for micro, loops, actions in stages if loops and actions]

    def runs(self) -> list[tuple[int, int]]:
        return [
            (action, stage)
            for stage, actions in enumerate(self.actions_at)
            for action in sorted(actions)
        ]

    def made_by(self, index: int, stage: int) -> tuple[int, ...]:
        action = self.table.actions[index]
        return action.outputs + action.reduced if stage == action.home else action.outputs

    def add(self, index: int, stage: int) -> None:
        for value in self.made_by(index, stage):  # A load is pointless beside its producer.
            if stage in self.births[value]:
                self.remove(self.births[value][stage], stage)
        action = self.table.actions[index]
        if action.kind is Kind.LOAD and stage in self.births[action.inputs[0]]:
            self.remove(self.births[action.inputs[0]][stage], stage)  # An earlier store serves.
        self._undo.append((self._toggle, index, stage))
        self._toggle(index, stage)

    def remove(self, index: int, stage: int) -> None:
        self._undo.append((self._toggle, index, stage))
        self._toggle(index, stage)

    def resize(self, stage: int, micro_batch: int) -> None:
        self._undo.append((self.micro.__setitem__, stage, self.micro[stage]))
        self.micro[stage] = micro_batch
        self._stale_stages.add(stage)
        for index in self.actions_at[stage]:
            self._stale_values.update(self.table.actions[index].outputs)

    def settle(self) -> None:
        """Drop the runs that nothing reads any more, and work out the costs again."""
        self._drop_unread()
        for value in self._stale_values:
            self._update_value(value)
        for stage in self._stale_stages:
            self.working[stage], self.kernels[stage], self.seconds[stage] = self._simulate(
                stage, self.micro[stage], self.actions_at[stage]
            )
        self._stale_values.clear()
        self._stale_stages.clear()

    def refresh(self, stages: Iterable[int]) -> None:
        """Work out the costs of these stages again, after their actions' costs have changed."""
        self._stale_stages.update(stages)
        self.settle()
        self.commit()

    def commit(self) -> None:
        self._undo.clear()
        self._committed = [a.copy() for a in (self.held, self.working, self.kernels, self.seconds)]

    def revert(self) -> None:
        for action, *args in reversed(self._undo):
            action(*args)
        self.held, self.working, self.kernels, self.seconds = self._committed
        self._stale_values.clear()
        self._stale_stages.clear()
        self.commit()

    def adopt(self, runs: Iterable[tuple[int, int]], micro: list[int]) -> None:
        """Go back to the schedule that had these `runs()` and micro-batches."""
        wanted, present = set(runs), set(self.runs())
        for index, stage in present - wanted:
            self.remove(index, stage)
        for index, stage in wanted - present:
            self.add(index, stage)
        for stage, size in enumerate(micro):
            if size != self.micro[stage]:
                self.resize(stage, size)
        self.settle()
        self.commit()

    def _toggle(self, index: int, stage: int) -> None:
        adding = index not in self.actions_at[stage]
        self.actions_at[stage] ^= {index}
        self._stale_stages.add(stage)
        for value in self.made_by(index, stage):
            if adding:
                self.births[value][stage] = index
            else:
                del self.births[value][stage]
            self._stale_values.add(value)
        for value in self.table.actions[index].inputs:
            uses = self.uses[value]
            uses[stage] = uses.get(stage, 0) + (1 if adding else -1)
            if not uses[stage]:
                del uses[stage]
            self._stale_values.add(value)

    def _is_read(self, value: int, born: int) -> bool:
        uses = self.uses[value]
        if born in uses:
            return True
        reborn = min([stage for stage in self.births[value] if stage > born], default=inf)
        return any(born < stage < reborn for stage in uses)

    def _drop_unread(self) -> None:
        actions, pending = self.table.actions, set(self._stale_values)
        while pending:
            for stage, index in list(self.births[pending.pop()].items()):
                action = actions[index]
                if action.pinned and stage == action.home:
                    continue
                if not any(self._is_read(value, stage) for value in action.outputs):
                    self.remove(index, stage)
                    pending.update(action.inputs)

    def _update_value(self, value: int) -> None:
        births, size = self.births[value], self.table.size[value]
        met = sorted(births.keys() | self.uses[value].keys())
        old, touches, spans, born = self.touches[value], {}, [], -1
        for position, stage in enumerate(met, 1):
            leaves = position < len(met) and met[position] not in births
            if stage in births:
                born = stage
            piece = self.micro[born] if self.table.in_pieces[value] else self.table.batch
            touches[stage] = touch = Touch(0 if stage == born else piece, leaves)
            if touch != old.get(stage):
                self._stale_stages.add(stage)
            if not leaves and stage > born:
                spans.append((born, stage))
        assert not met or met[0] in births, "a value is read before it exists"

        if spans != self.spans[value]:
            for born, last in self.spans[value]:
                self.held[born + 1 : last + 1] -= size
            for born, last in spans:
                self.held[born + 1 : last + 1] += size
        self._undo.append((self.touches.__setitem__, value, old))
        self._undo.append((self.spans.__setitem__, value, self.spans[value]))
        self.touches[value], self.spans[value] = touches, spans
