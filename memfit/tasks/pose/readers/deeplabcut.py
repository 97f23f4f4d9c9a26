"""Reads DeepLabCut's projects, and its CSV files on their own."""

import csv
import io
import math
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memfit.data import limits
from memfit.data.file_index import Claims, FileIndex, as_written
from memfit.data.images import SUFFIXES
from memfit.data.text import folded, read_text
from memfit.errors import UserError
from memfit.tables import as_typed
from memfit.tasks.pose.labels import Frame, Labels
from memfit.tasks.pose.readers.deeplabcut_project import Project
from memfit.tasks.pose.skeleton import Skeleton

_EMPTY = {"", "nan", "na", "n/a", "#n/a", "none", "null"}
_SCENERY = "single"
"""This individual holds a multi-animal project's landmarks."""


@dataclass
class _Table:
    file: Path
    columns: dict[tuple[str, str, str], int]
    """They are found by individual, body part and axis."""
    rows: list[tuple[int, list[str]]]
    first_number: int
    """The columns before it hold the image's path."""


def read(root: Path) -> Labels | None:
    if root.suffix.lower() in (".yaml", ".yml"):
        root = root.parent
    files = _files(root)
    if not files:
        return None
    folders = [files[0].parent, *files[0].parents[1:3]]
    folder = next((f.parent for f in folders if folded(f.name) == "labeled-data"), folders[0])
    labels = Labels("deeplabcut", root, Skeleton([]))
    project = Project.read(folder / "config.yaml", labels.warnings)
    if root.is_dir():
        files = project.chosen_files(files, labels.warnings)
    tables = [_table(file) for file in _tables_among(files)]
    labels.file = tables[0].file if len(tables) == 1 else root
    parts = (part for t in tables for individual, part, _ in t.columns if individual != _SCENERY)
    nodes = list(dict.fromkeys(parts))
    if root.is_dir():
        nodes = project.chosen_parts(nodes, labels.warnings)
    limits.require_within(labels.file, len(nodes), limits.NODES, "body parts", "Keep fewer.")
    edges = [(nodes.index(a), nodes.index(b)) for a, b in project.edges if {a, b} <= set(nodes)]
    labels.skeleton = Skeleton(nodes, edges)
    if any(individual == _SCENERY for table in tables for individual, _, _ in table.columns):
        labels.warnings.append(
            f"{labels.file}: unique body parts belong to no animal, and are left out."
        )
    index, claims = FileIndex(folder), Claims()
    for table in tables:
        _add_rows(labels, table, index, claims)
    return labels


def _files(root: Path) -> list[Path]:
    if root.is_file():
        is_table = root.suffix.lower() in (".csv", ".tsv", ".txt") or _is_collected(root)
        return [root] if is_table else []
    found = sorted(p for pattern in ("*", "*/*", "*/*/*") for p in root.glob(pattern))
    bare = (path for path in root.glob("[!.]*") if path.suffix.lower() == ".csv")
    return list(filter(_is_collected, found)) or sorted(
        path for path in bare if "bodyparts" in folded(read_text(path)[:100_000])
    )


def _is_collected(path: Path) -> bool:
    return folded(path.name).startswith("collecteddata") and path.suffix.lower() in (".csv", ".h5")


def _tables_among(files: list[Path]) -> list[Path]:
    """An `.h5` is not opened, because pandas would run whatever is pickled in it."""
    tables = [file for file in files if file.suffix.lower() != ".h5"]
    folders = {table.parent for table in tables}
    if lone := [file for file in files if file.parent not in folders]:
        code = (
            "import pandas, sys; [pandas.read_hdf(f).to_csv(f[:-2] + 'csv') for f in sys.argv[1:]]"
        )
        raise UserError(
            f"{lone[0]} has no CSV twin. In DeepLabCut's environment, write one with: "
            f'python -c "{code}" {shlex.join(map(str, lone))}'
        )
    return tables


