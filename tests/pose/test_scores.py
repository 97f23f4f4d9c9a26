import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from memfit.tasks.pose.scores import Scores, areas


def as_coco(annotations, frames):
    coco = COCO()
    entries = [
        entry | {"id": number, "category_id": 1} for number, entry in enumerate(annotations, 1)
    ]
    coco.dataset = dict(
        images=[{"id": n} for n in range(frames)], categories=[{"id": 1}], annotations=entries
    )
    coco.createIndex()
    return coco


def entries(frame, instances, absent):
    for points, area in zip(instances, areas(instances), strict=True):
        visible = np.isfinite(points[:, :1])
        triples = np.hstack([np.where(visible, points, absent), 2 * visible]).ravel().tolist()
        counts = dict(num_keypoints=int(visible.sum()), iscrowd=0, area=area, bbox=[0, 0, 1, 1])
        yield {"image_id": frame, "keypoints": triples, **counts}


@pytest.mark.parametrize("seed", range(4))
def test_map_equals_that_of_pycocotools(seed):
    rng, scores = np.random.default_rng(seed), Scores(list("abcde"), 0.05)
    true_entries, found_entries = [], []
    for frame in range(30):
        truth = rng.uniform(0, 60, (1, 5, 2)) + rng.normal(0, 4, (rng.integers(1, 5), 5, 2))
        found = truth[rng.integers(len(truth), size=rng.integers(7))]
        found = found + rng.normal(size=found.shape) * rng.uniform(0, 5, (len(found), 1, 1))
        for points in (truth, found):
            points[:, 1:][rng.random((len(points), 4)) < 0.15] = np.nan
        confidence = rng.random(len(found)).round(1)
        scores.add(frame, found, confidence, truth)
        true_entries += entries(frame, truth, 0)
        found_entries += (
            e | {"score": s} for e, s in zip(entries(frame, found, 1e6), confidence, strict=True)
        )
    official = COCOeval(as_coco(true_entries, 30), as_coco(found_entries, 30), "keypoints")
    official.params.kpt_oks_sigmas = np.full(5, 0.05)
    official.evaluate()
    official.accumulate()
    official.summarize()
    metrics = scores.metrics()
    assert 0.05 < official.stats[0] == pytest.approx(metrics["oks_map"], abs=1e-9)
    assert metrics["oks_mar"] == pytest.approx(official.stats[5], abs=1e-9)


def test_errors_cover_the_points_that_are_labelled_and_found():
    nothing, scores = [np.nan] * 2, Scores(list("abcd"), 0.025)
    truth = np.array([[[0.0, 0], [100, 100], [0, 100], nothing]])
    found = np.array([[[3, 4], [100, 101], nothing, [999, 999]], [[500, 500]] * 4])
    scores.add(0, found, np.array([0.9, 0.5]), truth)
    scores.add(1, found[:0], np.zeros(0), truth)
    metrics = scores.metrics()
    assert metrics["error_px"] == {"a": 5, "b": 1, "c": None, "d": None}
    assert (metrics["mean_error_px"], metrics["points_found"]) == (3, 2 / 6)
    assert (metrics["frames_complete"], metrics["false_instances"]) == (0.5, 1)
    assert metrics["pck"] == pytest.approx((5 + 9) / 60)
