"""Keeps each animal's identity from frame to frame."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from memfit.tasks.pose.geometry import anchors

_SETTLED = 5
"""A track that has been seen this often chooses before the newer ones, which may be doubles."""
_DOUBLE = 0.25
"""An instance within this share of a step from a surer one may be its double."""


@dataclass
class _Track:
    number: int
    points: np.ndarray
    frame: int
    seen: int = 1


class Tracker:
    def __init__(self, reach: float, max_gap: int, most: int | None) -> None:
        """An animal moves up to twice its `reach` a frame. If `most` is known, no track ends."""
        self._step, self._max_gap, self._most = 2 * max(reach, 5), max_gap, most
        self._tracks: list[_Track] = []
        self._count = 0

    def numbers(self, frame: int, instances: np.ndarray) -> list[int]:
        """Return each instance's track. Frames come in order, with the surest instance first."""
        if self._most is None:
            self._tracks = [t for t in self._tracks if frame - t.frame <= self._max_gap + 1]
        found: dict[int, _Track] = {}
        settled = [track for track in self._tracks if track.seen >= _SETTLED]
        self._match(settled, frame, instances, found)
        self._match([t for t in self._tracks if t.seen < _SETTLED], frame, instances, found)
        for index in range(len(instances)):
            if index not in found and len(self._tracks) != self._most:
                found[index] = _Track(self._count, instances[index], frame, 0)
                self._tracks.append(found[index])
                self._count += 1
        lost = [track for track in self._tracks if all(track is not t for t in found.values())]
        self._match(lost, None, instances, found)
        for index, track in found.items():
            track.points, track.frame, track.seen = instances[index], frame, track.seen + 1
        return [found[index].number for index in range(len(instances))]

    def _match(
        self,
        tracks: list[_Track],
        frame: int | None,
        instances: np.ndarray,
        found: dict[int, _Track],
    ) -> None:
        """Without a frame, no distance is too far."""
        free = [index for index in range(len(instances)) if index not in found]
        if not (tracks and free):
            return
        costs = np.array([[_distance(t.points, instances[i]) for i in free] for t in tracks])
        allowed = np.ones(costs.shape, bool)
        if frame is not None:
            limits = np.array([[self._step * (frame - track.frame) ** 0.5] for track in tracks])
            near = _DOUBLE * self._step
            doubles = [any(_distance(instances[i], x) < near for x in instances[:i]) for i in free]
            allowed = (costs <= limits) & ~(np.array(doubles) & (costs > near))
            costs = np.where(allowed, costs, limits)
        # By logarithms, or one close match would be given up for two middling ones.
        for row, column in zip(*linear_sum_assignment(np.log1p(costs)), strict=True):
            if allowed[row, column]:
                found[free[column]] = tracks[row]


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the median over the shared points, which one point on another animal cannot move."""
    distances = np.linalg.norm(first - second, axis=1)
    if np.isfinite(distances).any():
        return float(np.nanmedian(distances))
    middles = anchors(np.stack([first, second]), None)
    return float(np.linalg.norm(middles[0] - middles[1]))
