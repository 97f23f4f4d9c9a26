"""From labels to predictions, with each recipe."""

import csv
import signal
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import sleap_io
import torch

from memfit.cli.schema import of_stage
from memfit.training.learner import Learner
from tests.parity import assert_same
from tests.pose.animals import NODES, TINY, animals, make_project, make_slp, make_video
from tests.runs import config, memfit, read_json, save, weights
from tests.training.test_resume import interrupted

LEARNING = (
    *TINY,
    "train.steps=150",
    "train.val_every=150",
    "optim.lr=0.004",
    "optim.warmup_steps=10",
)
SHARP = "data.scale=1", "pose.output_stride=2", "pose.sigma=1.5", "augment.rotation=180"
BRIEF = "conf=pose_topdown", "data.root=project", *TINY, "train.steps=4", "train.val_every=2"


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "count"), [("single", 1), ("topdown", 2), ("bottomup", 2)])
def test_it_learns_and_predicts_on_a_video_and_on_images(recipe, count):
    make_project(30, count)
    fields = ["pose.paf_stride=4", "pose.paf_sigma=10"] * (recipe == "bottomup")
    memfit(
        "train",
        f"conf=pose_{recipe}",
        "data.root=project",
        "run_dir=run",
        *LEARNING,
        *SHARP,
        *fields,
    ).succeeded()
    metrics = read_json("run/summary.json")["metrics"]
    assert metrics["mean_error_px"] < 1.5
    assert metrics["frames_complete"] == 1
    memfit("eval", "run_dir=run").succeeded()
    assert read_json("run/eval.json")["metrics"] == metrics

    def assert_near(found, number):
        in_order = np.array(sorted(found, key=lambda points: points[:, 0].mean()))
        assert np.abs(in_order - animals(number, count)[1]).max() < 3

    make_video("clip.mp4", 5, count)
    most = f"validation.max_instances={count}"
    for _ in range(2):
        memfit("predict", "run_dir=run", "input=clip.mp4", "output=out.slp", most).succeeded()
    labels = sleap_io.load_slp("out.slp")
    assert (len(labels), labels.skeleton.node_names, labels[4].image.shape) == (
        5,
        NODES,
        (48, 64, 3),
    )
    assert_near([instance.numpy() for instance in labels[4].predicted_instances], 4)

    save("images/a.png", animals(77, count)[0])
    save("images/empty.png", np.zeros((20, 30), np.uint8))
    memfit("predict", "run_dir=run", "input=images", "output=out.csv", most).succeeded()
    *headers, row, empty = csv.reader(Path("out.csv").read_text().splitlines())
    assert [header[0] for header in headers] == [
        "scorer",
        *["individuals"] * (count > 1),
        "bodyparts",
        "coords",
    ]
    assert_near(np.array(row[1:], float).reshape(count, 3, 3)[..., :2], 77)
    assert (empty[0], any(empty[1::3])) == ("empty.png", False)
    memfit("predict", "run_dir=run", "input=images", "output=images.slp").succeeded()
    assert len(sleap_io.load_slp("images.slp").videos) == 2


