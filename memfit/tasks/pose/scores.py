"""Computes COCO's keypoint mAP, and errors in pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from memfit.errors import require
from memfit.tables import table
from memfit.task.validation import Confusion, Evaluation
from memfit.tasks.pose.geometry import extents
from memfit.tasks.pose.labels import Unlabelled

_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_PCK_PIXELS = np.arange(1, 11)
_LEAST_GATE = 10.0
_MOST_IN_COCO = 20
_COCO_PAIRS = dict(eye=25, ear=35, shoulder=79, elbow=72, wrist=62, hip=107, knee=87, ankle=89)
_COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": thousandths / 1000
    for part, thousandths in _COCO_PAIRS.items()
    for side in ("left", "right")
}


def sigmas_for(nodes: list[str], given: Any) -> Any:
    """Return one for all nodes, or a list."""
    if given == "auto":
        names = [node.lower().replace(" ", "_") for node in nodes]
        return [_COCO_SIGMAS[n] for n in names] if set(names) == _COCO_SIGMAS.keys() else 0.025
    fits = not isinstance(given, list) or len(given) == len(nodes)
    require(fits, "validation.oks_sigma", given, f"one number, or {len(nodes)}: one for each node")
    return given


def areas(truth: np.ndarray) -> np.ndarray:
    """Return the area of the box round each instance's labelled points, or at least 1."""
    low, high = extents(truth)
    result: np.ndarray = np.maximum((high - low).prod(-1), 1.0)
    return result


