"""Missing points, tolerances and profiles mean what their own programs say."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import sleap_io
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from memfit.cli.schema import of_stage
from memfit.tasks.pose.scores import Scores, sigmas_for
from tests.pose.animals import NODES, TINY, make_project, make_slp
from tests.pose.test_profiles import new, old
from tests.runs import REPOSITORY, config, memfit, task_for

PEOPLE = REPOSITORY.parent / "shared" / "data" / "formats" / "coco-person-keypoints"
needs_people = pytest.mark.skipif(not PEOPLE.exists(), reason=f"{PEOPLE} is missing.")


def loss_of(root):
    task = task_for(f"data.root={root}", conf="pose_single")
    return task.build(task.check().metadata).workload.loss_fn


def test_a_missing_point_is_taught_as_hidden_and_inventing_it_is_counted():
    assert not loss_of(make_project()).ignore_missing
    truth = np.array([[[5, 5], [9, 9], [np.nan, np.nan]]])
    scores = Scores(NODES, 0.025, one_animal=True, missing_is_hidden=True)
    scores.add(0, np.nan_to_num(truth), np.ones(1), truth)
    scores.add(1, truth, np.ones(1), truth)
    assert (scores.metrics()["invented_points"], scores.metrics()["hidden_points"]) == (1, 2)


@needs_people
def test_cocos_people_are_scored_as_pycocotools_scores_them():
    task = task_for(f"data.root={PEOPLE}", conf="pose_bottomup")
    data, rng = task.check(), np.random.default_rng(0)
    assert task.build(data.metadata).workload.loss_fn.ignore_missing
    sigmas = sigmas_for(data.metadata.skeleton.nodes, "auto")
    assert sigmas == pytest.approx(Params("keypoints").kpt_oks_sigmas)
    coco, scores, results = COCO(data.labels.file), Scores(data.metadata.class_names, sigmas), []
    ids = {image["file_name"]: image["id"] for image in coco.imgs.values()}
    frames = [f for f in data.labels.frames if f.source.path.name in ids]
    for number, frame in enumerate(frames):
        found = np.nan_to_num(frame.points) + rng.normal(0, 5, frame.points.shape)
        confidences = rng.random(len(found))
        scores.add(number, found, confidences, frame.points, frame.unlabelled, frame.areas)
        for points, score in zip(found, confidences, strict=True):
            triples = np.column_stack([points, np.ones(17)]).ravel().tolist()
            identity = dict(image_id=ids[frame.source.path.name], category_id=1)
            results.append(identity | dict(keypoints=triples, score=score))
    coco.dataset.setdefault("info", {})
    theirs = COCOeval(coco, coco.loadRes(results), "keypoints")
    for stage in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        stage()
    assert 0.1 < theirs.stats[0] < 0.95
    assert scores.metrics()["oks_map"] == pytest.approx(theirs.stats[0], abs=1e-6)


@pytest.mark.slow
def test_a_deeplabcut_run_writes_deeplabcuts_table_with_likelihoods_up_to_1():
    keys = "conf=pose_single", f"data.root={make_project()}", "validation.oks_sigma=[0.1,0.2,0.3]"
    memfit("train", *keys, *TINY, "train.steps=2", "run_dir=run").succeeded()
    places = "input=project/labeled-data/v", "output=a.h5", "validation.threshold=0"
    for _ in range(2):
        memfit("predict", "run_dir=run", *places).succeeded()
    table = pandas.read_hdf("a.h5", "df_with_missing")
    assert (table.columns.names, table.shape) == (["scorer", "bodyparts", "coords"], (12, 9))
    likelihoods = table.xs("likelihood", level="coords", axis=1).to_numpy()
    assert 0 <= np.nanmin(likelihoods) <= np.nanmax(likelihoods) <= 1
    memfit("eval", "run_dir=run", "validation.oks_sigma=[1,2]").refused("one for each node")


def test_a_demo_projects_note_is_not_a_video():
    make_project()
    Path("project/config.yaml").write_text("video_sets:\n  WILL BE UPDATED:\n    crop: 0, 9\n")
    assert not task_for("data.root=project", conf="pose_single").check().warnings


def test_a_video_that_sleap_calls_grey_has_one_channel():
    project = sleap_io.load_slp(make_slp())
    assert task_for("data.root=labels.slp", conf="pose_single").check().metadata.channels == 3
    project.videos[0].grayscale = True
    project.save("grey.slp")
    assert task_for("data.root=grey.slp", conf="pose_single").check().metadata.channels == 1


def test_a_stage_takes_another_model_with_its_keys():
    whole = config("instance.model=smp", "instance.model.encoder=resnet18", conf="pose_topdown")
    assert of_stage(whole, "instance").model.encoder == "resnet18"
    assert of_stage(whole, "centroid").model.name == "sleap_unet"


def test_a_profiles_numbers_may_be_floats_or_in_quotes():
    whole = config(conf=old(unet=dict(filters="6", max_stride=8.0), batch_size=2.0, epochs="3"))
    assert (whole.model.width, whole.train.batch_size, whole.train.epochs) == (6, 2, 3)


def test_sleap_centres_its_crops_by_the_datas_own_key():
    content = json.loads(Path(old("centered_instance")).read_text())
    content["data"]["instance_cropping"] = {"center_on_part": "ear_left"}
    Path("a.json").write_text(json.dumps(content))
    assert config(conf="a.json").pose.anchor == "ear_left"


def test_sleap_nn_crops_before_it_scales():
    profile = new("centered_instance", data={"preprocessing": dict(crop_size=64, scale=0.5)})
    assert of_stage(config(conf=profile), "instance").data.crop == 32


def test_in_sleap_nn_an_absent_section_has_its_defaults_and_a_null_one_is_off():
    def found(**sections):
        whole = config(conf=new(name=f"{len(str(sections))}.yaml", **sections))
        return whole.augment.rotation, whole.augment.scale_range, whole.optim.schedule

    assert found() == (15, [0.9, 1.1], "plateau")
    assert found(data={"augmentation_config": None}, lr_scheduler=None) == (0, [1, 1], "constant")
    geometric = dict(rotation_p=None, rotation_min=-180, rotation_max=180, scale_p=1, affine_p=1)
    assert found(data={"augmentation_config": {"geometric": geometric}})[:2] == (0, [0.9, 1.1])
