"""Draws the results of step.py."""

import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import MODELS

_STYLES = {
    "memfit": ("memfit", "o-", "#0072b2"),
    "plain": ("Plain step", "s", "black"),
    "channels-last": ("Plain, channels-last", "s", "grey"),
    "checkpointing": ("Checkpointing", "^-", "#e69f00"),
    "compile": ("torch.compile with a budget", "D-", "#009e73"),
    "accumulation": ("Accumulation (wrong gradient)", "x", "#d55e00"),
}
_NOTE_OFFSETS = {"memfit": (6, 0), "accumulation": (-8, -22)}


def draw(folder: Path) -> None:
    """A panel for each model that has results in the folder."""
    files = [file for model in MODELS if (file := folder / f"{model}.json").exists()]
    figure = Figure(figsize=(max(7, 3.8 * len(files)), 3.9), layout="constrained")
    panels = figure.subplots(1, len(files), sharey=True, squeeze=False)[0]
    for axes, file in zip(panels, files, strict=True):
        _panel(axes, **json.loads(file.read_text()))
    panels[0].set_ylabel("Time, against the plain step")
    panels[0].set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(folder / "memory-and-time.png", dpi=110)


def _panel(axes: Axes, problem: dict, rows: list[dict]) -> None:
    plain = rows[0]["time"]["step"]
    for method, (label, marks, colour) in _STYLES.items():
        own = [row for row in rows if row["method"] == method]
        points = sorted((row["peak"] / 2**20, row["time"]["step"] / plain) for row in own)
        if points:
            axes.plot(*zip(*points, strict=True), marks, color=colour, label=label)
        if points and method in _NOTE_OFFSETS:
            note = f"gradient error {max(row['gradient_error'] for row in own):.1g}"
            offset = _NOTE_OFFSETS[method]
            axes.annotate(note, points[0], offset, textcoords="offset points", size=8, color=colour)
    size = problem["size"]
    axes.set_title(f"{problem['model']}, {problem['batch']} × {size} × {size}", size=10)
    axes.set_xlabel(f"Peak memory on the {'CPU' if problem['device'] == 'cpu' else 'GPU'}, MiB")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
