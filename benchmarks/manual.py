"""Writes each stored result between its marks in the manual: `<!-- result NAME -->` and the end."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().with_name("results")
DOCS = RESULTS.parents[1] / "docs"


def table(columns: dict[str, str], rows: Sequence[Sequence[Any]]) -> str:
    def cell(value: Any, form: str) -> str:
        if isinstance(value, list):
            return ", ".join(cell(each, form) for each in value)
        return value or "" if isinstance(value, str | None) else format(value, form)

    lines = [columns, *(map(cell, row, columns.values()) for row in rows)]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def stored(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def updated(page: str) -> str:
    def block(mark: re.Match[str]) -> str:
        result = stored(mark[2])
        source = "<sub>{processor}, torch {torch}, commit {commit}.".format(**result["machine"])
        return f"{mark[1]}{table(result['columns'], result['rows'])}\n\n{source}</sub>\n"

    return re.sub(r"(?s)(<!-- result (\S+) -->\n).*?(?=<!-- end -->)", block, page)


def update() -> None:
    from benchmarks import plot  # Only this needs matplotlib.

    for page in DOCS.glob("*.md"):
        page.write_text(updated(page.read_text(encoding="utf-8")), encoding="utf-8")
    plot.memory_and_time(DOCS / "memory-and-time.png")
    plot.peak_and_size(DOCS / "peak-and-size.png")
