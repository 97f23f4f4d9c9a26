"""Gives each whole command's time, start-up included, as a ratio to the plain program's."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.session import Session
from benchmarks.width import inputs
from memfit.cli.stored import restored
from memfit.training.run_folder import read_checkpoint

_STEPS, _UNET = 8, "model=unet_small"
_ROOTS = "data.root=data/train data.val_root=data/val"
_TASKS = {
    "segmentation": (4, f"conf=seg_folder {_UNET} data.root=data augment.scale_range=[1,1]"),
    "volumes": (2, "conf=seg_volumes model.width=8 data.root=data"),
    "pose": (4, f"conf=pose_single {_UNET} {_ROOTS}"),
    "pages": (1, f"conf=seg_pages {_UNET} {_ROOTS}"),
}
"""Each has a batch size and keys. The networks are light, so that they do not hide the rest."""
_CASES = {
    "segmentation, 128 × 160": ((128, 160), (128, 128)),
    "segmentation, 1600 × 2400": ((1600, 2400), (384, 384)),
    "volumes, 32³": ((32, 32, 32), (32, 32, 32)),
    "volumes, 160 × 160 × 96": ((160, 160, 96), (64, 64, 64)),
    "pose, 128 × 160": ((128, 160), (128, 160)),
    "pose, 1600 × 2400": ((1600, 2400), (384, 384)),
    "pages, 360 × 256": ((360, 256), (360, 256)),
    "pages, 1080 × 768": ((1080, 768), (1080, 768)),
}
"""Each has the samples' size, and the crop."""
_LOAD = "import glob, memfit; list(map(memfit.load('run'), glob.glob('data/val/images/*')))"
_PLAIN, _MEMFIT = (
    [sys.executable, Path(__file__).with_name("plain.py")],
    [sys.executable, "-m", "memfit"],
)


def commands(session: Session) -> None:
    names = "train", "eval", "predict", "check", "load", "wrap", "run"
    session.columns = {"Input": "", "Plain training, s": ".0f"}
    session.columns |= {f"`{name}`": ".2f" for name in names}
    for name, (size, crop) in session.chosen(_CASES):
        folder = session.folder / str(len(session.rows))
        ours = _times_of_memfit(name.partition(",")[0], size, crop, folder)
        plain = {name: _seconds(folder, *_PLAIN, name) for name in names[:5]}
        session.add(name, plain["train"], *(ours[n] / plain.get(n, plain["train"]) for n in names))


def _times_of_memfit(task: str, size: tuple, crop: tuple, folder: Path) -> dict[str, float]:
    """It also leaves the plain program its case and its network."""
    inputs.write(task, size, folder / "data")
    batch, recipe = _TASKS[task]
    (folder / "case.json").write_text(
        json.dumps(dict(task=task, crop=crop, batch=batch, steps=_STEPS))
    )
    keys = recipe.split()
    keys += f"train.batch_size={batch}", f"train.steps={_STEPS}", f"train.val_every={_STEPS}"
    keys += [f"data.scale={size[0] / 1800}" if task == "pages" else f"data.crop={list(crop)}"]
    times = {"train": _seconds(folder, *_MEMFIT, "train", *keys, "run_dir=run")}
    model = restored(
        read_checkpoint(folder / "run" / "best.pt"), torch.device("cpu"), torch.float32
    )
    torch.save(model.workload.network, folder / "network.pt")
    others = {
        "eval": [*_MEMFIT, "eval", "run_dir=run"],
        "predict": [*_MEMFIT, "predict", "run_dir=run", "input=data/val/images"],
        "check": [*_MEMFIT, "check", *keys, "run_dir=check"],
        "load": [sys.executable, "-c", _LOAD],
        "wrap": [*_PLAIN, "wrap"],
        "run": [*_MEMFIT, "run", "--", *_PLAIN, "train"],
    }
    return times | {name: _seconds(folder, *command) for name, command in others.items()}


def _seconds(folder: Path, *command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