@pytest.mark.slow
def test_a_key_for_one_stage_beats_a_shared_one_which_beats_the_recipes():
    def both(key, *overrides):
        whole = config(*overrides, conf="pose_topdown")
        return [attrgetter(key)(of_stage(whole, name)) for name in whole.stages()]

    assert both("data.scale") == [0.5, 1]
    assert both("data.scale", "data.scale=0.25") == [0.25, 0.25]
    assert both("data.scale", "data.scale=0.25", "instance.data.scale=2") == [0.25, 2]
    assert both("model.width") == [16, 24]
    assert both("model.width", "model=unet") == [32, 32]
    assert both("model.name", "instance.model=hardnet") == ["sleap_unet", "hardnet"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["centroid.optim.lrr=1"], "Did you mean optim.lr?"),
        (["centroid.data.root=x"], "cannot differ between stages"),
        (["instance.train.steps=0"], "train.steps=0"),
        (["data.num_classes=3"], "no effect on the pose task"),
        (["pose.paf_stride=4"], "no effect"),
        (["centroid.optim.momentum=0.5"], "no effect"),
        (["pose.anchor=tail"], "nose, ear_left, ear_right"),
        (["conf=pose_single", "centroid.optim.lr=1"], "only pose_topdown has stages"),
        (["instance.memory.budget=1kB"], "No plan fits"),
    ],
)
def test_both_stages_are_checked_and_planned_before_the_first_begins(overrides, words):
    make_project(count=2)
    memfit("train", *BRIEF, "run_dir=run", *overrides).refused(words)
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 7])
def test_a_pipeline_resumes_in_either_stage(step):
    make_project(count=2)
    recipe = "train", *BRIEF, "train.precision=fp64"
    memfit(*recipe, "run_dir=unbroken").succeeded()
    interrupted(*recipe, "run_dir=run", at=(Learner, "step", step), number=signal.SIGINT)
    memfit("train", "run_dir=run", "resume=true", "memory.micro_batch=3").succeeded()
    for stage in ("", "centroid"):
        assert_same(weights(f"run/{stage}"), weights(f"unbroken/{stage}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reused", "trained"), [("centroid", "instance"), ("instance", "centroid")]
)
def test_a_finished_stage_can_be_reused(reused, trained):
    make_project(count=2)
    memfit("train", *BRIEF, "run_dir=first").succeeded()
    memfit("train", *BRIEF, "run_dir=second", f"{reused}.reuse=first", "seed=1").succeeded()
    checkpoint = torch.load("second/best.pt", weights_only=True)
    original = weights("first/centroid" if reused == "centroid" else "first", "best.pt")
    assert checkpoint["data"]["stage"] == trained
    assert_same(checkpoint["companions"][reused]["model"], original)
    memfit("train", *BRIEF, "run_dir=third", f"{reused}.reuse=first", "pose.anchor=nose").refused(
        "anchor"
    )
    Path("first").rename("gone")
    memfit("predict", "run_dir=second", "input=project").succeeded()


@pytest.mark.slow
def test_export_and_fine_tuning_cover_both_stages():
    pytest.importorskip("onnxruntime")
    make_project(count=2)
    memfit("train", *BRIEF, "run_dir=run").succeeded()
    assert memfit("export", "run_dir=run", "output=m.onnx").succeeded().text.count("agrees") == 2
    assert Path("m.centroid.onnx").exists()
    text = memfit("train", *BRIEF, "run_dir=tuned", "weights=run").succeeded().text
    assert "1 classes matched" in text
    assert "3 classes matched" in text


@pytest.mark.slow
def test_workers_read_a_video_that_the_first_process_has_open():
    recipe = "train", "conf=pose_single", f"data.root={make_slp(20)}", *TINY, "train.steps=4"
    for workers in (0, 2):
        memfit(*recipe, f"data.workers={workers}", f"run_dir={workers}").succeeded()
    assert_same(weights("2"), weights("0"), tolerance=0)


@pytest.mark.slow
def test_predict_overwrites_nobodys_labels():
    memfit(
        "train", "conf=pose_single", f"data.root={make_slp()}", *TINY, "train.steps=1", "run_dir=r"
    ).succeeded()
    memfit("predict", "run_dir=r", "input=a.mp4", "output=labels.slp").refused("did not write it")


@pytest.mark.slow
def test_a_run_from_before_a_key_existed_resumes_under_the_recipe_that_now_sets_it():
    make_project(6, 2)
    memfit("train", *BRIEF, "run_dir=run", "pose.peak_weight=0").succeeded()
    for path in Path("run").rglob("*.pt"):
        checkpoint = torch.load(path, weights_only=True)
        del checkpoint["config"]["pose"]["peak_weight"]
        torch.save(checkpoint, path)
    longer = (each.replace("train.steps=4", "train.steps=5") for each in BRIEF)
    again = "train", *longer, "run_dir=run", "resume=true"
    memfit(*again, "pose.peak_weight=5").refused("pose.peak_weight was 0.0 and is now 5.0")
    assert "its own pose.peak_weight=0.0" in memfit(*again).succeeded().text
    assert read_json("run/summary.json")["steps"] == 5


def test_a_recipe_that_builds_on_ours_may_have_another_schedule():
    Path("mine.yaml").write_text("defaults: [pose_single, _self_]\noptim: {schedule: plateau}\n")
    assert config(conf="mine.yaml").optim.hold == 0
    memfit("plan", "conf=mine.yaml", "optim.hold=0.5").refused("optim.hold has no effect")
