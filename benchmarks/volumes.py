"""`seg_volumes` on the hippocampus set for 400 steps, and nnU-Net for as many on the same split.

It fails if ours stays below a Dice of 0.8, or takes over 20 minutes.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import memfit
from benchmarks import nnunet
from benchmarks.gauge import FOR_MEMORY


def ours(data: Path, folder: Path) -> tuple[float, float, list[str]]:
    """The Dice, the minutes, and the names of the validation cases."""
    start = time.perf_counter()
    keys = {"data.root": data, "train.steps": 400, "run_dir": folder}
    dice = memfit.train("seg_volumes", keys)["metrics"]["foreground_dice"]
    held_out = json.loads((folder / "data.json").read_text())["held_out"]
    names = [Path(name).name.removesuffix(".nii.gz") for name in held_out]
    return dice, (time.perf_counter() - start) / 60, names


def theirs(data: Path, folder: Path, held_out: list[str]) -> tuple[float, float]:
    start, files = time.perf_counter(), sorted((data / "imagesTr").iterdir())
    environment = nnunet.prepare(data, folder, len(files))
    environment = {key: value for key, value in environment.items() if key not in FOR_MEMORY}
    names = [file.name.removesuffix(".nii.gz") for file in files]
    split = {"train": [name for name in names if name not in held_out], "val": held_out}
    (prepared,) = (folder / "preprocessed").iterdir()
    (prepared / "splits_final.json").write_text(json.dumps([split]))
    nnunet.command(environment, "train 4 3d_fullres 0 -device cpu -tr FourHundredSteps")
    (summary,) = (folder / "results").rglob("validation/summary.json")
    dice = json.loads(summary.read_text())["foreground_mean"]["Dice"]
    return dice, (time.perf_counter() - start) / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    data = parser.parse_args().data / "hippocampus"
    with tempfile.TemporaryDirectory() as name:
        dice, minutes, held_out = ours(data, Path(name, "ours"))
        print(f"memfit: Dice {dice:.3f} in {minutes:.1f} minutes", flush=True)
        print("nnU-Net: Dice {:.3f} in {:.1f} minutes".format(*theirs(data, Path(name), held_out)))
    sys.exit(0 if dice >= 0.8 and minutes <= 20 else "A target was missed.")


if __name__ == "__main__":
    main()
