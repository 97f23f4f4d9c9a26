"""What an earlier release has stored evaluates, resumes and exports as it did there."""

import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml

from memfit.cli.schema import built
from memfit.config.base import known_tasks
from memfit.config.upgrade import upgrade_config
from memfit.models.settings import MODELS
from memfit.training.reporting import flattened
from tests.runs import REPOSITORY, config, make_set, memfit, read_json, train
from tests.stored import RUNS, SHARED

STORED = REPOSITORY / "tests" / "stored" / "format-1"


def restore(name):
    """The run's data is made again, and the run is told where."""
    RUNS[name][0]()
    shutil.copytree(STORED / name, "run")
    for file in Path("run").rglob("*.pt"):
        checkpoint = torch.load(file)
        checkpoint["config"]["data"]["root"] = str(Path("data").absolute())
        assert checkpoint["format"] == 1
        torch.save(checkpoint, file)


def scores(file):
    return dict(flattened(read_json(file)["metrics"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_of_format_1_evaluates_exports_and_resumes(name):
    restore(name)
    memfit("eval", "run_dir=run", "output=now.json").succeeded()
    then, now = scores("run/eval.json"), scores("now.json")
    assert {name: now[name] for name in then} == pytest.approx(then, rel=1e-3, abs=1e-3)
    memfit("export", "run_dir=run", "output=model.safetensors").succeeded()
    assert Path("model.safetensors").stat().st_size > 1000

    same_command = "train", *RUNS[name][1], *SHARED, "run_dir=run", "resume=true"
    assert "from step 30" in memfit(*same_command, "train.steps=32").succeeded().text
    expected = read_json("run/resumed.json")["loss"]
    assert read_json("run/summary.json")["loss"] == pytest.approx(expected, rel=1e-3)
    assert (torch.load("run/last.pt")["format"], read_json("run/data.json")["format"]) == (2, 2)


@pytest.mark.slow
def test_a_run_that_lacks_later_keys_evaluates_and_resumes():
    shutil.copytree(STORED / "segmentation-early", "run")
    expected = read_json("run/summary.json")["metrics"]["miou"]
    memfit("eval", "run_dir=run").succeeded()
    assert read_json("run/eval.json")["metrics"]["miou"] == pytest.approx(expected, abs=1e-3)
    assert "from step 20" in memfit("train", "run_dir=run", "resume=true", "train.steps=22").text


@pytest.mark.parametrize("task", known_tasks())
def test_every_key_has_a_value_for_the_runs_that_lack_it(task):
    for model, settings in MODELS.items():
        upgraded = upgrade_config({"format": 1, "task": task, "model": {"name": model}}, "")
        assert upgraded["model"].keys() == settings.__dataclass_fields__.keys()
    today = built({"task": task, "model": {"name": model, "_target_": "a.B"}}).stored()
    assert dict(flattened(upgraded)).keys() == dict(flattened(today)).keys()


def test_a_stored_config_is_a_recipe_with_its_own_values_and_not_todays_defaults():
    stored = yaml.safe_load((STORED / "pose" / "config.yaml").read_text())
    del stored["pose"]["peak_weight"]
    Path("old.yaml").write_text(yaml.safe_dump(stored))
    assert (
        config(conf="old.yaml").pose.peak_weight,
        config(conf="pose_single").pose.peak_weight,
    ) == (0, 10)
    later = {"stages_by_number": False, "warmup_share": None}
    assert asdict(config(conf="old.yaml").optim) == stored["optim"] | later


@pytest.mark.slow
def test_resuming_keeps_a_value_that_is_no_longer_the_default():
    train(root := make_set(), "run", "optim.power=2").succeeded()
    text = train(root, "run", "resume=true", "train.steps=3").succeeded().text
    assert "its own optim.power=2" in text
    assert torch.load("run/last.pt")["config"]["optim"]["power"] == 2


@pytest.mark.slow
def test_a_later_format_is_refused():
    train(make_set(), "run").succeeded()
    torch.save(torch.load("run/best.pt") | {"format": 3}, "run/best.pt")
    memfit("eval", "run_dir=run").refused("format 3", "Upgrade")
