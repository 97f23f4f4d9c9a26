"""Draws the results of step.py and bands.py."""

import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import MODELS

_STYLES = {
    "memfit": ("memfit", "o-", "#0072b2"),
    "memfit, offload": ("memfit with offload", "*", "#0072b2"),
    "plain": ("Plain step", "s", "black"),
    "channels-last": ("Plain, channels-last", "s", "grey"),
    "checkpointing": ("Checkpointing", "^-", "#e69f00"),
    "checkpointing, offload": ("Checkpointing with offload", "*", "#e69f00"),
    "compile": ("torch.compile, budgeted", "D-", "#009e73"),
    "accumulation": ("Accumulation", "x", "#d55e00"),
}


def draw(folder: Path) -> None:
    """A panel for each model that has results in the folder."""
    files = [file for model in MODELS if (file := folder / f"{model}.json").exists()]
    figure = Figure(figsize=(max(7, 3.8 * len(files)), 4.2), layout="constrained")
    panels = figure.subplots(1, len(files), sharey=True, squeeze=False)[0]
    for axes, file in zip(panels, files, strict=True):
        _panel(axes, **json.loads(file.read_text()))
    panels[0].set_ylabel("Time, against the plain step")
    panels[0].set_ylim(0, 1.05 * panels[0].get_ylim()[1])
    figure.savefig(folder / "memory-and-time.png", dpi=110)


def draw_growth(rows: list[tuple[int, int, int]], file: Path) -> None:
    """Each row has a side, the plain step's bytes and memfit's."""
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes, (sides, *peaks) = figure.subplots(), zip(*rows, strict=True)
    names = (
        ("Plain step, predicted", "black"),
        ("memfit with a budget of 1 GB, measured", "#0072b2"),
    )
    for (name, colour), sizes in zip(names, peaks, strict=True):
        axes.loglog(sides, [size / 1e9 for size in sizes], "o-", color=colour, label=name)
    axes.set_xticks(sides, map(str, sides))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Side of the image, pixels", ylabel="Peak memory, GB")
    axes.set_title("FC-HarDNet-70, one image", size=10)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(file, dpi=110)


def _kind(row: dict) -> str:
    return f"{row['method']}, offload" if row["offload"] else row["method"]


def _panel(axes: Axes, problem: dict, rows: dict[str, dict]) -> None:
    for method, (name, marks, colour) in _STYLES.items():
        own = [row for row in rows.values() if _kind(row) == method]
        if not own:
            continue
        points = sorted((row["peak"] / 2**20, row["time"]) for row in own)
        error = max(row["gradient_error"] for row in own)
        label = name if method == "plain" else f"{name} (gradient error {error:.2g})"
        axes.plot(*zip(*points, strict=True), marks, color=colour, label=label)
    size = problem["size"]
    axes.set_title(f"{problem['model']}, {problem['batch']} × {size} × {size}", size=10)
    axes.set_xlabel(f"Peak memory on the {'CPU' if problem['device'] == 'cpu' else 'GPU'}, MiB")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center", fontsize=8)
