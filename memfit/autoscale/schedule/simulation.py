"""Works out the memory and time of one stage by going through its actions."""

from collections import defaultdict
from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

from memfit.autoscale.schedule.actions import Action, ActionTable, Kind


class Touch(NamedTuple):
    """Says in what pieces a stage finds a value, and whether it passes the value on."""

    piece: int
    """The micro-batch in which it is kept, or 0 if the stage produces it."""
    leaves: bool
    """Whether it stays in memory for a later stage."""


class Simulation:
    """Micro-batches and halos are counted in the smallest pieces."""

    def __init__(self, table: ActionTable, touches: list[dict[int, Touch]]) -> None:
        self._table, self._touches, self._bands = table, touches, table.partition.banding.bands
        sizes = zip(table.size, table.in_pieces, strict=True)
        self._unit = [size / table.batch if in_pieces else size for size, in_pieces in sizes]

    def run(self, stage: int, micro: int, indices: Iterable[int]) -> tuple[float, int, float]:
        """Return the bytes that a stage adds at its peak, those of its kernels, and its time."""
        table, touches, unit = self._table, self._touches, self._unit
        actions = [table.actions[index] for index in sorted(indices)]
        loops = table.loops[stage]
        count = micro if loops else 1
        banded = loops and micro < self._bands
        halos = _halos(actions) if banded else {}
        last = self._last_uses(actions, stage)
        copy_seconds = 2 / table.hardware.bytes_per_second

        live = peak = growth = partial = seconds = call_seconds = lag = 0.0
        freed_after = [0.0] * len(actions)
        freed_per_piece: dict[int, float] = {}  # By the size of the pieces that are freed.
        met = set()
        passing = self._transferring(actions, loops) if table.transfers else None
        for position, action in enumerate(actions):
            own: float = count
            made = widest = own
            if banded:  # A band has whole rows, and those that its readers need beside.
                own = ceil(count / action.row - 1e-9) * action.row
                made = self._widened(own, max([0, *(halos.get(v, 0) for v in action.outputs)]))
                widest = self._widened(made, max(action.reach, default=0))
            for value in action.inputs:
                if value in met or (loops and not table.in_pieces[value]):
                    continue
                met.add(value)
                piece, leaves = touches[value][stage]
                size, halo = unit[value] * count, halos.get(value)
                if halo and piece < self._bands:  # It is joined from its neighbours, which so stay.
                    size = unit[value] * self._widened(own, halo)
                    seconds += size * table.batch / max(count, piece) * copy_seconds
                    live += size
                    freed_after[last[value]] += size
                    lag += 0 if leaves else unit[value] * (max(piece, count) + halo / 2)
                elif piece < micro:  # Smaller pieces are joined by a copy.
                    seconds += table.size[value] * copy_seconds
                    call_seconds += table.hardware.call_seconds
                    peak = max(peak, live + size)
                    live += size if leaves else 0
                    freed_after[last[value]] += size
                elif piece == micro and not leaves:
                    freed_after[last[value]] += size
                if not leaves:
                    piece = max(piece, micro)
                    freed_per_piece[piece] = freed_per_piece.get(piece, 0) + unit[value]
            for value in action.outputs:
                met.add(value)
                leaves = touches[value][stage].leaves
                if leaves:
                    live += unit[value] * own
                    growth += unit[value]
                    if action.slices or made > own:
                        seconds += table.size[value] * copy_seconds
                        call_seconds += table.hardware.call_seconds
                if made > own if leaves else not action.slices:
                    live += unit[value] * made
                    freed_after[last[value]] += unit[value] * made
            if banded and action.kind is Kind.LOAD and table.hardware.overlaps_offload:
                partial += unit[action.outputs[0]] * made  # The next band is on its way.
            if action.reduced and action.home == stage:
                partial += sum(table.size[value] for value in action.reduced)
                partial += action.band_sums if banded else 0
            workspace = (action.workspace + action.band_workspace * banded) * widest
            workspace += passing[position] if passing else 0
            peak = max(peak, live + workspace + action.fixed_workspace)
            live -= freed_after[position]
            seconds += action.seconds * (1 + (made - own) / own)
            call_seconds += action.call_seconds

        if passing:
            transfers = table.transfers_of(actions)
            seconds += (
                sum(each.moved for each in transfers) / table.hardware.offload_bytes_per_second
            )
            arriving = (each.passing for each in transfers if loops)
            peak = max(peak, passing[0] + max(arriving, default=0))
        worst = self._left_behind(micro, growth, freed_per_piece, lag)
        if table.hardware.overlaps_offload:  # The piece last written waits for its copy.
            stored = (unit[action.inputs[0]] for action in actions if action.kind is Kind.STORE)
            peak += max(stored, default=0) * count
        kernels = sum(action.band_kernels for action in actions) if banded else 0
        return partial + worst + peak, kernels, seconds + call_seconds * -(-table.batch // micro)

    def _transferring(self, actions: list[Action], loops: bool) -> list[int]:
        """Return the weights' bytes during each action. A loop has all of them throughout."""
        table = self._table
        if loops:
            return [sum(each.held for each in table.transfers_of(actions))] * len(actions)
        sizes, places = [0] * len(actions), defaultdict(list)
        for position, action in enumerate(actions):
            for index in action.transfers:
                places[index].append(position)
        for index, own in places.items():
            sizes[own[0]] += table.transfers[index].passing
            for position in range(own[0], own[-1] + 1):
                sizes[position] += table.transfers[index].held
        return sizes

    def _widened(self, pieces: float, halo: float) -> float:
        return min(self._bands, pieces + halo)

    def _last_uses(self, actions: list[Action], stage: int) -> dict[int, int]:
        last: dict[int, int] = {}
        for position in range(len(actions) - 1, -1, -1):
            action = actions[position]
            for value in action.outputs + action.inputs:
                last.setdefault(value, position)
            if action.slices and action.inputs:
                base, part = action.inputs[0], action.outputs[:1]
                if part and not self._touches[part[0]][stage].leaves:
                    last[base] = max(last[base], last[part[0]])
        return last

    def _left_behind(
        self, micro: int, growth: float, freed_per_piece: dict[int, float], lag: float
    ) -> float:
        """Return the most by which earlier micro-batches' results exceed the inputs they freed."""
        last_start, worst = (self._table.batch - 1) // micro * micro, 0.0
        if last_start:
            for start in {last_start, *(min(last_start, p - micro) for p in freed_per_piece)}:
                freed = sum(size * (start // p * p) for p, size in freed_per_piece.items())
                worst = max(worst, growth * start - max(0, freed - lag))
            if lag:  # Or early on, before any is freed.
                freeing = sum(freed_per_piece.values())
                worst = max(worst, growth * min(last_start, lag / freeing))
        return worst


def _halos(actions: list[Action]) -> dict[int, float]:
    """Return how far beyond the band's own rows each value is needed."""
    halos: dict[int, float] = {}
    for action in reversed(actions):
        halo = max([0, *(halos.get(value, 0) for value in action.outputs)])
        for value, reach in zip(action.inputs, action.reach, strict=True):
            if halo + reach > halos.get(value, 0):
                halos[value] = halo + reach
    return halos
