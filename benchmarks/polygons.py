"""How much of a line's ink its polygon keeps, round the true baselines of five real pages.

Ink is what Otsu's threshold finds inside the labelled outline. `--kraken` needs kraken importable.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from lxml import etree
from PIL import Image

from memfit.tasks.pages.arrangement import arranged
from memfit.tasks.pages.layout import Layout, Shape
from memfit.tasks.pages.readers import read_documents


def labelled(file: Path, size: tuple[int, int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each line's baseline and outline, in the image's pixels."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--kraken", action="store_true")
    parser.add_argument("--first", type=int, default=0, help="which page of each manuscript")
    args = parser.parse_args()
    books: dict[Path, list] = {}
    for page in read_documents("--data", str(args.data / "alto-medieval-italian"), [], []):
        books.setdefault(page.file.parent, []).append(page)
    print("| Polygons | Lines | Ink kept | Lose over 10% | Worst keeps | Others' ink taken in |")
    print("|---" * 6 + "|")
    for name, make in {"memfit": ours, **({"kraken": krakens} if args.kraken else {})}.items():
        kept, foreign = [], []
        for page in (pages[args.first] for pages in books.values()):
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
        shares = f"{np.mean(kept):.1%} | {(np.array(kept) < 0.9).sum()} | {min(kept):.0%}"
        print(f"| {name} | {len(kept)} | {shares} | {np.median(foreign):.1%} |", flush=True)


if __name__ == "__main__":
    main()
