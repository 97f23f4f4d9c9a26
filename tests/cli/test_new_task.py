"""A task is one more module in `memfit.tasks`, and needs no edit anywhere else."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.runs import REPOSITORY, read_json, save

RECIPE = """
defaults: [_self_]
task: brightness
model: {name: unet, width: 4, depth: 1}
data: {root: data, val_share: 0.3}
train: {steps: 40, batch_size: 4}
optim: {lr: 0.01}
memory: {micro_batch: 2}
"""
COMMANDS = [
    "train --help",
    "train conf=toy.yaml noise.levels=0",
    "check conf=toy.yaml run_dir=checked",
    "train conf=toy.yaml run_dir=run noise.levels=3",
    "train run_dir=run resume=true train.steps=42",
    "eval run_dir=run",
    "predict run_dir=run input=data output=out",
    "export run_dir=run",
]


@pytest.mark.slow
def test_a_fifth_task_is_checked_trained_scored_used_and_exported():
    rng = np.random.default_rng(0)
    for number in range(14):
        name, level = [("dark", 20), ("bright", 160)][number % 2]
        save(f"data/{name}/{number}.png", rng.integers(level, level + 60, (16, 16, 3), np.uint8))
    Path("toy.yaml").write_text(RECIPE)
    code = f"""
from memfit import tasks
tasks.__path__.append({str(REPOSITORY / "tests" / "toy")!r})
from memfit.cli.main import main
print([main(command.split()) for command in {COMMANDS}])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("[0, 1, 0, 0, 0, 0, 0, 0]\n"), done.stderr
    assert "So many grey levels of noise" in done.stdout
    assert "noise.levels=0 is not valid. It must be at least 1." in done.stderr
    assert read_json("checked/check.json")["samples"] == 14
    assert (read_json("run/eval.json")["metrics"], read_json("run/summary.json")["steps"]) == (
        {"accuracy": 1},
        42,
    )
    assert [
        file.read_text() for file in Path("out").glob("*/[01].txt") if file.parent.name == "dark"
    ] == ["dark"]
    assert {file.name for file in Path("run").glob("model.*")} == {
        "model.onnx",
        "model.safetensors",
    }
