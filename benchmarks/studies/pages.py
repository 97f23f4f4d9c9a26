"""Trains the page network on real manuscripts, from random weights and from kraken's."""

import json
import subprocess
import sys

import memfit
from benchmarks.session import Session
from benchmarks.studies.accuracy import SEEDS

_MERGED = ["pages.merge_lines=default", "pages.merge_regions=text"]
_SHORT = [
    *("data.scale=0.3", "train.steps=700", "train.val_every=200"),
    *("optim.lr=2e-3", "optim.schedule=cosine", "optim.warmup_steps=20"),
]
_SCORES = {"F-measure": "f_measure", "Precision": "precision", "Recall": "recall", "mIoU": "miou"}


def command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "memfit", *arguments], check=True, stdout=sys.stderr)


def from_scratch(session: Session) -> None:
    session.columns = {"Seed": "", "F-measure": ".3f"}
    keys = [*_MERGED, *_SHORT, f"data.root={session.data / 'alto-medieval-italian'}"]
    for seed in SEEDS:
        own = f"seed={seed}", f"run_dir={session.folder / str(seed)}"
        session.add(seed, memfit.train("seg_pages", [*keys, *own])["metrics"]["f_measure"])


def fine_tuning(session: Session) -> None:
    """It starts from blla.mlmodel in the working folder. Every fifth page is only scored."""
    session.columns, folder = dict.fromkeys(("Weights", *_SCORES), ".3f"), session.folder
    pages = sorted((session.data / "alto-medieval-italian").rglob("*.xml"))
    for name, own in (("kept", pages[::5]), ("given", [p for p in pages if p not in pages[::5]])):
        (folder / f"{name}.txt").write_text("\n".join(map(str, own)))
    start, run = ["weights=blla.mlmodel", *_MERGED], f"run_dir={folder / 'run'}"
    given, budget = f"data.root={folder / 'given.txt'}", "memory.budget=1.5GB"
    length = "train.epochs=2", "train.val_every=1000"
    command("train", "conf=seg_pages", *start, run, given, budget, *length)
    for name, model in (("Before", start), ("After", [run])):
        command("eval", *model, f"input={folder}/kept.txt", f"output={folder / name}.json", budget)
        metrics = json.loads((folder / f"{name}.json").read_text())["metrics"]
        session.add(name, *(metrics[key] for key in _SCORES.values()))
