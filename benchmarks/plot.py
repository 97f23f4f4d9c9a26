"""Draws the manual's two plots from the stored results."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.manual import stored

_PANELS = {"step": "FC-HarDNet-70", "step-unet": "UNet, ResNet-34", "step-deeplab": "DeepLabV3+"}
_STYLES = {
    "memfit": ("o-", "#0072b2"),
    "memfit with offload": ("*", "#0072b2"),
    "Plain": ("s", "black"),
    "Checkpointing": ("^-", "#e69f00"),
    "Checkpointing with offload": ("*", "#e69f00"),
    "torch.compile": ("D-", "#009e73"),
    "Accumulation": ("x", "#d55e00"),
}
"""A row's name, up to its first comma, is its kind."""


def memory_and_time(file: Path) -> None:
    figure = Figure(figsize=(11.4, 4.2), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (name, model) in zip(panels, _PANELS.items(), strict=True):
        for kind, (marks, colour) in _STYLES.items():
            rows = (row for row in stored(name)["rows"] if row[0].partition(",")[0] == kind)
            if points := sorted((peak, time) for _, peak, _, time, *_ in rows):
                label = "Accumulation (another gradient)" if kind == "Accumulation" else kind
                axes.plot(*zip(*points, strict=True), marks, color=colour, label=label)
        axes.set(title=f"{model}, 16 × 512 × 512", xlabel="Peak memory, MiB", xlim=(0, None))
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="Time, against the plain step", ylim=(0, None))
    panels[0].legend(loc="lower center", fontsize=8)
    figure.savefig(file, dpi=110)


def peak_and_size(file: Path) -> None:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes, (sides, plain, ours, *_) = figure.subplots(), zip(*stored("growth")["rows"], strict=True)
    numbers = list(map(int, sides))
    axes.loglog(numbers, plain, "o-", color="black", label="Plain step, predicted")
    axes.loglog(numbers, ours, "o-", color="#0072b2", label="memfit in 1 GB, measured")
    axes.set_xticks(numbers, sides)
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(title="FC-HarDNet-70, one image", xlabel="Side, pixels", ylabel="Peak memory, MB")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(file, dpi=110)
