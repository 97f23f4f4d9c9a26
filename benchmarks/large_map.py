"""`predict` on a generated 20,000 × 20,000 GeoTIFF.

It fails at 2 GB of host memory, or if the result does not lie exactly over its input.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

import memfit
from benchmarks import commands

_BLOCK, _CELL = 1000, 25
_PLACE = dict(crs="EPSG:32633", transform=rasterio.Affine(0.3, 0, 400_000, 0, -0.3, 5_800_000))


def block(top: int, left: int, side: int = _BLOCK) -> tuple[np.ndarray, np.ndarray]:
    """Squares, whose colour is their class."""
    cells = np.random.default_rng([top, left]).integers(3, size=(side // _CELL,) * 2, dtype="u1")
    labels = cells.repeat(_CELL, 0).repeat(_CELL, 1)
    return (40 + 160 * np.eye(3, dtype="u1"))[labels], labels


def trained(folder: Path) -> Path:
    for number in range(20):
        for kind, pixels in zip(("images", "masks"), block(number, 0, 100), strict=True):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"{number}.png")
    keys = {"data.root": folder, "run_dir": folder / "run", "data.crop": 64, "train.steps": 60}
    memfit.train("seg_folder", keys | {"model": "unet_small", "optim.lr": 0.01})
    return folder / "run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=20_000, help="a multiple of 1,000")
    side = parser.parse_args().side
    starts = [(top, left) for top in range(0, side, _BLOCK) for left in range(0, side, _BLOCK)]
    windows = [((top, top + _BLOCK), (left, left + _BLOCK)) for top, left in starts]
    with tempfile.TemporaryDirectory() as name:
        run, scene, out = trained(Path(name, "data")), Path(name, "scene.tif"), Path(name, "out")
        layout = dict(height=side, width=side, count=3, dtype="uint8", tiled=True)
        with rasterio.Env(GDAL_CACHEMAX=64), rasterio.open(scene, "w", **layout, **_PLACE) as file:
            for start, window in zip(starts, windows, strict=True):
                file.write(np.moveaxis(block(*start)[0], 2, 0), window=window)
        began = time.perf_counter()
        keys = f"run_dir={run}", f"input={scene}", f"output={out}"
        commands.memfit("predict", *keys)
        minutes = (time.perf_counter() - began) / 60
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        with rasterio.open(out / "scene.tif") as file:
            in_place = (file.crs, file.transform, file.shape) == (*_PLACE.values(), (side, side))
            pairs = zip(starts, windows, strict=True)
            worst = min((file.read(1, window=w) == block(*start)[1]).mean() for start, w in pairs)
    print(f"{peak / 1e9:.2f} GB and {minutes:.1f} minutes. In its place: {in_place}.")
    print(f"The worst block has {worst:.2%} of its pixels right.")
    sys.exit(0 if peak < 2e9 and in_place and worst > 0.97 else "A target was missed.")


if __name__ == "__main__":
    main()
