"""Trains on the start of a clip of two flies, and tracks them through its last 300 frames."""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import sleap_io
from scipy.optimize import linear_sum_assignment

from benchmarks.commands import memfit

_FRAMES = range(1200, 1500)
_NEAREST = 20
"""In pixels. An animal whose points are further off than this, at the median, is not found."""
_TRAINING = [
    *("conf=pose_topdown", "data.val_share=0.2", "pose.anchor=thorax", "pose.sigma=1.5"),
    *("centroid.data.scale=0.125", "instance.data.scale=0.5", "model.width=8"),
    *("augment.rotation=180", "train.steps=600", "train.val_every=600"),
]


def followers(truth: np.ndarray, found: np.ndarray) -> list[list[int]]:
    """For each animal, its track in each frame that has it. Both are frames, tracks and points."""
    tracks: list[list[int]] = [[] for _ in truth[0]]
    for animals, instances in zip(truth, found, strict=True):
        distances = np.ma.masked_invalid(np.linalg.norm(animals[:, None] - instances, axis=3))
        costs = np.ma.median(distances, axis=2).filled(1e6)
        for animal, track in zip(*linear_sum_assignment(costs), strict=True):
            if costs[animal, track] < _NEAREST:
                tracks[animal].append(int(track))
    return tracks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    clip = parser.parse_args().data / "sleap-flies13" / "clip.slp"
    with tempfile.TemporaryDirectory() as folder:
        run, output = f"run_dir={folder}/run", f"{folder}/tracks.slp"
        memfit("train", *_TRAINING, f"data.root={clip}", run)
        frames = f"predict.frames={_FRAMES[0]}-{_FRAMES[-1]}"
        place = f"input={clip.with_suffix('.mp4')}", f"output={output}"
        memfit("predict", run, *place, frames, "predict.tracking=true")
        truth, found = (
            sleap_io.load_slp(str(path), open_videos=False).numpy()[_FRAMES]
            for path in (clip, output)
        )
    tracks = followers(truth, found)
    swaps = sum(before != after for own in tracks for before, after in pairwise(own))
    print(
        f"{sum(map(len, tracks))} of {len(truth) * len(tracks)} animals found, in "
        f"{found.shape[1]} tracks, with {swaps} changes of identity"
    )


if __name__ == "__main__":
    main()
