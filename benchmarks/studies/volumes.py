"""Trains `seg_volumes` on the hippocampus set, beside nnU-Net and beside a smaller patch."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import memfit
from benchmarks.measure import in_fresh_process
from benchmarks.session import Session
from benchmarks.studies.accuracy import SEEDS, spread, spread_columns
from benchmarks.tools.commands import NNUNET_TRAIN, Job, prepare_nnunet

_PATCH = [32, 48, 32]
_WAYS = {
    "The recipe, 32 × 48 × 32": {"data.crop": _PATCH},
    "memfit, in 90 MB": {"data.crop": _PATCH, "memory.budget": "90MB"},
    "A smaller patch, 24 × 32 × 24": {"data.crop": [24, 32, 24]},
}


def _trained(data: Path, folder: Path, keys: dict[str, Any]) -> tuple[float, int]:
    """Return the foreground Dice and the peak."""
    places = {"data.root": data / "hippocampus", "run_dir": folder}
    summary = memfit.train("seg_volumes", keys | places)
    return summary["metrics"]["foreground_dice"], summary["peak_bytes"]


def patches(session: Session) -> None:
    """All ways see the same number of voxels."""
    session.columns = spread_columns("foreground Dice") | {"Peak, MB": ".0f"}
    for name, own in session.chosen(_WAYS):
        steps, runs = round(200 * math.prod(_PATCH) / math.prod(own["data.crop"])), []
        for seed in SEEDS:
            keys = own | {"train.steps": steps, "seed": seed}
            folder = session.folder / f"{name}-{seed}"
            runs.append(in_fresh_process({}, _trained, session.data, folder, keys))
        scores, peaks = zip(*runs, strict=True)
        session.add(name, steps, *spread([100 * score for score in scores]), max(peaks) / 1e6)


def beside_nnunet(session: Session) -> None:
    """Both take 400 steps on one split. Ours must reach a Dice of 0.8 within 20 minutes."""
    session.columns = {"Tool": "", "Foreground Dice": ".3f", "Minutes": ".1f"}
    run, start = session.folder / "run", time.perf_counter()
    dice, _ = _trained(session.data, run, {"train.steps": 400})
    minutes = (time.perf_counter() - start) / 60
    session.add("`seg_volumes`", dice, minutes, meets_target=dice >= 0.8 and minutes <= 20)

    held_out = {Path(name).name for name in json.loads((run / "data.json").read_text())["held_out"]}
    split: dict[str, list[str]] = {"train": [], "val": []}
    for file in (files := sorted((session.data / "hippocampus" / "imagesTr").iterdir())):
        split["val" if file.name in held_out else "train"].append(file.name.split(".")[0])
    own = {"EPOCHS": "20", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    job, start = Job(session.data, session.folder, 20, os.environ | own), time.perf_counter()
    (prepare_nnunet(job, len(files)) / "splits_final.json").write_text(json.dumps([split]))
    subprocess.run(NNUNET_TRAIN.split(), env=job.environment, check=True, stdout=sys.stderr)
    (summary,) = session.folder.glob("results/**/validation/summary.json")
    dice = json.loads(summary.read_text())["foreground_mean"]["Dice"]
    session.add("nnU-Net", dice, (time.perf_counter() - start) / 60)
