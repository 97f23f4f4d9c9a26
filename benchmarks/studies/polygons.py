"""Measures how much of a line's ink its polygon keeps, round the true baselines of five real pages.

Ink is what Otsu's threshold finds inside the labelled outline. The second row needs kraken.
"""

from pathlib import Path

import cv2
import numpy as np
from lxml import etree
from PIL import Image

from benchmarks.session import Session
from memfit.tasks.pages.arrangement import arranged
from memfit.tasks.pages.layout import Layout, Shape
from memfit.tasks.pages.readers import read_documents


def labelled(file: Path, size: tuple[int, int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each line's baseline and outline, in the image's pixels."""
    root, lines = etree.parse(file), []
    factor = size[0] / float(root.find(".//{*}Page").get("HEIGHT"))
    for line in root.iterfind(".//{*}TextLine"):
        polygon = line.find(".//{*}Polygon")
        if line.get("BASELINE") and polygon is not None:
            texts = line.get("BASELINE"), polygon.get("POINTS")
            points = (np.array(text.replace(",", " ").split(), float) for text in texts)
            lines.append(tuple(factor * each.reshape(-1, 2) for each in points))
    return lines


def ours(grey: np.ndarray, baselines: list[np.ndarray]) -> list[np.ndarray | None]:
    lines = [Shape("line:default", points) for points in baselines]
    blocks = arranged(Layout(lines), grey.shape, "base", False, grey)
    polygons = {line: polygon for block in blocks for line, polygon in block.lines}
    return [polygons[line] for line in lines]


def krakens(grey: np.ndarray, baselines: list[np.ndarray]) -> list[np.ndarray | None]:
    from kraken.lib.segmentation import calculate_polygonal_environment

    lines = [np.rint(points).astype(int).tolist() for points in baselines]
    found = calculate_polygonal_environment(Image.fromarray(grey), lines)
    return [None if polygon is None else np.array(polygon) for polygon in found]


def _filled(polygon: np.ndarray | None, size: tuple[int, int]) -> np.ndarray:
    corners = [] if polygon is None else [np.rint(polygon).astype(np.int32)]
    return cv2.fillPoly(np.zeros(size, np.uint8), corners, (1,)) > 0


def ink(session: Session) -> None:
    session.columns = {"Polygons": "", "Lines": "", "Ink kept": ".1%", "Lose over 10%": ""}
    session.columns |= {"Worst keeps": ".0%", "Others' ink taken in": ".1%"}
    books: dict[Path, list] = {}
    for page in read_documents("--data", str(session.data / "alto-medieval-italian"), [], []):
        books.setdefault(page.file.parent, []).append(page)
    for name, make in session.chosen({"memfit": ours, "kraken": krakens}):
        kept, foreign = [], []
        for page in (pages[0] for pages in books.values()):
            grey = np.asarray(Image.open(page.image).convert("L"))
            lines = labelled(page.file, grey.shape)
            outlines = [_filled(outline, grey.shape) for _, outline in lines]
            text = np.any(outlines, axis=0)
            ink = text & (grey <= cv2.threshold(grey[text], 0, 255, cv2.THRESH_OTSU)[0])
            for outline, polygon in zip(outlines, make(grey, [b for b, _ in lines]), strict=True):
                own, inside = ink & outline, _filled(polygon, grey.shape)
                if own.any():
                    kept.append(inside[own].mean())
                    foreign.append((inside & ink & ~own).sum() / own.sum())
        losing = sum(1 for share in kept if share < 0.9)
        session.add(name, len(kept), np.mean(kept), losing, min(kept), np.median(foreign))
