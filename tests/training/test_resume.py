"""No way of stopping a run costs more than the steps since its last checkpoint."""

import errno
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from memfit.training import stopping
from memfit.training.learner import Learner, MeasuredPredictor
from tests.own_code import NET
from tests.parity import assert_same
from tests.runs import (
    REPOSITORY,
    during,
    killed_afterwards,
    make_set,
    memfit,
    read_json,
    train,
    weights,
)
from tests.training.test_train import STALLED, scalars

RECIPE = (
    *("train", "conf=seg_folder", "data.root=data", *NET, "data.crop=16", "device=cpu"),
    *("train.precision=fp64", "train.batch_size=5", "train.steps=10", "train.val_every=3"),
    *("optim.name=sgd", "optim.lr=0.1", "optim.power=1", "loss.name=cross_entropy+dice"),
)
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")


def unbroken(*overrides):
    make_set(val=3)
    memfit(*RECIPE, "run_dir=unbroken", *overrides).succeeded()


def assert_as_unbroken(run_dir="run"):
    for name in ("last.pt", "best.pt"):
        assert_same(weights(run_dir, name), weights("unbroken", name))
    ours, theirs = (read_json(f"{folder}/summary.json") for folder in (run_dir, "unbroken"))
    assert [ours[key] for key in ("ended", "steps", "best")] == [
        theirs[k] for k in ("ended", "steps", "best")
    ]
    assert ours["metrics"]["iou"] == theirs["metrics"]["iou"]


def interrupted(*arguments, at=(Learner, "step", 4), number=signal.SIGINT):
    with pytest.MonkeyPatch.context() as patch:
        during(patch, *at, lambda: signal.raise_signal(number))
        return memfit(*arguments).refused("interrupted", "resume=true")


@pytest.mark.parametrize(
    ("at", "number", "step"),
    [
        ((Learner, "step", 4), signal.SIGINT, 4),
        ((MeasuredPredictor, "predict", 4), signal.SIGTERM, 6),
    ],
)
def test_a_signal_saves_and_the_run_goes_on_under_another_plan(at, number, step):
    unbroken()
    interrupted(*RECIPE, "run_dir=run", at=at, number=number)
    summary = read_json("run/summary.json")
    assert (summary["ended"], summary["steps"]) == ("interrupted", step)
    memfit(
        "train", "run_dir=run", "resume=true", "memory.micro_batch=2", "data.workers=1"
    ).succeeded()
    assert_as_unbroken()
    assert scalars("run", "train/lr") == pytest.approx([0.1 - 0.01 * done for done in range(10)])
    assert scalars("run", "val/miou") == scalars("unbroken", "val/miou")


def step_of(path):
    return torch.load(path, weights_only=True)["progress"]["step"] if Path(path).exists() else 0


@pytest.mark.slow
@on_posix
def test_sigkill_at_random_moments():
    longer, rng = ("train.steps=150", "train.val_every=20"), random.Random(0)
    unbroken(*longer)
    arguments = *RECIPE, *longer, "run_dir=run", "resume=true", "train.save_minutes=0"
    for _ in range(2):
        before = step_of("run/last.pt")
        with killed_afterwards(*arguments, waits_at=(Learner, "step", 70)) as process:
            while step_of("run/last.pt") <= before and process.is_alive():
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.2))
        assert process.exitcode == -signal.SIGKILL
    assert 0 < step_of("run/last.pt") < 150
    memfit(*arguments).succeeded()
    assert_as_unbroken()


