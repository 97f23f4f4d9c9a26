"""Scores the whole pipeline on a split, in the frames' own pixels."""

from dataclasses import dataclass

import numpy as np

from memfit.autoscale import Plan
from memfit.pose.check import Checked
from memfit.pose.estimator import Estimator, scores_of
from memfit.pose.labels import Frame
from memfit.pose.pictures import drawn
from memfit.pose.scores import Scores, table
from memfit.task import Evaluation, Pass

_PICTURES, _SIDE = 4, 640


@dataclass(frozen=True)
class _Loader:
    frames: list[Frame]

    def __call__(self, index: int) -> tuple[int, np.ndarray]:
        return index, self.frames[index].read()


class Validation:
    def __init__(self, checked: Checked, split: str, estimator: Estimator) -> None:
        self._frames, self._facts, self._estimator = checked.split(split), checked.facts, estimator
        self._largest = max((checked.found[frame]["size"] for frame in self._frames), key=np.prod)

    def prepare(self) -> Plan:
        return self._estimator.prepare(self._largest)

    def run(self, over: Pass) -> Evaluation:
        estimator, facts, count = self._estimator, self._facts, len(self._frames)
        anchors_only = list(estimator.stages) == ["centroid"]
        nodes, edges = (
            (["centroid"], []) if anchors_only else (facts.skeleton.nodes, facts.skeleton.edges)
        )
        area = (2 * facts.reach) ** 2 + 1 if anchors_only else None
        scores = Scores(nodes, estimator.settings.oks_sigma, facts.stage == "single", area)
        pictures, faults = {}, -sum(stage.non_finite for stage in estimator.stages.values())
        for index, image in over.items(_Loader(self._frames), count):
            frame = self._frames[index]
            found, truth = estimator.instances(image, frame.name), estimator.truth(frame.points)
            scores.add(index, found[..., :2], scores_of(found), truth)
            if index % -(-count // _PICTURES) == 0:
                levels = facts.levels(image, frame.name)
                pictures[index] = np.hstack(
                    [drawn(levels, x, edges, _SIDE) for x in (truth, found)]
                )
        faults += sum(stage.non_finite for stage in estimator.stages.values())

        parts = over.gathered((scores.frames, pictures, faults))
        scores.frames = {index: frame for part in parts for index, frame in part[0].items()}
        if not scores.frames:  # The pass was cut short.
            return Evaluation(None, {}, "", [], None)
        pictures = {index: picture for part in parts for index, picture in part[1].items()}
        metrics, faults = scores.metrics(), sum(part[2] for part in parts)
        warning = f"{faults} inputs gave maps that were not finite." if faults else None
        in_order = [pictures[index] for index in sorted(pictures)]
        return Evaluation(metrics["oks"], metrics, table(metrics), in_order, warning)