@dataclass
class Scores:
    """Arrays are instances, nodes, and x and y. An unlabelled point is NaN, and never counts."""

    nodes: list[str]
    sigma: Any
    one_animal: bool = False
    """The prediction is then that animal's, however far off it is."""
    area: float | None = None
    """If it is set, it takes the place of each instance's own."""
    missing_is_hidden: bool = False
    """A point that is predicted where the labels have none is then invented."""
    frames: dict[int, "_Frame"] = field(default_factory=dict)
    non_finite: int = 0

    def add(
        self,
        number: int,
        predicted: np.ndarray,
        scores: np.ndarray,
        truth: np.ndarray,
        unlabelled: Sequence[Unlabelled] = (),
        given_areas: np.ndarray | None = None,
    ) -> None:
        """COCO's labels give the areas. As there, only the 20 surest instances then count."""
        order, sizes = np.argsort(-scores, kind="stable"), areas(truth)
        if given_areas is not None:
            order, sizes = order[:_MOST_IN_COCO], np.where(given_areas > 0, given_areas, sizes)
        distances = np.linalg.norm(predicted[order, None] - truth[None], axis=3)
        labelled = np.isfinite(truth[..., 0])
        spread = 8 * np.square(self.sigma) * (sizes[:, None] if self.area is None else self.area)
        oks = np.nan_to_num(np.exp(-(distances**2) / spread)).sum(2) / labelled.sum(1)
        pairs = self._pairs(distances, truth)
        errors = np.where(labelled, np.inf, np.nan)
        errors[pairs[1]] = np.fmin(errors[pairs[1]], distances[pairs])
        hits, inside = _hits(oks), self._inside(predicted[order], unlabelled)
        excused = _excused(inside, hits, [each.is_crowd for each in unlabelled])
        false = inside.max(1, initial=0) < _THRESHOLDS[0]
        false[pairs[0]] = False
        hidden = ~labelled[pairs[1]] & self.missing_is_hidden
        invented = hidden & np.isfinite(predicted[order][pairs[0], :, 0])
        counts = int(false.sum()), int(hidden.sum()), int(invented.sum())
        nearest = _nearest_nodes(predicted[order][pairs[0]], truth, pairs[1])
        self.frames[number] = _Frame(
            scores[order], hits, excused, *counts, oks[pairs], errors.astype(np.float32), nearest
        )

    def _inside(self, predicted: np.ndarray, unlabelled: Sequence[Unlabelled]) -> np.ndarray:
        """Return COCO's OKS with instances without points, which goes by thrice their boxes."""
        boxes = np.array([each.box for each in unlabelled]).reshape(-1, 1, 4)
        low, high = boxes[..., :2] - boxes[..., 2:], boxes[..., :2] + 2 * boxes[..., 2:]
        points = predicted[:, None]
        squared = ((points - points.clip(low, high)) ** 2).sum(3)
        areas = np.maximum([each.area for each in unlabelled], 1)[:, None]
        found = np.maximum(np.isfinite(points[..., 0]).sum(2), 1)
        oks: np.ndarray = np.nansum(np.exp(-squared / (8 * np.square(self.sigma) * areas)), 2)
        return np.asarray(oks / found)

    def _pairs(self, distances: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An animal is found if its points are off by less than half its size, on average."""
        shared = np.isfinite(distances).sum(2)
        means = np.where(shared > 0, np.nansum(distances, axis=2) / np.maximum(shared, 1), np.inf)
        low, high = extents(truth)
        sizes = (high - low).max(1) if self.area is None else np.sqrt(self.area)
        near = means < (np.inf if self.one_animal else np.maximum(sizes / 2, _LEAST_GATE))
        # Of two parts of one animal, the one with more of its points is the animal.
        costs = np.where(near, means / np.maximum(shared, 1), 1e9)
        rows, columns = linear_sum_assignment(costs)
        return rows[near[rows, columns]], columns[near[rows, columns]]

    def merge(self, other: "Scores") -> None:
        self.frames |= other.frames
        self.non_finite += other.non_finite

    def evaluation(self) -> Evaluation:
        metrics, warning = self.metrics(), None
        if self.non_finite:
            warning = f"{self.non_finite} inputs gave maps that were not finite."
        nearest = np.concatenate([frame.nearest for frame in self.frames.values()])
        columns = [*self.nodes, "not found"]
        counts = np.array([np.bincount(own[own >= 0], minlength=len(columns)) for own in nearest.T])
        caption = "Where each labelled node was predicted, by the animal's nearest labelled node"
        confusion = Confusion(self.nodes, columns, counts, counts.sum(1), caption)
        by_node = "Mean error in pixels", metrics["error_px"]
        return Evaluation(metrics["oks"], metrics, _table(metrics), warning, by_node, confusion)

    def metrics(self) -> dict[str, Any]:
        frames = [self.frames[number] for number in sorted(self.frames)]
        errors = np.concatenate([frame.errors for frame in frames]).astype(float)
        paired = np.concatenate([frame.paired for frame in frames])
        scores = np.concatenate([frame.scores for frame in frames])
        order = np.argsort(-scores, kind="stable")
        hits = np.concatenate([frame.hits for frame in frames])[order]
        excused = np.concatenate([frame.excused for frame in frames])[order]
        precision, recall = _average_precision(hits, excused, max(len(errors), 1))
        labelled, found = errors[~np.isnan(errors)], errors[np.isfinite(errors)]
        false = sum(frame.false for frame in frames)
        return {
            "oks_map": precision,
            "oks_mar": recall,
            "oks": float(paired.sum() / animals) if (animals := len(errors) + false) else None,
            "mean_error_px": _mean(found),
            "median_error_px": float(np.median(found)) if found.size else None,
            "points_found": found.size / max(labelled.size, 1),
            "pck": _mean(labelled[:, None] < _PCK_PIXELS) or 0.0,
            "instances_found": len(paired) / max(len(errors), 1),
            "frames_complete": float(np.mean([len(f.paired) == len(f.errors) for f in frames])),
            "false_instances": false,
            "hidden_points": sum(frame.hidden for frame in frames),
            "invented_points": sum(frame.invented for frame in frames),
            "oks_sigma": self.sigma,
            "error_px": {
                n: _mean(e[np.isfinite(e)]) for n, e in zip(self.nodes, errors.T, strict=True)
            },
        }


@dataclass
class _Frame:
    scores: np.ndarray
    hits: np.ndarray
    """This says, by prediction and threshold, whether it has a true instance of its own."""
    excused: np.ndarray
    """This says likewise whether it lies on something unlabelled, and so does not count."""
    false: int
    hidden: int
    """So many points of the animals that were found are not visible."""
    invented: int
    paired: np.ndarray
    """This is the OKS of each animal that was found."""
    errors: np.ndarray
    """Each true point has one, which is infinite if the point was not found."""
    nearest: np.ndarray


def _nearest_nodes(predicted: np.ndarray, truth: np.ndarray, animals: np.ndarray) -> np.ndarray:
    """Return the true node nearest to each point's prediction, by instance and node.

    A point that was not found gets the number of nodes, and one that is not labelled -1.
    """
    nearest = np.full(truth.shape[:2], truth.shape[1])
    distances = np.linalg.norm(predicted[:, :, None] - truth[animals, None], axis=3)
    own = np.nan_to_num(distances, nan=np.inf).argmin(2)
    nearest[animals] = np.where(np.isfinite(predicted[..., 0]), own, truth.shape[1])
    return np.where(np.isfinite(truth[..., 0]), nearest, -1)


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size else None


def _hits(oks: np.ndarray) -> np.ndarray:
    """At each threshold anew, predictions take the best free instance, the surest first."""
    hits = np.zeros((len(oks), len(_THRESHOLDS)), bool)
    for column, threshold in enumerate(_THRESHOLDS):
        free = np.ones(oks.shape[1], bool)
        for row in np.flatnonzero(oks.max(1, initial=0) >= threshold):
            best = np.where(free, oks[row], -1).argmax()
            if free[best] and oks[row, best] >= threshold:
                hits[row, column], free[best] = True, False
    return hits


def _excused(oks: np.ndarray, hits: np.ndarray, crowds: list[bool]) -> np.ndarray:
    """A crowd excuses any number of predictions, and an animal without points one."""
    excused = np.zeros_like(hits)
    for column, threshold in enumerate(_THRESHOLDS if crowds else ()):
        free = np.ones(len(crowds), bool)
        for row in np.flatnonzero(~hits[:, column]):
            backwards = np.where(free, oks[row], -1)[::-1]  # Of equal ones, the last counts.
            best = len(crowds) - 1 - backwards.argmax()
            if free[best] and oks[row, best] >= threshold:
                excused[row, column], free[best] = True, crowds[best]
    return excused


def _average_precision(
    hits: np.ndarray, excused: np.ndarray, instances: int
) -> tuple[float, float]:
    """Return the average precision and the average recall."""
    found = hits.cumsum(0)
    precision = found / np.maximum((~excused).cumsum(0), 1)
    envelope = np.vstack([np.maximum.accumulate(precision[::-1])[::-1], np.zeros(hits.shape[1])])
    sampled = [
        envelope[np.searchsorted(found[:, column] / instances, _RECALLS), column]
        for column in range(hits.shape[1])
    ]
    return float(np.mean(sampled)), float(hits.sum(0).mean() / instances)


def _table(metrics: dict[str, Any]) -> str:
    def pixels(error: float | None) -> str:
        return "not found" if error is None else f"{error:.2f} px"

    mean = f"{pixels(metrics['mean_error_px'])}, of {metrics['points_found']:.1%} of the points"
    found = f"{metrics['instances_found']:.1%}, and {metrics['false_instances']} false ones"
    sigma = "by node" if isinstance(metrics["oks_sigma"], list) else metrics["oks_sigma"]
    oks = f"{metrics['oks_map']:.3f} (sigma {sigma})"
    rows = [(node, pixels(error)) for node, error in metrics["error_px"].items()]
    rows += [("mean error", mean), ("PCK, 1 to 10 px", f"{metrics['pck']:.3f}")]
    rows += [("animals found", found), ("OKS mAP", oks)]
    if hidden := metrics["hidden_points"]:
        rows.append(("invented points", f"{metrics['invented_points']} of {hidden} hidden ones"))
    return table(rows, "<<")
