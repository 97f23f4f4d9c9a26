"""Trains on the start of a clip of two flies, and tracks them through its last 300 frames."""

from itertools import pairwise

import numpy as np
import sleap_io
from scipy.optimize import linear_sum_assignment

from benchmarks.session import Session
from benchmarks.studies.pages import command

_FRAMES = range(1200, 1500)
_NEAREST = 20
"""An animal whose points are more pixels off than this, at the median, is not found."""
_TRAINING = [
    *("conf=pose_topdown", "data.val_share=0.2", "pose.anchor=thorax", "pose.sigma=1.5"),
    *("centroid.data.scale=0.125", "instance.data.scale=0.5", "model.width=8"),
    *("augment.rotation=180", "train.steps=600", "train.val_every=600"),
]


def followers(truth: np.ndarray, found: np.ndarray) -> list[list[int]]:
    """Return each animal's track in each frame that has it. Both are frames, tracks and points."""
    tracks: list[list[int]] = [[] for _ in truth[0]]
    for animals, instances in zip(truth, found, strict=True):
        distances = np.ma.masked_invalid(np.linalg.norm(animals[:, None] - instances, axis=3))
        costs = np.ma.median(distances, axis=2).filled(1e6)
        for animal, track in zip(*linear_sum_assignment(costs), strict=True):
            if costs[animal, track] < _NEAREST:
                tracks[animal].append(int(track))
    return tracks


def flies(session: Session) -> None:
    session.columns = dict.fromkeys(("Animals", "Found", "Tracks", "Changes of identity"), "")
    clip, output = session.data / "sleap-flies13" / "clip.slp", session.folder / "tracks.slp"
    run, frames = f"run_dir={session.folder}/run", f"predict.frames={_FRAMES[0]}-{_FRAMES[-1]}"
    command("train", *_TRAINING, f"data.root={clip}", run)
    places = f"input={clip.with_suffix('.mp4')}", f"output={output}"
    command("predict", run, *places, frames, "predict.tracking=true")
    truth, found = (
        sleap_io.load_slp(str(path), open_videos=False).numpy()[_FRAMES] for path in (clip, output)
    )
    tracks = followers(truth, found)
    swaps = sum(before != after for own in tracks for before, after in pairwise(own))
    session.add(len(truth) * len(tracks), sum(map(len, tracks)), found.shape[1], swaps)
