"""A key either takes effect or is refused."""

from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

import memfit as library
from memfit.cli.usage import COMMANDS, recipes
from tests.runs import TINY, config, make_set, memfit, read_json, train

MINE = """\
defaults: [seg_camvid, _self_]
model:
  name: unet
  width: 8
data:
  class_names: [é, b]  # two of them
  num_classes: 2
optim:
  lr: 1e-2
"""


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("+lr=1", "Did you mean optim.lr?"),
        ("++data.batch_size=2", "Did you mean train.batch_size?"),
        ("+train.memory.budget=4GB", "Did you mean memory.budget?"),
        ("train.steps=many", "train.steps"),
        ("train.steps=0", "at least 1"),
        ("optim.lr=nan", "optim.lr"),
        ("memory.budget=lots", "'6GB'"),
        ("data.crop=[1,2,3]", "data.crop"),
        ("model=resnet", "hardnet_unet"),
        ("model.name=hardnet", "model=hardnet"),
        ("+model.variant=68", "no effect with model=unet"),
        ("optim.momentum=0.5", "no effect"),
        ("loss.gamma=3", "no effect"),
        ("validation.overlap=0.5", "no effect"),
        ("input=images", "no effect on train"),
        ("device=gpu", "a device that torch knows"),
        ("conf=seg_foldr", "seg_folder"),
        ("conf=gone.yaml", "gone.yaml"),
        ("model._target_=no.Such", "no.Such"),
        ("lr", "key=value"),
    ],
)
def test_a_bad_override_is_refused(override, words):
    memfit("train", "data.crop=16", override).refused(words)


@pytest.mark.parametrize("recipe", recipes())
def test_the_model_group_takes_effect_in_every_recipe(recipe):
    assert config("model=unet", conf=recipe).model.width == 32
    assert config("model=hardnet", conf=recipe).model.name == "hardnet"


@pytest.mark.slow
def test_the_command_line_beats_the_recipe_which_beats_the_defaults():
    Path("mine.yaml").write_text("train:\n  batch_size: 4\n")
    recipe = "conf=mine.yaml", f"data.root={make_set()}", *TINY[:3], "train.steps=1"
    for size, override in ((4, ()), (2, ["train.batch_size=2"])):
        memfit("train", *recipe, f"run_dir=run{size}", *override).succeeded()
        assert read_json(f"run{size}/summary.json")["plan"]["batch_size"] == size
        assert (
            yaml.safe_load(Path(f"run{size}/config.yaml").read_text())["train"]["batch_size"]
            == size
        )


@pytest.mark.parametrize(
    "content",
    [
        MINE.replace("\n", "\r\n").encode("utf-8-sig"),
        MINE.replace("\n", " \n\n").encode("cp1252"),
        MINE.replace("\n  ", "\n\t").encode("utf-16"),
        MINE.replace("unet", "UNet").replace("optim:", "optim:\n  name: SGD").encode(),
        MINE.replace("data:", "data:\n  crop: '320'").encode(),
        f"---\n{MINE}memory:\n".encode(),
    ],
)
def test_a_recipe_as_editors_save_it(content):
    Path("clean.yaml").write_bytes(MINE.encode())
    Path("my récipe (1).YML").write_bytes(content)
    mine = config(conf="my récipe (1).YML")
    assert asdict(mine) == asdict(config(conf="clean.yaml"))
    assert (mine.model.width, mine.optim.name, mine.optim.lr) == (8, "sgd", 0.01)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("optim:\n  learning_rate: 1\n  lrr: 2", "mine.yaml: optim.learning_rate is not a key"),
        ("batch_size: 2", "Did you mean train.batch_size?"),
        ("optim:\n  lr: 1\n  lr: 2", "duplicate key"),
        ("optim: [", "not valid YAML"),
        ("loss:\n  gamma: 3", "loss.gamma has no effect"),
        ("train: 3", "train"),
    ],
)
def test_faults_in_a_recipe_file(text, words):
    Path("mine.yaml").write_text(text)
    memfit("train", "conf=mine.yaml").refused(words)


@pytest.mark.parametrize(
    "path", ["~/é, b (1)=x", r"C:\data\new", r"\\server\share", "1.10", "it's"]
)
def test_paths_arrive_as_typed(path):
    assert config(f"data.root={path}").data.root == path


def test_a_home_folder_is_expanded(monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(make_set("home/data").parent))
    train("~/data", "~/run").succeeded()
    assert Path("home/run/last.pt").exists()


def test_the_function_makes_the_same_checks():
    with pytest.raises(ValueError, match=r"Did you mean optim\.lr"):
        library.train("seg_folder", {"optim.lrr": 1})
    summary = library.train("seg_folder", [f"data.root={make_set()}", *TINY, "train.steps=1"])
    assert summary == read_json(Path(summary["run_dir"]) / "summary.json")


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command):
    text = memfit(command, "--help").succeeded().text
    assert f"usage: memfit {command}" in text.lower()
    assert ("--budget" if command == "run" else "run_dir") in text
