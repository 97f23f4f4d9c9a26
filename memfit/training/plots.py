"""Draws the report's plots, each as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from memfit.task.pictures import figure, label
from memfit.task.validation import Confusion

_MOST_POINTS = 400
_MOST_BARS, _MOST_ROWS, _MOST_ROWS_WITH_NUMBERS = 60, 40, 16
_BLUE = "#2b6cb0"


def _svg(canvas: Any) -> bytes:
    canvas.savefig(out := io.BytesIO(), format="svg", bbox_inches="tight", metadata={"Date": None})
    return out.getvalue()


def curves(
    step: int, losses: Sequence[float], scores: Sequence[Sequence[float]], score_name: str
) -> bytes:
    """The losses lead up to `step`. A long run's are averaged over neighbouring steps."""
    known = np.column_stack([np.arange(step - len(losses), step) + 1, losses])
    known = known[np.isfinite(known[:, 1])]
    parts = np.array_split(known, min(len(known), _MOST_POINTS)) if len(known) else []
    with figure(10, 3) as canvas:
        left, right = canvas.subplots(1, 2, sharex=True)
        means = np.reshape([part.mean(0) for part in parts], (-1, 2))
        left.plot(*means.T, color=_BLUE, marker="." if len(means) < 30 else "")
        if len(means) and 0 < 30 * means[:, 1].min() < means[:, 1].max():
            left.set_yscale("log")
            left.yaxis.set_major_formatter("{x:g}")
            left.minorticks_off()
        right.plot(*np.reshape(scores, (-1, 2)).T, color=_BLUE, marker="o")
        left.set(title="Training loss", xlabel="Step")
        right.set(title=f"Validation {score_name}", xlabel="Step")
        return _svg(canvas)


def bars(name: str, values: dict[str, float | None]) -> bytes:
    """The classes without a score are left out."""
    shown = [(key, value) for key, value in values.items() if value is not None][:_MOST_BARS]
    with figure(4.5, 0.6 + 0.28 * len(shown)) as canvas:
        axes = canvas.subplots()
        axes.bar_label(
            axes.barh(range(len(shown)), [v for _, v in shown], color=_BLUE), fmt=" %.2f"
        )
        axes.set_yticks(range(len(shown)), [label(key) for key, _ in shown])
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(title=name, ylim=(max(1, len(shown)) - 0.4, -0.6))
        return _svg(canvas)


def matrix(confusion: Confusion) -> bytes:
    """Of many classes, the most frequent are shown."""
    rows = np.sort(np.argsort(-confusion.totals, kind="stable")[:_MOST_ROWS])
    columns = [*rows, *range(len(confusion.rows), len(confusion.columns))]
    shares = confusion.counts[rows][:, columns] / np.maximum(confusion.totals[rows, None], 1)
    has_numbers = len(rows) <= _MOST_ROWS_WITH_NUMBERS
    side = 1.5 + len(rows) * (0.4 if has_numbers else 0.2)
    with figure(side, side) as canvas:
        axes = canvas.subplots()
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
        names = [label(confusion.columns[column]) for column in columns]
        axes.set_xticks(np.arange(len(columns)) + 0.5, names, rotation=90)
        axes.set_yticks(np.arange(len(rows)) + 0.5, [label(confusion.rows[row]) for row in rows])
        axes.set(xlabel="Predicted", ylabel="True", ylim=(len(rows), 0))
        for (row, column), share in np.ndenumerate(shares) if has_numbers else ():
            if share >= 0.005:
                style = dict(ha="center", va="center", size=8, color="w" if share > 0.6 else "k")
                axes.text(column + 0.5, row + 0.5, f"{share:.0%}", **style)
        return _svg(canvas)
