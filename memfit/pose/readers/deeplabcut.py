"""DeepLabCut's projects, and its CSV files on their own."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from memfit.data.file_index import FileIndex
from memfit.data.images import SUFFIXES
from memfit.data.text import folded, read_text
from memfit.errors import UserError
from memfit.pose.labels import Frame, Labels
from memfit.pose.skeleton import Skeleton

_EMPTY = {"", "nan", "na", "n/a", "#n/a", "none", "null"}
_SCENERY = "single"
"""The individual that holds a multi-animal project's landmarks."""


@dataclass
class _Table:
    file: Path
    columns: dict[tuple[str, str, str], int]
    """By individual, body part and axis."""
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
    project = next((f.parent for f in folders if folded(f.name) == "labeled-data"), folders[0])
    tables = [_table(file) for file in files]
    parts = (part for t in tables for individual, part, _ in t.columns if individual != _SCENERY)
    labels = Labels(
        "deeplabcut", files[0] if len(files) == 1 else root, Skeleton([*dict.fromkeys(parts)])
    )
    if any(individual == _SCENERY for table in tables for individual, _, _ in table.columns):
        labels.warnings.append(
            f"{labels.file}: unique body parts belong to no animal, and are left out."
        )
    index = FileIndex(project)
    for table in tables:
        _add_rows(labels, table, index)
    _add_edges(labels, project / "config.yaml")
    return labels


def _files(root: Path) -> list[Path]:
    if root.is_file():
        return [root] if root.suffix.lower() in (".csv", ".tsv", ".txt") else []
    found = sorted(p for pattern in ("*", "*/*", "*/*/*") for p in root.glob(pattern))
    collected = [path for path in found if folded(path.name).startswith("collecteddata")]
    files = [path for path in collected if path.suffix.lower() == ".csv"]
    for path in collected:
        if path.suffix.lower() == ".h5" and all(file.parent != path.parent for file in files):
            raise UserError(f"{path} has no CSV twin. Save the labels again in DeepLabCut.")
    bare = [path for path in root.glob("[!.]*") if path.suffix.lower() == ".csv"]
    return files or sorted(
        path for path in bare if "bodyparts" in folded(read_text(path)[:100_000])
    )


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
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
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


def _add_rows(labels: Labels, table: _Table, index: FileIndex) -> None:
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
            elif who != _SCENERY:
                points[individuals.index(who), nodes.index(part), "xy".index(axis)] = number
        if (
            len(individuals) > 1 and np.isfinite(points).any()
        ):  # Not every animal is in every frame.
            points = points[~np.isnan(points).all(axis=(1, 2))]
        path = index.find(name) or beside.find(name) or beside.find_with_any_suffix(name)
        if path:
            labels.frames.append(Frame.of_image(path, index.root, points))
        else:
            labels.errors.append(
                f"{where}: {name} is in neither {index.root} nor the file's own folder. Restore "
                "the image, or remove the row."
            )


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


def _add_edges(labels: Labels, file: Path) -> None:
    if not file.is_file():
        return
    try:
        pairs = [(str(a), str(b)) for a, b in yaml.safe_load(read_text(file)).get("skeleton") or ()]
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        labels.warnings.append(f"The skeleton in {file} cannot be read, and is not used.")
        return
    nodes = labels.skeleton.nodes
    labels.skeleton.edges = [
        (nodes.index(a), nodes.index(b)) for a, b in pairs if {a, b} <= set(nodes)
    ]
