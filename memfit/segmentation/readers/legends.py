"""The files in which labelling tools name the classes and give their colours."""

import re
from pathlib import Path

from memfit.data.text import folded, read_json, read_text
from memfit.errors import UserError
from memfit.segmentation.corpus import Corpus, Legend
from memfit.segmentation.masks import Colour

_FILES = (
    "color_labels.json",
    "labelmap.txt",
    "class_dict.csv",
    "label_colors.txt",
    "class_names.txt",
    "labels.txt",
    "classes.txt",
)
_GAP = r"""[\s,;:"()\[\]]+"""
_COLOUR = re.compile(rf"(?:^|{_GAP})(\d+){_GAP}(\d+){_GAP}(\d+)(?:{_GAP}|$)")


def find_legend(folder: Path, corpus: Corpus) -> Legend:
    present = {folded(path.name): path for path in folder.iterdir()}
    for path in (present[name] for name in _FILES if name in present):
        try:
            names, colours = (
                _from_json(path) if path.suffix.lower() == ".json" else _from_text(path)
            )
        except UserError as error:
            corpus.errors.append(str(error))
            continue
        if len(names) >= 2:
            unique = [n if names.count(n) == 1 else f"{n} {i}" for i, n in enumerate(names)]
            return Legend(str(path), unique, colours)
    return Legend()


def _from_json(path: Path) -> tuple[list[str], list[Colour]]:
    content = read_json(path)
    try:
        colours = [(int(red), int(green), int(blue)) for red, green, blue in content["colors"]]
        names = content.get("labels") or [f"class {label}" for label in range(len(colours))]
        return [str(name).strip() for name, _ in zip(names, colours, strict=True)], colours
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UserError(f"{path} lacks equally long lists colors and labels. Mend it.") from None


def _from_text(path: Path) -> tuple[list[str], list[Colour] | None]:
    lines = [line.strip() for line in read_text(path).split("\n")]
    lines = [
        line for line in lines if line.strip(",;") and not line.startswith(("#", "__ignore__"))
    ]
    matches = [match for line in lines if (match := _last_colour(line))]
    if len(matches) < 2:
        return [line.strip('"') for line in lines], None
    names = [m.string[: m.start()] or m.string[m.end() :] for m in matches]
    colours = [(int(match[1]), int(match[2]), int(match[3])) for match in matches]
    if max(map(max, colours)) > 255:
        raise UserError(f"{path} has a colour above 255. Give red, green and blue from 0 to 255.")
    return [name.strip(" \t\"'") or f"class {i}" for i, name in enumerate(names)], colours


def _last_colour(line: str) -> re.Match[str] | None:
    """The last, because a name may end in a number, as in `class 1,255,0,0`."""
    return next(filter(None, (_COLOUR.match(line, at) for at in range(len(line), -1, -1))), None)
