"""nnU-Net's own commands on the hippocampus set, with its trainer and with ours in less memory.

It fails if ours needs more than a quarter of the plain step's memory, or if the first ten losses
differ by more than rounding.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import memfit.nnunet
from benchmarks.gauge import FOR_MEMORY

_TRAINERS = Path(__file__).parent / "nnunet_trainers"
_DATASET = "Dataset004_Hippocampus"


def lay_out(data: Path, folder: Path, cases: int) -> dict[str, str]:
    """Write the raw dataset, and return the variables that name nnU-Net's folders."""
    raw = folder / "raw" / _DATASET
    for kind, ending in (("imagesTr", "_0000.nii.gz"), ("labelsTr", ".nii.gz")):
        (raw / kind).mkdir(parents=True)
        for file in sorted((data / kind).iterdir())[:cases]:
            shutil.copy(file, raw / kind / file.name.replace(".nii.gz", ending))
    labels = {"background": 0, "anterior": 1, "posterior": 2}
    metadata = dict(channel_names={"0": "MRI"}, labels=labels, file_ending=".nii.gz")
    (raw / "dataset.json").write_text(json.dumps(metadata | {"numTraining": cases}))
    return {f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")}


def prepare(data: Path, folder: Path, cases: int) -> dict[str, str]:
    """Plan and preprocess. Returns the environment for nnU-Net's commands."""
    places = lay_out(data, folder, cases)
    trainers = os.pathsep.join([*memfit.nnunet.__path__, str(_TRAINERS)])
    environment = os.environ | places | FOR_MEMORY
    environment |= {
        "nnUNet_extTrainer": trainers,
        "nnUNet_n_proc_DA": "1",
        "nnUNet_def_n_proc": "1",
    }
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    command(environment, "plan_and_preprocess -d 4 -c 3d_fullres -np 1 -npfp 1")
    return environment | {"nnUNet_n_proc_DA": "0"}  # Workers would ignore the seed.


def command(environment: dict[str, str], words: str, *more: object) -> None:
    name, *options = words.split()
    program = Path(sys.executable).with_name(f"nnUNetv2_{name}")
    subprocess.run(
        [program, *options, *map(str, more)], env=environment, check=True, stdout=sys.stderr
    )


def train(environment: dict[str, str], trainer: str, budget: int | str) -> dict:
    """The losses, and the highest peak of a training step."""
    command(
        environment | {"MEMFIT_BUDGET": str(budget)},
        "train 4 3d_fullres 0 -device cpu -tr",
        trainer,
    )
    (file,) = Path(environment["nnUNet_results"]).glob(f"*/{trainer}__*/fold_0/measured.json")
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = prepare(parser.parse_args().data / "hippocampus", folder, 60)
        plain = train(environment, "ShortPlain", "auto")
        # A budget covers the step. nnU-Net's own batch and logs are measured too.
        ours = train(environment, "ShortMemfit", int(0.24 * plain["peak"]))
        (images := folder / "new").mkdir()
        shutil.copy(min((folder / "raw" / _DATASET / "imagesTr").iterdir()), images)
        predict = "predict -d 4 -c 3d_fullres -f 0 -tr ShortMemfit -device cpu -npp 1 -nps 1"
        command(environment, predict, "-i", images, "-o", folder / "masks")
        masks = len(list((folder / "masks").glob("*.nii.gz")))
    gap = max(abs(a - b) for a, b in zip(plain["losses"][:10], ours["losses"][:10], strict=True))
    less = plain["peak"] / ours["peak"]
    print(f"{ours['peak'] / 1e6:.0f} MB of {plain['peak'] / 1e6:.0f}, {less:.2f} times less.")
    print(f"The first ten losses differ by at most {gap:.0e}. {masks} of 1 volumes predicted.")
    sys.exit(0 if less >= 4 and gap < 1e-3 and masks == 1 else "A target was missed.")


if __name__ == "__main__":
    main()
