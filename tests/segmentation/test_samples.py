"""Cropping and augmentation."""

import numpy as np
import pytest
import torch

from memfit.data.augmentation import Augmentation
from memfit.data.geometry import automatic_crop
from memfit.data.loading import Batches, Loader
from memfit.data.order import Steps
from memfit.tasks.segmentation import IGNORE
from tests.runs import check, make_set, read_json, save, scene, task_for, train


def crops(root, *overrides):
    task = task_for(f"data.root={root}", *overrides)
    return task.samples(task.check())


@pytest.mark.slow
def test_draws_differ_by_sample_and_epoch_and_not_by_workers():
    root = make_set(train=8, size=(64, 64))
    for path in root.glob("*/train/*"):
        save(path, scene(0, (64, 64))["masks" in path.parts])

    def draws(workers, seed=0):
        dataset = crops(root, "data.crop=16", f"seed={seed}")
        load = Batches(dataset, Steps(8, 4, seed, range(4)).keys)
        return torch.cat([x for x, _ in Loader(workers, False, print).feed(load, range(4))])

    assert len(draws(2).flatten(1).unique(dim=0)) == 16
    assert torch.equal(draws(2), draws(0))
    assert not torch.equal(draws(0, seed=1), draws(0))


def test_an_epoch_takes_every_sample_once():
    keys = [key for step in range(5) for key in Steps(10, 4, 0, range(4)).keys(step)]
    assert sorted(keys) == [(epoch, index) for epoch in (0, 1) for index in range(10)]


@pytest.mark.parametrize(
    "overrides",
    [
        ("augment.scale_range=[1,3]", "augment.vertical_flip=0.5"),
        ("data.scale=2", "augment.steps=[{name:Rotate,limit:40,p:1}]"),
        (
            "data.scale=2",
            "augment.steps=[{name:OneOf,p:1,transforms:[ElasticTransform,{name:Affine,shear:20}]}]",
        ),
    ],
)
def test_labels_stay_on_their_pixels_and_new_borders_are_ignored(overrides):
    dataset = crops(make_set(), "data.crop=56", *overrides)
    levels, labels = map(np.array, zip(*(dataset.augmented(e, 0) for e in range(12)), strict=True))
    shown = labels != IGNORE
    assert ((levels.mean(3) + 13) // 66 == labels)[shown].mean() > 0.85
    assert levels[~shown].mean() < 5
    assert set(np.unique(labels)) == {IGNORE, 0, 1, 2}


def test_rare_classes_can_be_oversampled():
    root = make_set(size=(64, 64), classes=2)
    mask = scene(0, (64, 64), 2)[1]
    mask[50:52, 9:11] = 2
    save(root / "masks/train/0.png", mask)

    def share(setting):
        dataset = crops(root, "data.crop=16", f"augment.rare_class_share={setting}")
        return np.mean([(dataset.augmented(n, n % 6)[1] == 2).any() for n in range(100)])

    assert share(0) < 0.06 < 0.35 < share(0.5) < 0.6


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("Rotat", "Did you mean Rotate"),
        ("{name:Rotate,mask_value:3}", "no argument mask_value"),
        ("{name:Rotate,p:7}", "refuses its arguments"),
        ("{name:Resize,height:8,width:8,p:0.001}", "changes a crop's size"),
        ("Normalize", "changes a crop's size or range"),
    ],
)
def test_bad_steps_are_refused_before_training(step, words):
    train(make_set(), "run", f"augment.steps=[{step}]").refused("augment.steps", words)


@pytest.mark.parametrize(
    ("size", "stride", "crop"),
    [((1024, 2048), 64, (768, 768)), ((360, 480), 32, (352, 480)), ((20, 999), 16, (32, 256))],
)
def test_the_automatic_crop(size, stride, crop):
    assert automatic_crop([size, size, (5000, 5000)], stride) == crop


@pytest.mark.slow
def test_the_automatic_crop_is_recorded_and_an_odd_one_is_padded():
    root = make_set(size=(50, 70))
    train(root, "a", "data.crop=auto", "data.scale=0.5").succeeded()
    assert read_json("a/data.json")["crop"] == [24, 32]
    assert "padded to 20 × 20" in train(root, "b", "data.crop=18").succeeded().text
    assert check(root, "model=hardnet")["crop"] == [128, 128]


def test_each_step_is_drawn_by_itself():
    augment, image = Augmentation([], (0.5, 0.5), 255), np.arange(4, dtype="u1").reshape(2, 2, 1)
    draws = (augment(image, image[..., 0], np.random.default_rng(seed)) for seed in range(30))
    assert {int(mask[0, 0]) for _, mask in draws} == {0, 1, 2, 3}
