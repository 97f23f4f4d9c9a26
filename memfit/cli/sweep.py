"""Records each job of a sweep, and ranks them."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from memfit.files import FORMAT
from memfit.tables import table, write_csv
from memfit.training.processes import is_first
from memfit.training.reporting import say
from memfit.training.run_folder import RunFolder
from memfit.training.stopping import GOOD_ENDINGS

_FOLD = "data.fold"
_COLUMNS = ("score", "ended", "steps", "folder", "reason")


def record_job(
    folder: Path, sweep: str, overrides: Iterable[str], summary: Any, error: str | None
) -> None:
    """Write a job's record to a file, because a launcher may run the job on another machine."""
    summary = summary or {}
    settings = {key.lstrip("+"): value for key, _, value in (o.partition("=") for o in overrides)}
    record = {
        "sweep": sweep,
        "overrides": settings,
        "score": (summary.get("best") or {}).get("score"),
        "ended": "failed" if error else summary.get("ended", "finished"),
        "steps": summary.get("steps"),
        "folder": str(folder),
        "reason": " ".join((error or summary.get("reason", "")).split()),
    }
    RunFolder(folder, is_first()).write_json("job.json", record)


class Ranking(Callback):
    """Hydra makes it from the configuration, and so it reports back through its class."""

    records: list[dict[str, Any]] = []  # noqa: RUF012

    def __init__(self, sweep: str) -> None:
        self._sweep = sweep

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir).expanduser().absolute()
        found = (json.loads(path.read_text()) for path in folder.rglob("job.json"))
        records = [record for record in found if record.get("sweep") == self._sweep]
        records.sort(key=lambda r: (r["score"] is None, -(r["score"] or 0), r["folder"]))
        Ranking.records = records
        if not records:
            return
        keys = dict.fromkeys(key for record in records for key in record["overrides"])
        varied = [k for k in keys if len({r["overrides"].get(k) for r in records}) > 1]
        rows: list[list[Any]] = [
            [rank, *(r["overrides"].get(key, "") for key in varied), *(r[key] for key in _COLUMNS)]
            for rank, r in enumerate(records, 1)
        ]
        header = ["rank", *varied, *_COLUMNS]
        _store(folder, "sweep.csv", header, rows)
        cells = [[*map(_shown, row[:-2]), Path(row[-2]).name] for row in rows]
        say(table(cells, "<" * len(cells[0]), header[:-1]))
        say(f"The ranking is in {folder / 'sweep.csv'}")
        if _FOLD in varied:
            _summarise_folds(folder, records, [key for key in varied if key != _FOLD])


def _summarise_folds(folder: Path, records: list[dict[str, Any]], varied: list[str]) -> None:
    """Average the folds for each setting of the other keys, without those that ended badly."""
    scores: dict[tuple[str, ...], list[float | None]] = defaultdict(list)
    for record in records:
        own = scores[tuple(record["overrides"].get(key, "") for key in varied)]
        own.append(record["score"] if record["ended"] in GOOD_ENDINGS else None)
    rows: list[list[Any]] = []
    for values, each in scores.items():
        known = [score for score in each if score is not None]
        mean, deviation = fmean(known) if known else None, stdev(known) if known[1:] else None
        rows.append([*values, len(known), len(each) - len(known), mean, deviation])
    rows.sort(key=lambda row: -(row[-2] or 0))
    header = [*varied, "folds", "failed", "mean", "deviation"]
    _store(folder, "folds.csv", header, rows)
    say(
        "Over the folds:\n"
        + table([[*map(_shown, row)] for row in rows], "<" * len(header), header)
    )


def _store(folder: Path, name: str, header: list[str], rows: list[list[Any]]) -> None:
    text = io.BytesIO()
    write_csv(text, [[*header, "format"], *([*row, FORMAT] for row in rows)])
    RunFolder(folder, is_first()).write_bytes(name, text.getvalue())


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else re.sub(r"^'(.*)'$", r"\1", str(value))
