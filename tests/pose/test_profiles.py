"""SLEAP's profiles load as they are, and what memfit lacks of them is refused by name."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from memfit.cli.schema import of_stage
from memfit.task.validation import Evaluation
from memfit.tasks.pose.targets import HardMining
from memfit.training.progress import Progress
from tests.pose.animals import make_project
from tests.runs import config, memfit, read_json

UNET = dict(filters=4, filters_rate=1.5, max_stride=8, stem_stride=None, up_interpolate=True)
MAPS = dict(sigma=1.5, output_stride=2)


def old(head="single_instance", name="a.json", unet=(), **optimisation):
    own = MAPS | ({"anchor_part": "nose"} if head.startswith("cent") else {})
    if head == "multi_instance":
        own = {"confmaps": MAPS, "pafs": dict(sigma=10, output_stride=4, loss_weight=0.5)}
    content = {
        "data": {"preprocessing": {"input_scaling": 0.5 if head == "centroid" else 1.0}},
        "model": {"backbone": {"leap": None, "unet": UNET | dict(unet)}, "heads": {head: own}},
        "optimization": dict(batch_size=2, epochs=2, min_batches_per_epoch=3) | optimisation,
        "outputs": {"run_name": "mine"},
    }
    Path(name).write_text(json.dumps(content))
    return name


def new(head="single_instance", name="a.yaml", data=(), **trainer):
    content = {
        "data_config": {"provider": "LabelsReader", **dict(data)},
        "model_config": {
            "backbone_config": {"unet": UNET},
            "head_configs": {head: {"confmaps": MAPS}},
        },
        "trainer_config": dict(max_epochs=2, train_steps_per_epoch=2) | trainer,
    }
    Path(name).write_text(yaml.safe_dump(content))
    return name


@pytest.mark.slow
def test_sleaps_json_trains_for_its_epochs_with_all_its_augmentations():
    kinds = "rotate translate scale uniform_noise gaussian_noise contrast brightness random_flip"
    profile = old(
        "multi_instance",
        augmentation_config=dict.fromkeys(kinds.split(), True),
        hard_keypoint_mining={"online_mining": True},
    )
    result = memfit("train", f"conf={profile}", f"data.root={make_project(6, 2)}", "run_dir=run")
    assert "model.backbone.unet.filters: model.width=4" in result.succeeded().text
    assert read_json("run/summary.json")["steps"] == 6
    whole = config(conf=profile)
    assert (whole.pose.method, whole.pose.paf_weight, whole.pose.hard_weight) == (
        "bottomup",
        0.5,
        5,
    )
    assert (whole.optim.lr, whole.optim.patience, whole.optim.cooldown) == (1e-4, 5, 2)
    assert (whole.augment.rotation, len(whole.augment.steps)) == (180, 4)
    assert (whole.pose.peak_weight, whole.optim.ema_decay) == (0, None)
    memfit("verify", f"conf={profile}").succeeded()


def test_sleap_nns_yaml():
    chances = {
        f"{name}_p": 0.5 for name in ("uniform_noise", "gaussian_noise", "contrast", "brightness")
    }
    data = {"augmentation_config": {"intensity": chances, "geometric": {"affine_p": 1.0}}}
    data |= {"preprocessing": {"ensure_grayscale": True}}
    profile = new(data=data, lr_scheduler={"reduce_lr_on_plateau": {"patience": 5}})
    memfit("train", f"conf={profile}", f"data.root={make_project(6)}", "run_dir=run").succeeded()
    assert (read_json("run/summary.json")["steps"], read_json("run/data.json")["channels"]) == (
        4,
        1,
    )
    whole = config(conf=profile)
    assert (whole.optim.patience, whole.optim.amsgrad, whole.augment.scale_range) == (
        6,
        False,
        [0.9, 1.1],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "length", [["train.steps=1"], ["centroid.train.steps=1", "instance.train.steps=1"]]
)
def test_a_pair_is_top_down(length):
    pair = f"[{old('centered_instance', 'b.json', {'filters': 6})},{old('centroid', epochs=3)}]"
    stages = [of_stage(config(conf=pair), name) for name in ("centroid", "instance")]
    assert [(s.model.width, s.data.scale, s.train.epochs) for s in stages] == [
        (4, 0.5, 3),
        (6, 1, 2),
    ]
    place = f"data.root={make_project(6, 2)}", "run_dir=run"
    memfit("train", f"conf={pair}", *place, *length).succeeded()
    summary = read_json("run/summary.json")
    assert (summary["steps"], summary["earlier_stages"]["centroid"]["steps"]) == (1, 1)
    assert of_stage(config(conf="b.json"), "instance").model.width == 6


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: old(unet={"stacks": 2}), "unet.stacks is 2"),
        (lambda: old("multi_class_topdown"), "multi_class_topdown"),
        (lambda: old(augmentation_config={"random_crop": True}), "random_crop is True"),
        (
            lambda: old(augmentation_config={"rotate": True, "rotation_min_angle": 0}),
            "rotation_min",
        ),
        (lambda: new(data={"use_negative_frames": True}), "use_negative_frames"),
        (lambda: new(lr_scheduler={"step_lr": {"gamma": 0.1}}), "step_lr"),
        (lambda: f"[{old()},{new()}]", "a centroid's with"),
    ],
)
def test_what_memfit_lacks_is_named(make, words):
    memfit("check", f"conf={make()}").refused(words)


def test_plateaus_fall_where_torchs_do():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 2, cooldown=3)
    progress = Progress()
    for score in [1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3]:
        theirs.step(score)
        progress.validated(Evaluation(score, {}, "", None), 0, 3, 3)
        assert 0.5**progress.plateaus == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("sizes", "most", "mean"),
    [([1, 1.1, 1.2, 1.3], None, 1.565), ([1, 2, 3, 4], None, 29 / 3), ([1, 2, 3, 4], 2, 12.5)],
)
def test_hard_mining_takes_the_worst_channels(sizes, most, mean):
    errors = torch.tensor(sizes, dtype=torch.float32).view(1, 4, 1, 1).expand(2, 4, 3, 3)
    assert HardMining(5, 2, 2, most)(errors) == pytest.approx(5 * mean)
