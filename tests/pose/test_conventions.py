"""Labels mean to memfit what they mean to DeepLabCut and to COCO's scorer."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from memfit.cli.schema import of_stage
from memfit.task.base import task_of
from memfit.tasks.pose.readers import read_labels
from memfit.tasks.pose.scores import Scores
from tests.pose.animals import NODES, TINY, animals, make_project
from tests.runs import check, config, memfit, save, task_for


def project_with_strangers():
    """Ann's two frames of a listed video, Bob's of the same, and Ann's of an unlisted one."""
    file = make_project(2)
    for name in ("ann", "bob"):
        shutil.copy(file, file.with_name(f"CollectedData_{name}.csv"))
    file.unlink()
    other = Path(shutil.copytree(file.parent, file.parent.with_name("w")))
    for table in other.glob("*.csv"):
        table.write_text(table.read_text().replace("/v/", "/w/"))
    settings = "scorer: ann\nvideo_sets:\n  C:\\old\\v.avi: {}\nbodyparts: [ear_right, nose]\n"
    Path("project/config.yaml").write_text(settings)
    return other


def test_a_deeplabcut_projects_settings_choose_the_labels():
    project_with_strangers()
    labels = read_labels("data.root", "project")
    assert (labels.skeleton.nodes, len(labels.warnings)) == (["ear_right", "nose"], 3)
    assert [frame.name for frame in labels.frames] == [f"labeled-data/v/img00{n}.png" for n in "01"]
    assert labels.frames[1].points == pytest.approx(animals(1)[1][:, [2, 0]], abs=1e-3)


@pytest.mark.slow
def test_an_h5_alone_is_passed_over_if_unlisted_and_else_comes_with_its_remedy():
    other = project_with_strangers()
    table = pandas.read_csv(other / "CollectedData_ann.csv", header=[0, 1, 2], index_col=0)
    table.to_hdf(other / "CollectedData_ann.h5", key="df_with_missing")
    for file in other.glob("*.csv"):
        file.unlink()
    assert check("project", conf="pose_single")["samples"] == 2
    Path("project/config.yaml").write_text("scorer: ann")
    (error,) = check("project", conf="pose_single")["errors"]
    _, *arguments = shlex.split(re.search("python -c.*", error)[0])
    subprocess.run([sys.executable, *arguments], check=True)
    assert check("project", conf="pose_single")["samples"] == 4


def test_a_missing_frame_is_not_taken_from_another_video():
    other = project_with_strangers()
    (other / "img001.png").unlink()
    table = other.with_name("v") / "CollectedData_ann.csv"
    table.write_text(table.read_text().replace("v/img001", "w/img001"))
    assert "w/img001.png" in check("project", conf="pose_single")["errors"][0]


def test_a_point_just_outside_the_frame_is_missing():
    def move(number, points):
        points[0, 0] = [(-5, 20), (20, 49), (-0.4, 47.9), (9, 9)][number]

    report = check(make_project(4, change=move), conf="pose_single")
    assert (report["points"], report["points_outside"]) == (12, 2)
    task = task_for("data.root=project", conf="pose_single")
    assert sum(np.isnan(entry.frame.points[..., 0]).sum() for entry in task.check().entries) == 2
    assert report["warnings"][0].startswith("2 points lie just outside")


def coco_with_crowds(frames=6):
    annotations, images = [], []
    for number in range(frames):
        image, instances = animals(number, 2, (96, 192))
        save(f"data/{number}.png", image)
        images.append(dict(id=number, file_name=f"{number}.png", height=96, width=192))
        for index, points in enumerate(instances):
            low, size = points.min(0), np.ptp(points, axis=0)
            triples = np.column_stack([points, [2] * 3]) * (index == 0)
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=number,
                    category_id=1,
                    keypoints=triples.ravel().tolist(),
                    num_keypoints=3 * (index == 0),
                    bbox=[*low, *size],
                    area=size.prod(),
                    iscrowd=index * (number % 2),
                )
            )
    content = dict(images=images, annotations=annotations, categories=[dict(id=1, keypoints=NODES)])
    Path("data/labels.json").write_text(json.dumps(content | {"info": {}}))
    return "data/labels.json"


def test_detections_on_the_unlabelled_are_scored_as_pycocotools_does():
    file, rng = coco_with_crowds(12), np.random.default_rng(0)
    scores, detections = Scores(NODES, 0.1), []
    for number, frame in enumerate(read_labels("data.root", file).frames):
        found = animals(number, 2, (96, 192))[1][[0, 1, 1, 1]] + rng.normal(0, 1, (4, 3, 2))
        found[3] += rng.uniform(0, 25)
        sureness = rng.random(4)
        scores.add(number, found, sureness, frame.points, frame.unlabelled)
        for points, score in zip(found, sureness, strict=True):
            triples = np.column_stack([points, [1] * 3]).ravel().tolist()
            detections.append(dict(image_id=number, category_id=1, keypoints=triples, score=score))
    truth = COCO(file)
    reference = COCOeval(truth, truth.loadRes(detections), "keypoints")
    reference.params.kpt_oks_sigmas = np.full(3, 0.1)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.2 < reference.stats[0] < 0.9
    assert scores.metrics()["oks_map"] == pytest.approx(reference.stats[0])


@pytest.mark.slow
@pytest.mark.parametrize("conf", ["pose_bottomup", "pose_topdown"])
def test_the_unlabelled_get_no_loss(conf):
    overrides = f"data.root={coco_with_crowds()}", *TINY, "augment.rotation=0", "data.scale=1"
    whole = config(*overrides, conf=conf)
    task = task_of(of_stage(whole, whole.stages()[0]))
    data = task.check()
    work = task.build(data.metadata).workload
    image, (points, unlabelled) = task.samples(data)[0, 0]
    assert image[:, unlabelled[0]].max() > 0.9
    outputs = [maps.detach().requires_grad_() for maps in work.model(image[None])]
    work.loss_fn(outputs, [points[None], unlabelled[None]]).backward()
    for maps in outputs:
        cells = torch.nn.functional.adaptive_max_pool2d(unlabelled.float(), maps.shape[2:])[0] > 0
        assert not maps.grad[..., cells].any()
        assert (maps.grad[..., ~cells] != 0).float().mean() > 0.5
    memfit("verify", f"conf={conf}", *overrides).succeeded()
    memfit("train", f"conf={conf}", *overrides, "train.steps=1").succeeded()
