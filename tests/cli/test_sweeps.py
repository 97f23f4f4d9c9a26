import csv
import gc
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from memfit.cli import launch
from tests.own_code import NET, Net
from tests.runs import TINY, make_set, memfit, read_json

SWEEP = "train", "conf=seg_folder", "data.root=data", "-m", *NET, *TINY[2:], "train.steps=3"


def ranking(folder):
    with open(Path(folder) / "sweep.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_job_has_its_folder_and_the_sweep_is_ranked(monkeypatch):
    make_set()
    scores, main = [], launch.hydra.main
    monkeypatch.setattr(  # What a searching sweeper would be given.
        launch.hydra,
        "main",
        lambda *a, **k: lambda job: main(*a, **k)(lambda c: scores.append(job(c))),
    )
    text = memfit(*SWEEP, "optim.lr=0,0.1", "seed=0,1", "run_dir=é").succeeded().text
    rows = ranking("é")
    assert list(rows[0])[:4] == ["rank", "optim.lr", "seed", "score"]
    assert [float(row["score"]) for row in rows] == sorted(scores, reverse=True)
    assert len(set(scores)) == 4
    for row in rows:
        assert read_json(Path(row["folder"]) / "summary.json")["best"]["score"] == float(
            row["score"]
        )
    assert "rank  optim.lr  seed  score" in text
    assert EventAccumulator("é/0").Reload().PluginTagToContent("hparams")


@pytest.mark.slow
def test_failed_jobs_stop_nothing_and_hold_no_memory():
    make_set()
    gc.collect()
    jobs = "model.args.failing_rank=0,null", "memory.budget=1kB,1GB"
    assert memfit(*SWEEP, *jobs).code == 1
    (folder,) = Path("multirun").glob("*/*")
    rows = ranking(folder)
    assert [row["ended"] for row in rows] == ["finished", "failed", "failed", "failed"]
    assert "a fault in the user's code" in rows[1]["reason"]
    assert "No plan fits" in rows[3]["reason"]
    assert not [item for item in gc.get_objects() if type(item) is Net]


@pytest.mark.slow
def test_submitit_in_its_local_mode(monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).resolve().parents[2]))
    make_set()
    memfit(*SWEEP, "hydra/launcher=submitit_local", "run_dir=sweep").succeeded()
    assert [row["ended"] for row in ranking("sweep")] == ["finished"]
    shown = memfit("train", "hydra/launcher=slurm", "--cfg", "hydra").succeeded().text
    assert "SlurmLauncher" in shown
    assert "gpus_per_node: 1" in shown