def _table(file: Path) -> _Table:
    text = read_text(file)
    axes_line = next((line for line in text.split("\n") if "coords" in folded(line[:20])), "")
    no_header = f"{file} lacks DeepLabCut's header rows, bodyparts and coords. Export it again."
    try:
        delimiter = csv.Sniffer().sniff(axes_line[:1000], ",;\t|").delimiter
    except csv.Error:
        raise UserError(no_header) from None
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [as_typed(cell.strip()) for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}. Mend it.") from None
    headers = {folded(next(filter(None, row), "")): (number, row) for number, row in rows[:12]}
    if not {"bodyparts", "coords"} <= headers.keys():
        raise UserError(no_header)
    last_line, axes = headers["coords"]
    individuals, parts = (headers.get(key, (0, []))[1] for key in ("individuals", "bodyparts"))
    columns: dict[tuple[str, str, str], int] = {}
    individual = part = ""
    for column, axis in enumerate(map(folded, axes)):
        if axis in ("x", "y"):  # A spreadsheet writes a merged cell only once.
            individual = _cell(individuals, column) or individual
            part = _cell(parts, column) or part
            if columns.setdefault((individual, part, axis), column) != column:
                raise UserError(f"{file} has two columns for the {axis} of {part}. Remove one.")
    lone = [part for who, part, axis in columns if (who, part, "xy"[axis == "x"]) not in columns]
    if lone or not columns:
        raise UserError(f"{file} needs an x and a y for {lone[0] if lone else 'a part'}. Add them.")
    names = {"scorer", "individuals", "bodyparts", "coords"}
    data = [
        (n, row) for n, row in rows if n > last_line and any(row) and folded(row[0]) not in names
    ]
    return _Table(
        file, columns, [(n, r) for n, r in data if not r[0].startswith("#")], min(columns.values())
    )


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _add_rows(labels: Labels, table: _Table, index: FileIndex, claims: Claims) -> None:
    individuals = [*dict.fromkeys(who for who, _, _ in table.columns if who != _SCENERY)]
    nodes, beside = labels.skeleton.nodes, FileIndex(table.file.parent)
    for line, row in table.rows:
        where = f"{table.file}, line {line}"
        name = "/".join(filter(None, row[: table.first_number]))
        if not name.lower().endswith(tuple(SUFFIXES)):
            labels.errors.append(f"{where}: {name!r} is not an image's path. Mend the row.")
            continue
        points = np.full((len(individuals), len(nodes), 2), np.nan)
        for (who, part, axis), column in table.columns.items():
            number = _number(_cell(row, column))
            if number is None:
                labels.errors.append(
                    f"{where}: the {axis} of {part} is {row[column]!r}. Give a number."
                )
            elif who != _SCENERY and part in nodes:
                points[individuals.index(who), nodes.index(part), "xy".index(axis)] = number
        if (
            len(individuals) > 1 and np.isfinite(points).any()
        ):  # Not every animal is in every frame.
            points = points[~np.isnan(points).all(axis=(1, 2))]
        try:
            path = _image(name, index, beside)
            claims.claim(name, path)
        except UserError as error:
            labels.errors.append(f"{where}: {error}")
        else:
            labels.frames.append(Frame.of_image(path, index.root, points))


def _image(name: str, index: FileIndex, beside: FileIndex) -> Path:
    """Every video's frames are named alike, so those of a folder that exists are only there."""
    path = index.find(name) or index.find_with_any_suffix(name)
    folder = as_written(name).parent.name
    if not path and (folded(folder) == folded(beside.root.name) or not index.has_folder(folder)):
        path = beside.find(name) or beside.find_with_any_suffix(name)
    if path is None:
        raise UserError(
            f"{name} is in neither {index.root} nor the file's own folder. Restore the image, or "
            "remove the row."
        )
    return path


def _number(cell: str) -> float | None:
    if folded(cell) in _EMPTY:
        return math.nan
    cell = cell.replace("\u2212", "-").lstrip("'")
    decimal_comma = cell.rfind(",") > cell.rfind(".")
    try:
        return float(
            cell.replace(".", "").replace(",", ".") if decimal_comma else cell.replace(",", "")
        )
    except ValueError:
        return None
