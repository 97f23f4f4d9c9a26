"""Tables for the terminal."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import tabulate

_ALIGNMENTS = {"<": "left", ">": "right"}


def table(rows: Iterable[Sequence[str]], columns: str, header: Sequence[str] = ()) -> str:
    """`columns` has a < or a > for each, as a format does. Cells are shown as they are given."""
    cells = [header, *rows] if header else list(rows)
    alignments = [_ALIGNMENTS[column] for column in columns] if cells else None
    text = tabulate(cells, tablefmt="plain", disable_numparse=True, colalign=alignments)
    return textwrap.indent(text, "  ")
