"""A run from start to end."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import memfit as library
from memfit.autoscale.device.torch_private import has_onednn_kernels
from memfit.config.training import OptimSettings
from memfit.training import planning
from memfit.training.learner import Learner
from tests.parity import assert_same
from tests.runs import TINY, make_set, memfit, read_json, train, weights


def scalars(run_dir, tag):
    return [event.value for event in EventAccumulator(str(run_dir)).Reload().Scalars(tag)]


def test_what_a_run_shows_and_leaves():
    overrides = "train.steps=4", "train.val_every=2", "memory.accumulation_steps=2"
    text = train(make_set(), "run", *overrides, "data.class_names=[a,b,c,d]").succeeded().text
    assert (
        text.index("Device: cpu") < text.index("gradient accumulation 2 × 2") < text.index("Step 2")
    )
    assert re.search(r"mean( +0\.\d+){4}", text)
    summary = read_json("run/summary.json")
    assert (summary["format"], summary["ended"], summary["steps"]) == (2, "finished", 4)
    assert (summary["plan"]["micro_batch"], summary["plan"]["exact"]) == (2, True)
    assert summary["peak_bytes"] > 0
    assert scalars("run", "train/loss")[-1] == pytest.approx(summary["loss"])
    assert max(scalars("run", "val/miou")) == pytest.approx(summary["best"]["score"])
    assert EventAccumulator("run").Reload().Tags()["images"] == ["val/overlay_0", "val/overlay_1"]
    assert {"best.pt", "last.pt", "config.yaml"} <= {path.name for path in Path("run").iterdir()}


@pytest.mark.parametrize("plan", ["memory.micro_batch=3", "memory.budget=min"])
def test_the_plan_does_not_change_the_weights(plan):
    recipe = "train.precision=fp64", "train.steps=3", "optim.name=sgd", "loss.name=focal+dice"
    recipe += "optim.clip_norm=0.1", "loss.class_weights=balanced"
    train(make_set(), "plain", *recipe).succeeded()
    train("data", "planned", *recipe, plan).succeeded()
    assert read_json("planned/summary.json")["plan"]["micro_batch"] < 4
    assert_same(weights("planned"), weights("plain"))


@pytest.mark.slow
def test_the_stored_configuration_repeats_the_run():
    train(make_set(), "first", "optim.name=sgd", "seed=3").succeeded()
    memfit("train", "conf=first/config.yaml", "run_dir=second").succeeded()
    assert_same(weights("second"), weights("first"), tolerance=0)


@pytest.mark.slow
def test_the_demo_in_16_bits_is_close_to_float32():
    small = {"data.crop": 16, "data.num_classes": 3, "model.width": 8, "model.depth": 1}
    small |= {"train.steps": 50, "optim.lr": 0.03, "train.batch_size": 8, "device": "cpu"}
    full, *halves = (
        library.train(None, small | {"train.precision": name, "run_dir": name})
        for name in ("fp32", "bf16", "fp16")
    )
    assert full["metrics"]["miou"] > 0.6
    assert [summary["plan"]["autocast"] for summary in halves] == ["bf16", "fp16"]
    for summary in halves:
        assert summary["metrics"]["miou"] == pytest.approx(full["metrics"]["miou"], abs=0.03)
        assert summary["skipped_steps"] == 0


@pytest.mark.slow
def test_the_schedule_counts_steps_and_not_micro_batches():
    recipe = "optim.lr=0.1", "optim.power=1", "train.steps=10", "memory.micro_batch=1"
    train(make_set(), "run", *recipe).succeeded()
    assert scalars("run", "train/lr")[:3] == pytest.approx([0.1, 0.09, 0.08])


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        (dict(schedule="cosine", min_lr=0.2), [1, 0.8828, 0.6, 0.3172]),
        (dict(schedule="constant", warmup_steps=2), [0.5, 1, 1, 1]),
        (dict(power=1, warmup_steps=2), [0.5, 1, 1, 0.5]),
        (dict(schedule="cosine", hold=0.5), [1, 1, 1, 0.5]),
        (dict(schedule="step", milestones=[1, 3], factor=0.1), [1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedules(settings, rates):
    optim = OptimSettings(lr=1, **settings)
    assert [optim.rate(done, 4) for done in range(4)] == pytest.approx(rates, abs=1e-4)


@pytest.mark.slow
def test_epochs():
    recipe = "conf=seg_folder", f"data.root={make_set()}", *TINY, "run_dir=run"
    text = memfit("train", *recipe, "train.epochs=3", "train.val_every=epoch").succeeded().text
    assert re.findall(r"Step (\d+)", text) == ["2", "3", "5"]
    train("data", "both", "train.epochs=3").refused("train.steps has no effect")


STALLED = "optim.lr=1e-12", "model.norm=group", "train.val_every=1", "train.steps=20"


@pytest.mark.slow
def test_early_stopping_waits_for_its_patience_and_the_least_length():
    train(make_set(), "a", *STALLED, "train.patience=2").succeeded()
    text = train("data", "b", *STALLED, "train.patience=2", "train.min_steps=6").succeeded().text
    summaries = [read_json(f"{name}/summary.json") for name in "ab"]
    assert [(s["ended"], s["steps"]) for s in summaries] == [
        ("stopped early", 3),
        ("stopped early", 6),
    ]
    assert "stopped early (miou did not improve" in text


@pytest.mark.slow
def test_a_plateau_halves_the_rate():
    plateau = "optim.schedule=plateau", "optim.patience=2", "train.steps=6"
    train(make_set(), "run", *STALLED, *plateau).succeeded()
    assert [1e12 * rate for rate in scalars("run", "train/lr")] == pytest.approx(
        [1, 1, 1, 0.5, 0.5, 0.25]
    )


def poisoned(monkeypatch, steps):
    step, count = Learner.step, iter(range(1, 100))

    def with_nan(self, batch, rate):
        return step(self, [batch[0] * torch.nan, batch[1]] if next(count) in steps else batch, rate)

    monkeypatch.setattr(Learner, "step", with_nan)


def test_one_bad_batch_is_skipped_and_counted(monkeypatch):
    poisoned(monkeypatch, {2})
    train(make_set(), "run", "train.steps=4").succeeded()
    summary = read_json("run/summary.json")
    assert (summary["ended"], summary["skipped_steps"]) == ("finished", 1)
    assert weights("run")["encoder.0.1.num_batches_tracked"] == 3


@pytest.mark.slow
def test_lasting_nans_end_the_run_with_the_last_good_checkpoint(monkeypatch):
    poisoned(monkeypatch, range(5, 100))
    recipe = "train.steps=50", "train.val_every=2", "train.max_non_finite=5"
    train(make_set(), "run", *recipe).refused("diverged", "optim.lr")
    summary = read_json("run/summary.json")
    assert (summary["ended"], summary["steps"], summary["loss"]) == ("diverged", 9, None)
    assert torch.load("run/last.pt", weights_only=True)["progress"]["step"] == 4


def test_a_short_run_that_blows_up_is_not_called_finished():
    train(make_set(), "run", "optim.lr=1e30", "train.steps=5", "model.norm=none").refused(
        "diverged"
    )
    assert not list(Path("run").glob("*.pt"))


@pytest.mark.slow
def test_bands_can_be_forced_and_are_reported():
    assert "up to 3 bands" in train(make_set(), "run", "memory.bands=3").succeeded().text
    memfit("plan", "run_dir=planned", "memory.bands=3").succeeded()
    assert read_json("planned/plan.json")["bands"] == 3


@pytest.mark.slow
def test_each_offered_change_fits_and_the_crop_is_the_largest(monkeypatch):
    monkeypatch.setattr(planning, "until", nullcontext)  # The search takes the time that it needs.
    recipe = "data.crop=256", "train.batch_size=8", "memory.budget=26MB", "memory.offload=false"
    recipe += ("memory.bands=1",)
    text = train(make_set(), "run", *recipe).refused("No plan fits", "bytes").text
    offers = text.partition("the result.")[2].split()[1:]
    offered = dict(offer.split("=") for offer in offers)
    assert "data.crop" in offered
    assert "train.precision" in offered or not has_onednn_kernels(torch.bfloat16)  # Torch unfolds.
    for offer in offers:
        train("data", offer, *recipe, offer, "train.steps=1").succeeded()
    larger = int(offered["data.crop"]) + 4
    train("data", "run", *recipe, f"data.crop={larger}").refused("No plan fits")
