"""Measures the accuracy and speed of the pose recipes on real labels, beside sleap-nn's."""

import json
import subprocess
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import sleap_io

import memfit
from benchmarks.session import Session
from benchmarks.studies.accuracy import SEEDS, spread
from benchmarks.tools.commands import TOOLS
from benchmarks.tools.trials import installed
from memfit.cli.api import composed_from
from memfit.cli.checking import validated
from memfit.cli.schema import of_stage
from memfit.task.base import task_of
from memfit.tasks.pose.scores import Scores
from memfit.training.loop import Trainer

_FLIES = "sleap-fly-pair/centered_pair.pkg.slp"
_SHARED = ["augment.rotation=180", "train.val_every=100000", "device=cpu"]
"""With one validation, at the end, the last weights are also the best."""


@dataclass(frozen=True)
class Case:
    data: str
    val_share: float
    overrides: list[str]


CASES = {
    "pose_single": Case(
        "dlc-openfield", 0.43, ["data.scale=0.25", "pose.sigma=1.5", "train.steps=2000"]
    ),
    "pose_topdown": Case(
        _FLIES,
        0.74,
        [
            *("pose.anchor=thorax", "centroid.data.scale=0.25", "centroid.train.steps=400"),
            *("instance.model.width=16", "instance.pose.sigma=1.5", "train.steps=1000"),
        ],
    ),
    "pose_bottomup": Case(
        _FLIES,
        0.74,
        [
            *("data.scale=0.5", "pose.output_stride=2", "pose.sigma=1.5", "pose.paf_stride=4"),
            *("pose.paf_sigma=10", "model.max_stride=16", "train.steps=800"),
        ],
    ),
}


def ours(recipe: str, overrides: list[str], folder: Path) -> tuple[dict, list[float]]:
    """Return the last weights' metrics, and each stage's median seconds a step with loading."""
    seconds: dict[int, list[float]] = {}
    step = Trainer._step

    def timed(trainer: Trainer, batches: object) -> None:
        start = time.perf_counter()
        step(trainer, batches)
        seconds.setdefault(id(trainer), []).append(time.perf_counter() - start)

    with (
        mock.patch.object(Trainer, "_step", timed),
        (folder / "memfit.log").open("w") as log,
        redirect_stdout(log),
    ):
        summary = memfit.train(recipe, [*overrides, f"run_dir={folder / 'memfit'}"])
    return summary["metrics"], [float(np.median(times)) for times in seconds.values()]


def _write_frames(data, frames: list, path: Path) -> None:
    """The frames become grey PNG files, so that both tools see the same pixels."""
    own = data.metadata.skeleton
    edges = [(own.nodes[a], own.nodes[b]) for a, b in own.edges]
    skeleton = sleap_io.Skeleton(list(own.nodes), edges=edges)
    files = [str(path.with_name(f"{path.stem}-{number:04}.png")) for number in range(len(frames))]
    for frame, file in zip(frames, files, strict=True):
        cv2.imwrite(file, data.metadata.levels(frame.read(), frame.name))
    video = sleap_io.Video.from_filename(files)
    labelled = [
        sleap_io.LabeledFrame(
            video, n, [sleap_io.Instance.from_numpy(p, skeleton) for p in frame.points]
        )
        for n, frame in enumerate(frames)
    ]
    sleap_io.Labels(labelled).save(str(path))


def theirs(recipe: str, overrides: list[str], folder: Path) -> tuple[dict, list[float]]:
    python = installed(TOOLS["sleap-nn"], folder.parent) / "python"
    config, stages = validated(*composed_from(recipe, overrides)), []
    for name in config.stages():
        own = of_stage(config, name)
        data = task_of(own).check()
        stages.append(own.stored() | {"stage": data.metadata.stage, "crop": data.metadata.crop[0]})
    for split in ("train", "val"):
        _write_frames(data, data.frames(split), folder / f"{split}.slp")
    # It must validate as it trains, and nothing is chosen by that.
    _write_frames(data, data.frames("train")[:2], folder / "watched.slp")
    (folder / "stages.json").write_text(json.dumps(stages))
    with (folder / "sleap-nn.log").open("w") as log:
        script = Path(__file__).with_name("pose_peer.py")
        subprocess.run([python, script, folder], stdout=log, stderr=log, check=True)

    nodes = data.metadata.skeleton.nodes
    found = {frame.frame_idx: frame for frame in sleap_io.load_slp(str(folder / "found.slp"))}
    scores = Scores(nodes, 0.025, one_animal=recipe == "pose_single")
    for number, frame in enumerate(data.frames("val")):
        instances = found[number].predicted_instances if number in found else []
        instances = [instance for instance in instances if np.isfinite(instance.numpy()).any()]
        points = np.reshape([instance.numpy() for instance in instances], (-1, len(nodes), 2))
        scores.add(number, points, np.array([i.score for i in instances]), frame.points)
    return scores.metrics(), json.loads((folder / "seconds.json").read_text())


def recipes(session: Session) -> None:
    session.columns = dict.fromkeys(("Recipe", "Tool", "OKS mAP", "Deviation", "Each seed"), ".3f")
    session.columns |= {"Error, px": ".2f", "Points found": ".1%", "ms a step": ".0f"}
    tools = {"memfit": ours, "sleap-nn": theirs}
    rows = {f"{recipe} {tool}": (recipe, tool) for recipe in CASES for tool in tools}
    for _, (recipe, tool) in session.chosen(rows):
        case, runs = CASES[recipe], []
        data = f"data.root={session.data / case.data}", f"data.val_share={case.val_share}"
        for seed in SEEDS:
            (folder := session.folder / f"{recipe}-{tool}-{seed}").mkdir()
            keys = [*data, *_SHARED, *case.overrides, f"seed={seed}"]
            runs.append(tools[tool](recipe, keys, folder))
        metrics, seconds = zip(*runs, strict=True)
        means = (np.mean([m[key] for m in metrics]) for key in ("mean_error_px", "points_found"))
        times = (1000 * np.median(seconds, axis=0)).tolist()
        session.add(f"`{recipe}`", tool, *spread([m["oks_map"] for m in metrics]), *means, times)