def on_two_processes(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    command = [sys.executable, *launcher, f"--master-port={port}", "-m", "memfit", *arguments]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.run(command, env=environment, timeout=300, **output).stdout


@pytest.mark.slow
@on_posix
def test_two_processes_resume_an_uneven_batch_and_survive_a_failed_job():
    unbroken()
    interrupted(*RECIPE, "run_dir=sweep/1", "model.args.failing_rank=null")
    jobs = "-m", "run_dir=sweep", "resume=true", "model.args.failing_rank=1,null"
    text = on_two_processes(*RECIPE, *jobs)
    assert "Process 1 stopped" in read_json("sweep/0/job.json")["reason"], text
    assert read_json("sweep/1/summary.json")["plan"]["processes"] == 2
    assert read_json("sweep/1/summary.json")["metrics"]["pixels"] == 3 * 24 * 32
    assert text.count("Step 10") == 1
    assert_as_unbroken("sweep/1")


@pytest.mark.slow
def test_patience_and_plateaus_are_carried_over():
    recipe = *STALLED, "train.patience=5", "optim.schedule=plateau", "optim.patience=2"
    train(make_set(), "unbroken", *recipe).succeeded()
    train("data", "run", *recipe, "train.steps=3").succeeded()
    train("data", "run", *recipe, "resume=true").succeeded()
    assert_as_unbroken()
    assert scalars("run", "train/lr") == scalars("unbroken", "train/lr")


@pytest.mark.slow
def test_a_run_is_never_overwritten_and_its_recipe_cannot_drift():
    assert "starts afresh" in train(make_set(), "run", "resume=true").succeeded().text
    before = Path("run/last.pt").read_bytes()
    train("data", "run").refused("resume=true")
    train("data", "run", "resume=true", "optim.lr=0.5").refused("optim.lr was 0.001 and is now 0.5")
    train("data", "run", "resume=true", "train.steps=1").refused("train.steps was 2 and is now 1")
    Path("data/images/train/0.png").unlink()
    train("data", "run", "resume=true").refused("not those that the run began with")
    assert Path("run/last.pt").read_bytes() == before


@pytest.mark.slow
def test_resuming_a_finished_run_changes_nothing():
    unbroken()
    shutil.copytree("unbroken", "run")
    memfit(*RECIPE, "run_dir=run", "resume=true").succeeded()
    assert_as_unbroken()


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:400] + b"oops" + b[404:]]
)
def test_a_damaged_checkpoint_is_refused_by_name(damage):
    train(make_set(), "run").succeeded()
    Path("run/last.pt").write_bytes(damage(Path("run/last.pt").read_bytes()))
    train("data", "run", "resume=true", "train.steps=3").refused("last.pt is cut off or damaged")
    Path("run/last.pt").unlink()
    assert "best.pt" in train("data", "run", "resume=true", "train.steps=3").succeeded().text


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoint_and_training_goes_on():
    def half_written(content, file):
        file.write(b"PK half")
        raise OSError(errno.ENOSPC, "No space left on device")

    unbroken()
    with pytest.MonkeyPatch.context() as patch:
        during(patch, Learner, "step", 5, lambda: patch.setattr(torch, "save", half_written))
        memfit(*RECIPE, "run_dir=run").refused("training goes on", "Step 10", "No space left")
    assert step_of("run/last.pt") == 3
    assert not list(Path("run").glob("*.partial"))
    memfit(*RECIPE, "run_dir=run", "resume=true").succeeded()
    assert_as_unbroken()


@pytest.mark.slow
def test_a_file_that_vanishes_costs_no_step(monkeypatch):
    unbroken()
    during(monkeypatch, Learner, "step", 5, lambda: Path("data").rename("away"))
    memfit(*RECIPE, "run_dir=run").refused("cannot be read")
    assert (read_json("run/summary.json")["ended"], step_of("run/last.pt")) == ("failed", 5)
    Path("away").rename("data")
    memfit(*RECIPE, "run_dir=run", "resume=true").succeeded()
    assert_as_unbroken()


@pytest.mark.slow
def test_a_host_short_of_memory_sheds_workers_and_then_saves_and_stops():
    unbroken()
    with pytest.MonkeyPatch.context() as patch:
        short = stopping, "host_memory", lambda: (10**8, 10**10)
        during(patch, Learner, "step", 4, lambda: patch.setattr(*short))
        result = memfit(*RECIPE, "run_dir=run", "data.workers=1")
    result.refused("Going on with 0 loader workers", "out of host memory", "100 MB")
    assert step_of("run/last.pt") == 5
    memfit(*RECIPE, "run_dir=run", "resume=true").succeeded()
    assert_as_unbroken()
