"""What memfit tells a user to type works when it is pasted, and its output suits pipes and logs."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from memfit import progress_bars as bars
from memfit.cli.keys import all_keys, sections
from memfit.cli.usage import recipes, usage_of
from memfit.models.settings import MODELS
from memfit.training.reporting import Reporter
from memfit.training.run_folder import RunFolder
from tests.runs import (
    REPOSITORY,
    check,
    class_pixels,
    config,
    make_set,
    memfit,
    pasted,
    save,
    scene,
    train,
)


@pytest.mark.parametrize(
    ("conf", "typed", "meant"),
    [
        ("seg_folder", "model.filters=64", "model.width"),
        ("seg_cityscapes", "model.filters=64", None),
        ("seg_folder", "model.xavir=true", None),
        ("seg_cityscapes", "model.xavir=true", "model.xavier"),
        ("seg_folder", "optim.momentun=0.5", None),
        ("seg_cityscapes", "optim.momentun=0.5", "optim.momentum"),
        ("seg_folder", "learning_rate=0.1", "optim.lr"),
        ("seg_folder", "trian.setps=5", "train.steps"),
        ("seg_folder", "train.batch=2", "train.batch_size"),
        ("seg_folder", "data.num_workers=2", "data.workers"),
        ("seg_folder", "sigma=3", None),
        ("pose_single", "sigma=3", "pose.sigma"),
        ("seg_folder", "tracker=comet", None),
        ("seg_folder", "data.foo=1", None),
        ("seg_folder", "outptu=here", None),
    ],
)
def test_only_a_key_that_is_likely_meant_and_accepted_is_offered(conf, typed, meant):
    text = memfit("train", f"conf={conf}", typed).refused("is not a key").text
    assert re.findall(r"Did you mean (\S+)\?", text) == ([meant] if meant else [])
    if meant:
        config(f"{meant}={typed.partition('=')[2]}", conf=conf)


def with_masks(change, classes=3):
    for number in range(8):
        image, mask = scene(number, (48, 64), classes)
        save(f"data/images/{number}.png", image)
        save(f"data/masks/{number}.png", change(mask))
    masks = [scene(number, (48, 64), classes)[1] for number in range(8)]
    return np.bincount(np.ravel(masks)).tolist()


@pytest.mark.parametrize(
    ("key", "classes", "change"),
    [
        ("data.colours", 50, lambda mask: np.dstack([mask, 0 * mask, 0 * mask + 9])),
        ("data.class_values", 3, lambda mask: np.array([0, 128, 255], "u1")[mask]),
        ("data.class_values", 50, lambda mask: mask.astype("u2") * 1000),
    ],
)
def test_a_list_of_classes_is_whole(key, classes, change):
    pixels = with_masks(change, classes)
    (error,) = check("data")["errors"]
    assert check("data", pasted(error, key))["class_pixels"] == pixels


def test_the_channels_that_are_offered_exist():
    root = make_set(image="images/{s}/{n}.tif")
    save(root / "images/train/0.tif", scene(0)[0][..., :2].copy())
    (error,) = check(root)["errors"]
    report = check(root, pasted(error, "data.channels"))
    assert (report["errors"], report["class_pixels"]) == ([], class_pixels())


@pytest.mark.slow
def test_the_outputs_that_are_offered_are_written():
    train(make_set(), "run").succeeded()
    for command, output, made in (
        (("predict", "input=data/images/val/7.png"), "my mask.jpg", "my mask.png"),
        (("predict", "input=data/images/val"), "all.tif", "all/7.png"),
        (("eval",), "scores.csv", "scores.json"),
    ):
        text = memfit(*command, "run_dir=run", f"output={output}").refused().text
        memfit(*command, "run_dir=run", pasted(text, "output")).succeeded()
        assert Path(made).is_file()
        assert not Path(output).exists()


def test_help_explains_every_key_recipe_and_model():
    text = "\n".join(map(usage_of, ("train", "plan", "eval", "predict")))
    explained = set(re.findall(r"(?m)^  ([\w.]+)=\S* +\S", text))
    assert explained == set(all_keys()) - sections() - {"model.name"}
    assert {*recipes(), "unet_small", *MODELS} <= set(re.findall(r"(?m)^  (\w+)  +[A-Za-z]", text))
    assert ("  optim.lr" in usage_of("eval"), "predict.tile" in usage_of("train")) == (False, False)


def test_help_loads_no_torch_and_bears_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-X", "importtime", "-m", "memfit", "train", "--help"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, cwd=REPOSITORY)
    os.close(writer)
    assert done.returncode == 0
    assert [line for line in done.stderr.splitlines() if not line.startswith("import time")] == []
    assert "torch" not in done.stderr


def test_a_log_gets_a_line_now_and_then_with_the_losss_digits(capsys, monkeypatch):
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=lambda: 1.0))
    text = train(make_set(), "run", "train.steps=6", "train.val_every=1").succeeded().text
    assert "\r" not in text
    assert text.count("Training") <= 1
    monkeypatch.setattr(bars, "_SECONDS_BETWEEN_LINES", 0)
    reporter = Reporter(RunFolder(Path("other")), 0, 9)
    reporter._bar.mininterval = 0
    reporter.step(1, 0.000123, 0.1, 0)
    reporter.close()
    assert "loss 0.000123" in capsys.readouterr().err
