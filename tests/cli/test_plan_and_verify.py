import re

import pytest

from memfit.autoscale.ops.reductions import Sum
from memfit.training import common_gpus
from tests.own_code import NET
from tests.runs import memfit, read_json


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "budget", "offload"), [("cuda:7", 4e9, "false"), ("cuda:7", 2e9, "true")]
)
def test_cityscapes_fits_small_gpus(device, budget, offload, monkeypatch):
    monkeypatch.setattr(common_gpus, "_SIZES", ())
    plan = f"device={device}", f"memory.budget={budget:.0f}", f"memory.offload={offload}"
    text = memfit("plan", "conf=seg_cityscapes", *plan, "run_dir=.").succeeded().text
    plan = read_json("plan.json")
    assert plan["peak_bytes"] <= plan["budget_bytes"] == budget < 12e9 < plan["plain_peak_bytes"]
    assert (plan["exact"], plan["estimate"], plan["batch_size"]) == (True, True, 16)
    assert "An estimate" in text


@pytest.mark.slow
def test_the_table_trades_time_for_memory_and_says_what_it_assumed():
    recipe = "conf=seg_folder", "model.depth=2", "train.batch_size=32", "device=cpu"
    text = memfit("plan", *recipe, "plan.seconds=3600", "run_dir=.").succeeded().text
    assert "assumes data.num_classes=2 and data.crop=256" in text
    rows = read_json("plan.json")["cards"]
    times = [row["plan"]["relative_time"] or 1 for row in rows]
    assert times[0] > times[-1] == 1
    assert all(row["plan"]["peak_bytes"] < row["gib"] * 2**30 for row in rows)
    assert re.search(r"2 GB .* gradient accumulation", text)


def test_explain_prints_the_graph_and_the_schedule(monkeypatch):
    monkeypatch.setattr(common_gpus, "_SIZES", ())
    recipe = *NET, "data.crop=16", "memory.micro_batch=1", "run_dir=."
    assert "Graph:" not in memfit("plan", *recipe).succeeded().text
    text = memfit("plan", *recipe, "plan.explain=true").succeeded().text
    assert re.search(r"(?s)Graph:.*= convolution\(.*Schedule:.*micro-batches of 1", text)
    memfit("train", "plan.explain=true").refused("plan.explain has no effect on train")


@pytest.mark.slow
def test_a_budget_of_a_kilobyte_is_refused_with_both_figures():
    memfit("plan", "memory.budget=1kB").refused("(1000 bytes)", "the smallest needs")


def test_verify_shows_equality_where_accumulation_is_far_off():
    text = memfit("verify", *NET, "data.crop=16").succeeded().text
    rows = [list(map(float, row.split())) for row in re.findall(r"(?m)^ +\d( .*)$", text)]
    assert len(rows) == 3
    assert all(max(row[:3]) < 1e-12 < 1e-2 < row[3] for row in rows)


def test_verify_can_fail(monkeypatch):
    monkeypatch.setattr(Sum, "result", lambda self: (self._total * 1.0001).to(self._value.dtype))
    memfit("verify", *NET, "data.crop=16").refused("differ by more than 1e-09")


@pytest.mark.parametrize(("budget", "words"), [("4GB", "Plan: "), ("100MB", "memory.budget=")])
def test_the_verdict_does_not_wait_for_the_advice(budget, words):
    small = "model.width=16", "data.crop=256", "data.num_classes=3", "memory.offload=false"
    text = memfit(
        "plan",
        "conf=seg_folder",
        *small,
        "memory.bands=1",
        f"memory.budget={budget}",
        "plan.seconds=0",
    ).text
    assert text.index(words) < text.index("plan.seconds=600")
    assert "trying" not in text


@pytest.mark.slow
def test_a_second_run_takes_its_schedule_from_the_first(monkeypatch):
    recipe = "plan", "data.crop=16", "memory.budget=min", "plan.seconds=0"
    memfit(*recipe, "run_dir=first").succeeded()
    monkeypatch.delattr("memfit.autoscale.schedule.scheduler._searched")
    memfit(*recipe, "run_dir=second").succeeded()
    assert read_json("second/plan.json") == read_json("first/plan.json")
