"""The commands on a GPU that is not CUDA's: the simulated one."""

import gc
from pathlib import Path

import pytest
import torch

from memfit.training import devices
from memfit.training.learner import Learner
from tests.parity import assert_same
from tests.runs import TINY, make_set, memfit, read_json, train, weights
from tests.simulated import counter, reset_peak, set_counters


def test_auto_takes_the_accelerator_and_the_run_is_the_cpus(sim):
    recipe = "train.precision=fp64", "train.steps=3", "memory.budget=min"
    train(make_set(), "on_cpu", *recipe).succeeded()
    assert "sim:0 (8 GB)" in train("data", "on_gpu", *recipe, "device=auto").succeeded().text
    assert_same({key: each.cpu() for key, each in weights("on_gpu").items()}, weights("on_cpu"))
    assert 0 < read_json("on_gpu/summary.json")["peak_bytes"] <= counter("peak")
    memfit("eval", "run_dir=on_gpu", "device=sim").succeeded()
    memfit("predict", "run_dir=on_gpu", "input=data/images/val", "output=masks").succeeded()
    train("data", "on_gpu", *recipe, "train.steps=4", "resume=true", "device=sim:0").succeeded()


def test_plan_and_verify_run_there(sim):
    memfit("verify", *TINY, "device=sim").succeeded()
    memfit("plan", *TINY, "device=sim", "run_dir=planned", "plan.seconds=1").succeeded()
    plan = read_json("planned/plan.json")
    assert (plan["device"], plan["estimate"]) == ("sim", False)


@pytest.mark.parametrize(
    ("name", "words"),
    [("gpu", "cuda:1, mps or xpu"), ("xpu", "torch sees 0"), ("sim:1", "torch sees 1")],
)
def test_a_device_that_is_not_there_is_refused(name, words, sim):
    train(make_set(), "run", f"device={name}").refused(f"device={name}", words, "cpu")


def test_float64_goes_to_the_cpu_where_the_gpu_lacks_it(sim, monkeypatch):
    monkeypatch.setattr(devices, "has_float64", lambda device: False)
    assert devices.choose_device("auto") == sim
    assert devices.choose_device("auto", torch.float64).type == "cpu"
    memfit("verify", "device=sim").refused("no float64", "device=cpu")


def test_the_estimate_counts_the_optimisers_state():
    def peak(*optimiser):
        place = "device=cuda:99", "run_dir=plan", "plan.seconds=1"
        memfit("plan", "conf=seg_folder", *TINY, *place, *optimiser).succeeded()
        return read_json("plan/plan.json")["plain_peak_bytes"]

    train(make_set(), "run", "model.norm=group").succeeded()
    size = sum(weight.nbytes for weight in weights("run").values())
    extra = peak("optim.name=adamw") - peak("optim.name=sgd", "optim.momentum=0")
    assert extra == pytest.approx(2 * size, rel=0.02)


@pytest.mark.slow
def test_camvid_in_a_quarter_of_the_memory_has_the_cpus_losses(
    calibrated_sim, shared_data, monkeypatch
):
    def losses(run_dir, *overrides):
        found.clear()
        recipe = "conf=seg_camvid", "data.root=camvid", "data.crop=160", "train.precision=fp64"
        gc.collect()
        reset_peak()
        memfit("train", *recipe, "data.workers=0", f"run_dir={run_dir}", *overrides).succeeded()
        return list(found)

    def noting(learner, batch, rate, step=Learner.step):
        found.append(step(learner, batch, rate))
        return found[-1]

    for folder, count in (("train", 16), ("val", 2)):
        for name in (folder, f"{folder}annot"):
            Path("camvid", name).mkdir(parents=True)
            for path in sorted((shared_data / "camvid" / name).iterdir())[:count]:
                Path("camvid", name, path.name).symlink_to(path)
    found = []
    monkeypatch.setattr(Learner, "step", noting)
    losses("plain", "device=sim", "train.steps=1")
    assert read_json("plain/summary.json")["plan"]["relative_time"] is None
    set_counters(capacity=counter("peak") // 4)
    on_gpu, on_cpu = (losses(name, f"device={name}", "train.steps=2") for name in ("sim", "cpu"))
    assert on_gpu == [(pytest.approx(loss, rel=1e-9), False) for loss, _ in on_cpu]
    scores = (read_json(f"{name}/summary.json")["best"]["score"] for name in ("sim", "cpu"))
    assert next(scores) == pytest.approx(next(scores))
