"""Reads the files in which labelling tools name the classes and give their colours."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from PIL import ImageColor

from memfit.data import limits
from memfit.data.naming import distinct_class_names
from memfit.data.text import folded, read_json, read_text
from memfit.errors import UserError
from memfit.tasks.segmentation.corpus import Corpus, Legend
from memfit.tasks.segmentation.masks import Colour

_FILES = (
    "color_labels.json",
    "labelmap.txt",
    "class_dict.csv",
    "label_colors.txt",
    "class_names.txt",
    "labels.txt",
    "classes.txt",
)
_HEADINGS = {
    "id": "(class|label|category)?(id|idx|index|number|no|value)|pixelvalue",
    "name": "(class|label|category)?names?|class(es)?|labels?|categor(y|ies)",
    "red": "r|red",
    "green": "g|green",
    "blue": "b|blue",
    "colour": "(colou?r|rgb|hex)+(code)?",
}
_GAP = r"""[\s,;:|"()\[\]]+"""
_COLOUR = re.compile(rf"(?:^|{_GAP})(\d+){_GAP}(\d+){_GAP}(\d+)(?:{_GAP}|$)")
_NUMBERED = re.compile(r"(\d+)\s*[\s,;:|]\s*(.+)")


@dataclass
class _Row:
    name: str
    colour: Colour | None = None
    number: int | None = None


def find_legend(folder: Path, corpus: Corpus) -> Legend:
    present = {folded(path.name): path for path in folder.iterdir()}
    for path in (present[name] for name in _FILES if name in present):
        try:
            legend = read_legend(path)
        except UserError as error:
            corpus.errors.append(str(error))
            continue
        if len(legend.names or ()) >= 2:
            return legend
    return Legend()


def read_legend(path: Path) -> Legend:
    rows = _from_json(path) if path.suffix.lower() == ".json" else _from_text(path)
    limits.require_few_classes(path, len(rows))
    rows = _by_number(path, rows)
    colours = [row.colour for row in rows if row.colour]
    if not all(0 <= level <= 255 for colour in colours for level in colour):
        raise UserError(f"{path} has a colour above 255. Give red, green and blue from 0 to 255.")
    names = distinct_class_names([row.name for row in rows])
    return Legend(str(path), names, colours if len(colours) == len(rows) else None)


def _by_number(path: Path, rows: list[_Row]) -> list[_Row]:
    """Numbers are the masks' values. Where colours are, the numbers only give the order."""
    numbered = {row.number: row for row in rows if row.number is not None}
    if not numbered:
        return rows
    if len(numbered) < len(rows):
        raise UserError(f"{path} gives two classes one number. Mend it.")
    if all(row.colour for row in rows):
        return [numbered[number] for number in sorted(numbered)]
    numbers = [number for number in numbered if number != 255 or 254 in numbered]
    limits.require_few_classes(path, count := max(numbers, default=0) + 1)
    return [numbered.get(number, _Row("")) for number in range(count)]


def _from_json(path: Path) -> list[_Row]:
    content = read_json(path)
    try:
        colours = [(int(red), int(green), int(blue)) for red, green, blue in content["colors"]]
        names = content.get("labels") or [""] * len(colours)
        return [_Row(str(n).strip(), colour) for n, colour in zip(names, colours, strict=True)]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UserError(f"{path} lacks equally long lists colors and labels. Mend it.") from None


def _from_text(path: Path) -> list[_Row]:
    lines = [line.strip() for line in read_text(path, limits.SETTINGS_BYTES).split("\n")]
    lines = [s for s in lines if s.strip(',;|"') and not s.startswith(("#", "__ignore__", "sep="))]
    limits.require_few_classes(path, len(lines) - 1)
    longest = max(map(len, lines), default=0)
    limits.require_within(
        f"A line of {path}", longest, limits.LEGEND_LINE, "characters", "Mend it."
    )
    for position, line in enumerate(lines[:10]):
        for mark in ",;\t| ":
            headings = [_heading(cell) for cell in _cells(line, mark)]
            known = set(filter(None, headings))
            if {"red", "green", "blue"} <= known or ("name" in known and len(known) > 1):
                return _from_table(path, headings, lines[position + 1 :], mark)
    if lines and _heading(_bare(lines[0])) == "name":
        lines = lines[1:]
    matches = [match for line in lines if (match := _last_colour(line))]
    if len(matches) >= 2:
        return [
            _Row(_bare(m.string[: m.start()] or m.string[m.end() :]), _triple(*m.groups()))
            for m in matches
        ]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = sorted(int(match[1]) for match in numbered)
    if numbers in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return [_Row(_bare(match[2]), None, int(match[1])) for match in numbered]
    return [_Row(_bare(line)) for line in lines]


def _from_table(path: Path, headings: list[str | None], lines: list[str], mark: str) -> list[_Row]:
    rows = []
    for line in lines:
        cells = _cells(line, mark)
        if [_heading(cell) for cell in cells] == headings:
            continue
        if "name" in headings and (extra := len(cells) - len(headings)) > 0 and mark == " ":
            at = headings.index("name")
            cells[at : at + extra + 1] = [" ".join(cells[at : at + extra + 1])]
        own = dict(reversed(list(zip(headings, cells, strict=False))))
        try:
            number = int(own["id"].removesuffix(".0")) if "id" in headings else None
            if "red" in headings:
                colour: Colour | None = _triple(own["red"], own["green"], own["blue"])
            else:
                colour = _colour_in(own["colour"], line) if "colour" in headings else None
        except (KeyError, ValueError, OverflowError):
            raise UserError(
                f"{path}: the line {line!r} does not fit the header. Mend it."
            ) from None
        rows.append(_Row(own.get("name", ""), colour, number))
    return rows


def _cells(line: str, mark: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    return [cell.strip().strip("'") for cell in cells]


def _heading(cell: str) -> str | None:
    word = re.sub(r"[\W_]", "", folded(cell))
    return next((key for key, words in _HEADINGS.items() if re.fullmatch(words, word)), None)


def _bare(name: str) -> str:
    return name.strip(" \t\"',;")


def _triple(*levels: str) -> Colour:
    red, green, blue = (round(float(level.replace(",", "."))) for level in levels)
    return red, green, blue


def _colour_in(cell: str, line: str) -> Colour:
    if match := _COLOUR.search(cell) or (cell.lstrip("([").isdigit() and _last_colour(line)):
        return _triple(*match.groups())
    return ImageColor.getrgb(cell)[:3]


def _last_colour(line: str) -> re.Match[str] | None:
    """Find the last colour, because a name may end in a number, as in `class 1,255,0,0`."""
    return next(filter(None, (_COLOUR.match(line, at) for at in range(len(line), -1, -1))), None)
