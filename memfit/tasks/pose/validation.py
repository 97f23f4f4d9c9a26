"""Scores the whole pipeline on a split, in the frames' own pixels."""

import numpy as np

from memfit.autoscale.plan import Plan
from memfit.task.validation import Drawing, Validation
from memfit.tasks.pose.check import Checked
from memfit.tasks.pose.estimator import Estimator, scores_of
from memfit.tasks.pose.labels import Frame
from memfit.tasks.pose.pictures import drawn
from memfit.tasks.pose.scores import Scores, sigmas_for

_SIDE = 640


class PoseValidation(Validation[np.ndarray, Scores]):
    def __init__(self, checked: Checked, split: str, estimator: Estimator) -> None:
        self._frames, self._metadata, self._estimator = (
            checked.frames(split),
            checked.metadata,
            estimator,
        )
        self._largest = max((entry.size for entry in checked.split(split)), key=np.prod)
        self._anchors_only = list(estimator.stages) == ["centroid"]
        self._sigma = sigmas_for(self._metadata.skeleton.nodes, estimator.settings.oks_sigma)
        self._missing_is_hidden = checked.layout != "coco"
        super().__init__(self._frames, Frame.read)

    def prepare(self) -> Plan:
        return self._estimator.prepare(self._largest)

    def empty_scores(self) -> Scores:
        metadata, sigma = self._metadata, self._sigma
        if self._anchors_only:
            return Scores(["centroid"], float(np.mean(sigma)), area=(2 * metadata.reach) ** 2 + 1)
        is_single = metadata.stage == "single"
        return Scores(metadata.skeleton.nodes, sigma, is_single, None, self._missing_is_hidden)

    def score(self, scores: Scores, index: int, loaded: np.ndarray) -> Drawing:
        estimator, frame = self._estimator, self._frames[index]
        faults_before = estimator.non_finite
        found = estimator.instances(loaded, frame.name)
        truth = estimator.truth(frame.points)
        areas = frame.areas if self._metadata.layout else None
        scores.add(index, found[..., :2], scores_of(found), truth, frame.unlabelled, areas)
        scores.non_finite += estimator.non_finite - faults_before

        def draw() -> np.ndarray:
            levels = self._metadata.levels(loaded, frame.name)
            edges = [] if self._anchors_only else self._metadata.skeleton.edges
            return np.hstack([drawn(levels, points, edges, _SIDE) for points in (truth, found)])

        return draw
