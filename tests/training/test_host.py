"""Hosts with little memory, without /proc, without fork, or with the wrong torch."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from memfit.autoscale.device import host
from memfit.data import loading
from memfit.data.loading import Loader
from memfit.errors import UserError
from memfit.tasks.segmentation.scores import Scores
from memfit.training import devices
from tests.own_code import NET
from tests.parity import assert_same
from tests.runs import TINY, make_set, memfit, read_json, train, weights


def fed(load, workers, pin=False):
    notices = []
    loader = Loader(workers, pin, notices.append)
    assert [int(item[0]) for item in loader.feed(load, range(3, 9))] == list(range(3, 9))
    return loader.workers, notices


def numbered(number, size=1):
    return torch.full((size,), number, dtype=torch.uint8)


def test_refused_pinning_costs_one_notice(monkeypatch):
    class Refusing(DataLoader):
        def __iter__(self):
            if self.pin_memory:
                raise RuntimeError(
                    "Caught RuntimeError in pin memory thread: CUDA error: out of memory"
                )
            return super().__iter__()

    monkeypatch.setattr(loading, "DataLoader", Refusing)
    assert fed(numbered, 1, pin=True) == (
        1,
        ["Going on without pinned memory, which the system refused."],
    )


@pytest.mark.parametrize(("shared", "workers"), [(64e6, 0), (210e6, 2)])
def test_little_shared_memory_means_fewer_workers(monkeypatch, shared, workers):
    monkeypatch.setattr(loading, "_shared_memory", lambda: shared)
    monkeypatch.setattr(loading, "host_memory", lambda: (10**10, 10**10))
    left, (notice,) = fed(partial(numbered, size=50 * 10**6), 4)
    assert left == workers
    assert "--shm-size" in notice


def dying(number):
    if number == 6 and get_worker_info():
        os.kill(os.getpid(), signal.SIGKILL)
    return numbered(number)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
def test_a_killed_worker_loses_no_batch():
    workers, (notice,) = fed(dying, 1)
    assert workers == 0
    assert "one died" in notice


def faulty(number):
    if number == 5:
        raise UserError("5.png cannot be read.")
    return numbered(number)


def test_a_workers_message_comes_without_its_traceback():
    with pytest.raises(UserError, match=r"^5\.png cannot be read\.$"):
        fed(faulty, 1)


@pytest.mark.slow
def test_validation_holds_no_more_after_many_tiles_than_after_twenty(monkeypatch):
    sizes, add = [], Scores.add
    monkeypatch.setattr(
        Scores, "add", lambda *a: sizes.append(psutil.Process().memory_info().rss) or add(*a)
    )
    tiles = "data._target_=tests.own_code.Tiles", "data.args.count=600"
    memfit("train", "conf=seg_folder", *tiles, *NET, *TINY[2:], "train.steps=1").succeeded()
    assert len(sizes) == 600
    assert max(sizes) - max(sizes[:20]) < 30e6  # The masks alone would take 300 MB in int64.


def test_a_containers_limit_counts(monkeypatch):
    Path("limit").write_text("1000000000\n")
    Path("stat").write_text("anon 300000000\nfile 500000000\n")
    monkeypatch.setattr(host, "_CGROUPS", [("limit", "stat", "anon")])
    assert host.host_memory() == (7 * 10**8, 10**9)


@pytest.mark.slow
def test_spawned_workers_and_no_proc_give_the_same_run(monkeypatch):
    recipe = "train.steps=3", "augment.steps=[Rotate]", "augment.rare_class_share=0.5"
    train(make_set(val=1), "forked", *recipe).succeeded()
    opened = Path.open

    def without_proc(path, *args, **kwargs):
        if path.parts[1:2] in (("proc",), ("sys",)):
            raise FileNotFoundError(path)
        return opened(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", without_proc)
    monkeypatch.setattr(loading, "DataLoader", partial(DataLoader, multiprocessing_context="spawn"))
    train("data", "spawned", *recipe, "data.workers=1").succeeded()
    assert_same(weights("spawned"), weights("forked"), tolerance=0)
    assert read_json("spawned/summary.json")["peak_bytes"] > 0


@pytest.mark.slow
def test_a_gpu_beside_a_cpu_only_torch_stops_the_run(monkeypatch):
    listing = subprocess.CompletedProcess([], 0, "GPU 0: NVIDIA GeForce RTX 3070 (UUID: GPU-1)\n")
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    monkeypatch.setattr(devices.subprocess, "run", lambda *args, **kwargs: listing)
    monkeypatch.setattr(devices, "current_accelerator", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    train(make_set(), "run", "device=auto").refused("RTX 3070)", "pip install", "device=cpu")
    train("data", "run").succeeded()


@pytest.mark.parametrize(
    ("capability", "built", "remedy"),
    [
        ((6, 1), ["sm_75", "sm_80", "sm_120", "compute_120"], "whl/cu126"),
        ((12, 0), ["sm_50", "sm_90a"], "whl/cu130"),
        ((8, 9), ["sm_75", "sm_86", "sm_120"], None),
        ((12, 0), ["sm_50", "compute_90"], None),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_stops_the_run(capability, built, remedy, monkeypatch):
    monkeypatch.setattr(devices, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    answers = dict(get_arch_list=built, get_device_capability=capability, get_device_name="GeForce")
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    if remedy:
        train(make_set(), "run", "device=auto").refused("GeForce", remedy, "device=cpu")
        memfit("plan", "device=cuda").refused("GeForce", remedy)
    else:
        assert devices.choose_device("auto").type == "cuda"
