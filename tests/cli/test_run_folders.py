"""A run's folder is one run's, and nothing in it is lost."""

import csv
import time
from pathlib import Path

import pytest
import torch
import yaml

from memfit.tasks.segmentation.task import Segmentation
from tests.runs import TINY, killed_afterwards, make_set, memfit, read_json, train, weights


@pytest.mark.slow
def test_a_second_run_is_refused_and_a_killed_one_resumes_from_step_0():
    command = "train", "conf=seg_folder", f"data.root={make_set()}", "run_dir=run", *TINY
    command += "train.steps=3", "data.workers=1"
    with killed_afterwards(*command, waits_at=(Segmentation, "check", 1)) as process:
        while not Path("run/config.yaml").exists():
            assert process.is_alive()
            time.sleep(0.01)
        train("data", "run").refused("in use by another run")
        memfit("train", "run_dir=run", "resume=true").refused("in use by another run")
    recipe = Path("run/config.yaml").read_text()
    assert not Path("run/last.pt").exists()
    memfit("train", "run_dir=run").refused("resume=true")
    memfit("train", "run_dir=run", "resume=true").succeeded()
    assert Path("run/config.yaml").read_text() == recipe
    train("data", "twin", "train.steps=3").succeeded()
    torch.testing.assert_close(weights("run"), weights("twin"), rtol=0, atol=0)


@pytest.mark.parametrize("resume", ["true", "false"])
def test_somebody_elses_config_is_not_replaced(resume):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("scorer: ann  # mine\n")
    train(make_set(), "run", f"resume={resume}").refused("did not write")
    memfit("train", "run_dir=run", f"resume={resume}").refused("did not write")
    assert Path("run/config.yaml").read_text() == "scorer: ann  # mine\n"


def test_a_recipe_that_lies_in_the_folder_is_used_and_kept():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("defaults: [seg_folder, _self_]  # mine\n")
    place = f"data.root={make_set()}", "run_dir=run"
    memfit("train", "conf=run/config.yaml", *place, *TINY, "train.steps=1").succeeded()
    assert Path("run/config.original.yaml").read_text().endswith("# mine\n")


def test_a_run_that_is_refused_leaves_nothing():
    train("nowhere", "run").refused("does not exist")
    assert not Path("run").exists()


def ranking(folder):
    return list(csv.DictReader(Path(folder, "sweep.csv").read_text().splitlines()))


@pytest.mark.slow
def test_hydras_functions_choose_among_paths_and_recipes():
    for name in ("a", "b"):
        make_set(name)
    memfit("check", "-m", "conf=glob(seg_fo*)", "data.root=choice(a,b)", "run_dir=one").succeeded()
    assert [job["data.root"] for job in ranking("one")] == ["'a'", "'b'"]
    memfit("check", "-m", "conf=choice(seg_folder,demo)", "run_dir=two")
    assert {job["conf"]: job["ended"] for job in ranking("two")} == {
        "seg_folder": "failed",
        "demo": "finished",
    }


def test_a_recipe_that_sweeps_by_itself_is_ranked_in_run_dir():
    sweep = {"mode": "MULTIRUN", "sweeper": {"params": {"seed": "0,1"}}}
    Path("mine.yaml").write_text(yaml.safe_dump({"hydra": sweep}))
    memfit("check", "conf=mine.yaml", f"data.root={make_set()}", "run_dir=sweep").succeeded()
    assert sorted(job["seed"] for job in ranking("sweep")) == ["0", "1"]


@pytest.mark.parametrize("flags", [[], ["-m"], ["run_dir=here"]])
def test_paths_are_from_the_starting_folder_when_hydra_leaves_it(flags):
    make_set()
    memfit("check", *flags, "conf=seg_folder", "data.root=data", "hydra.job.chdir=true").succeeded()
    (report,) = Path().rglob("check.json")
    assert read_json(report)["samples"] == 8


def test_the_ranking_holds_no_formula():
    memfit(
        "check",
        "-m",
        "conf=seg_folder",
        "data.root=x",
        "data.num_classes=2",
        "about=+a,@b",
        "run_dir=s",
    )
    assert sorted(job["about"] for job in ranking("s")) == ["'+a", "'@b"]


def test_shell_completion_is_refused_plainly():
    memfit("train", "-sc", "install=bash").refused("no shell completion")
