"""Joins the peaks of many animals into instances, along part affinity fields."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from memfit.tasks.pose.geometry import anchors, rescaled
from memfit.tasks.pose.skeleton import Pair

_SAMPLES = 10
_LEAST_SCORE = 0.25
_LONGEST_SHARE = 0.25


def grouped(
    peaks: list[np.ndarray], fields: np.ndarray, stride: int, limbs: list[Pair], reach: float
) -> np.ndarray:
    """Return x, y and value by instance and node. `peaks` are by node, and `limbs` go outwards."""
    owners = [np.full(len(own), -1) for own in peaks]
    count = 0
    for number, (source, target) in enumerate(limbs):
        field = fields[2 * number : 2 * number + 2]
        scores = _scores(peaks[source][:, :2], peaks[target][:, :2], field, stride, reach)
        for start, end in zip(*linear_sum_assignment(scores, maximize=True), strict=True):
            if scores[start, end] >= _LEAST_SCORE:
                if owners[source][start] < 0:
                    owners[source][start], count = count, count + 1
                owners[target][end] = owners[source][start]
    for own in owners:
        lone = np.flatnonzero(own < 0)
        own[lone], count = count + np.arange(len(lone)), count + len(lone)
    parts = np.full((count, len(peaks), 3), np.nan)
    for node, own in enumerate(owners):
        parts[own, node] = peaks[node]
    return _merged(parts, reach)


def _scores(
    starts: np.ndarray, ends: np.ndarray, field: np.ndarray, stride: int, reach: float
) -> np.ndarray:
    """Score each line from a start to an end by its agreement with the field, and its length."""
    along = ends[None] - starts[:, None]
    length = np.maximum(np.linalg.norm(along, axis=2), 1e-6)
    line = starts[:, None, None] + along[:, :, None] * np.linspace(0, 1, _SAMPLES)[:, None]
    cells = np.rint(rescaled(line, 1 / stride)).astype(int)
    columns, rows = (cells[..., axis].clip(0, field.shape[2 - axis] - 1) for axis in (0, 1))
    agreement = np.einsum("asen,sea->se", field[:, rows, columns], along) / (_SAMPLES * length)
    longest = max(_LONGEST_SHARE * max(field.shape[1:]) * stride, 2 * reach)
    scores: np.ndarray = np.nan_to_num(agreement) + np.minimum(0, longest / length - 1)
    return scores


def _merged(parts: np.ndarray, reach: float) -> np.ndarray:
    """A missing node cuts an animal in two, so a part joins a near one that lacks its nodes.

    A single peak that joins nothing is dropped, unless that is all that an animal has.
    """
    sizes = np.isfinite(parts[..., 0]).sum(1)
    instances: list[np.ndarray] = []
    for index in np.argsort(-sizes, kind="stable"):
        part, has = parts[index], np.isfinite(parts[index, :, 0])
        lacking = [whole for whole in instances if np.isnan(whole[has, 0]).all()]
        middle = anchors(part[:, :2], None)
        distances = [np.nanmin(np.linalg.norm(whole[:, :2] - middle, axis=1)) for whole in lacking]
        if lacking and min(distances) <= reach:
            lacking[int(np.argmin(distances))][has] = part[has]
        elif sizes[index] > 1 or len(part) == 1:
            instances.append(part)
    return np.array(instances).reshape(-1, parts.shape[1], 3)
