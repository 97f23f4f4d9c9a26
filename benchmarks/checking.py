"""How `check` grows with the number of files, for masks, pose and pages.

It fails if ten times the files take over 12 times as long, or over 10% more memory.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import in_fresh_process

_COUNTS = 300, 3000
_SIDE = 256
_PAGE = """<PcGts><Page imageFilename="{name}.tif" imageWidth="256" imageHeight="256"><TextRegion>
<Coords points="8,8 240,8 240,240 8,240"/>{lines}</TextRegion></Page></PcGts>"""


def _image(path: Path, number: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(cells).resize((_SIDE, _SIDE)).save(path, compress_level=1)


def masks(root: Path, count: int) -> str:
    (root / "masks").mkdir(parents=True)
    for number in range(count):
        _image(root / "images" / f"{number}.png", number)
        Image.fromarray(np.tri(_SIDE, dtype=np.uint8)).save(root / "masks" / f"{number}.png")
    return "seg_folder"


def labelme(root: Path, count: int) -> str:
    angles = np.linspace(0, 6, 200)
    points = (128 + 90 * np.column_stack([np.cos(angles), np.sin(angles)])).tolist()
    for number in range(count):
        _image(root / f"{number}.png", number)
        content = dict(shapes=[dict(label="a", points=points)], imagePath=f"{number}.png")
        (root / f"{number}.json").write_text(json.dumps(content))
    return "seg_folder"


def pose(root: Path, count: int) -> str:
    rows = ["bodyparts,a,a,b,b", "coords,x,y,x,y"]
    for number in range(count):
        _image(root / "labeled-data" / "v" / f"img{10 * number}.png", number)
        rows.append(f"labeled-data/v/img{10 * number}.png,50,60,90,{number % 200}")
    (root / "labeled-data" / "v" / "CollectedData_a.csv").write_text("\n".join(rows))
    return "pose_single"


def pages(root: Path, count: int) -> str:
    """Each file names another suffix than its image has."""
    lines = "".join(
        f'<TextLine><Baseline points="9,{y} 230,{y}"/></TextLine>' for y in range(20, 240, 10)
    )
    for number in range(count):
        _image(root / f"{number}.png", number)
        (root / f"{number}.xml").write_text(_PAGE.format(name=number, lines=lines))
    return "seg_pages"


def _checked(conf: str, root: Path) -> tuple[float, int]:
    """The seconds once the program is loaded, and the process's peak in MiB."""
    from memfit.cli.launch import launch

    sys.stdout = sys.stderr
    start = time.perf_counter()
    if launch("check", [f"conf={conf}", f"data.root={root}", f"run_dir={root}_run"]):
        raise RuntimeError(f"{root} has faults")
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def _measured(make: Callable[[Path, int], str], count: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "data")
        cache = {"XDG_CACHE_HOME": os.path.join(folder, "cache")}
        return in_fresh_process(cache, _checked, make(root, count), root)


def main() -> None:
    print(f"| Files | {_COUNTS[0]}, s | {_COUNTS[1]:,}, s | Times as long | Peaks, MiB |")
    print("|---" * 5 + "|")
    met = True
    for make in (masks, labelme, pose, pages):
        (few, low), (many, high) = (_measured(make, count) for count in _COUNTS)
        print(
            f"| {make.__name__} | {few:.1f} | {many:.1f} | {many / few:.1f} | {low} and {high} |",
            flush=True,
        )
        met &= many <= 12 * few and high <= 1.1 * low
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
