"""Makes tables for the terminal, and for spreadsheets."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import IO

from tabulate import tabulate

_ALIGNMENTS = {"<": "left", ">": "right"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+@-](?![\d.]+(e[+-]?\d+)?$)")


def table(rows: Iterable[Sequence[str]], columns: str, header: Sequence[str] = ()) -> str:
    """`columns` has a < or a > for each, as a format does. Cells are shown as they are given."""
    cells = [header, *rows] if header else list(rows)
    alignments = [_ALIGNMENTS[column] for column in columns] if cells else None
    text = tabulate(cells, tablefmt="plain", disable_numparse=True, colalign=alignments)
    return textwrap.indent(text, "  ")


def write_csv(out: IO[bytes], rows: Iterable[Iterable[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.TextIOWrapper(out, "utf-8", "backslashreplace", newline="")
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    text.detach()


def as_typed(cell: str) -> str:
    """Return the cell without the apostrophe that `write_csv` may have added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
