"""A bottom-up run that knows the made-up animals, from stored weights.

`python -m tests.pose.learnt` trains the weights again.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.pose.animals import make_project
from tests.runs import memfit, weights

STORED = Path(__file__).with_suffix(".npz")
RECIPE = (
    *("conf=pose_bottomup", "model.width=8", "model.max_stride=4", "device=cpu", "optim.lr=3e-3"),
    *("pose.output_stride=2", "pose.sigma=1", "pose.paf_stride=2", "pose.paf_sigma=4"),
)


def trained(folder, steps):
    place = f"data.root={make_project(40, 2, folder / 'project')}", f"run_dir={folder / 'run'}"
    memfit("train", *RECIPE, *place, f"train.steps={steps}", f"train.val_every={steps}").succeeded()
    return folder / "run"


def learnt_run(folder):
    run = trained(folder, 1)
    with np.load(STORED) as arrays:
        model = {key: torch.from_numpy(array).float() for key, array in arrays.items()}
    for path in run.glob("*.pt"):
        torch.save(torch.load(path, weights_only=True) | {"model": model}, path)
    return run


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = weights(trained(Path(folder), 2000))
    np.savez_compressed(STORED, **{key: tensor.half().numpy() for key, tensor in model.items()})
