"""Accuracy and speed of the pose recipes on real labels, beside sleap-nn's."""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import sleap_io

import memfit
from memfit.cli.api import composed_from
from memfit.cli.checking import validated
from memfit.pose.scores import Scores
from memfit.training.loop import Trainer

_FLIES = "sleap-fly-pair/centered_pair.pkg.slp"
_SHARED = ["augment.rotation=180", "train.val_every=400", "device=cpu"]
# sleap-nn lowers its rate on a plateau, which runs this short do not reach.
_SHARED += ["optim.schedule=constant", "optim.warmup_steps=0"]


@dataclass(frozen=True)
class Case:
    data: str
    overrides: list[str]


CASES = {
    "pose_single": Case("dlc-openfield", ["data.scale=0.25", "pose.sigma=1.5", "train.steps=2000"]),
    "pose_topdown": Case(
        _FLIES,
        [
            *("pose.anchor=thorax", "centroid.data.scale=0.25", "centroid.train.steps=400"),
            *("instance.model.width=16", "instance.pose.sigma=1.5", "train.steps=1000"),
        ],
    ),
    "pose_bottomup": Case(
        _FLIES,
        [
            *("data.scale=0.5", "pose.output_stride=2", "pose.sigma=1.5", "pose.paf_stride=4"),
            *("pose.paf_sigma=10", "model.max_stride=16", "train.steps=800"),
        ],
    ),
}


def ours(recipe: str, overrides: list[str], folder: Path) -> tuple[dict, list[float]]:
    """The last weights' metrics, and each stage's median seconds a step, loading included."""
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


def _write_split(data, split: str, path: Path) -> None:
    """With the frames as grey PNG files, so that both tools see the same pixels."""
    own, frames = data.facts.skeleton, data.frames(split)
    edges = [(own.nodes[a], own.nodes[b]) for a, b in own.edges]
    skeleton = sleap_io.Skeleton(list(own.nodes), edges=edges)
    files = [str(path.with_name(f"{split}-{number:04}.png")) for number in range(len(frames))]
    for frame, file in zip(frames, files, strict=True):
        cv2.imwrite(file, data.facts.levels(frame.read(), frame.name))
    video = sleap_io.Video.from_filename(files)
    labelled = [
        sleap_io.LabeledFrame(
            video, n, [sleap_io.Instance.from_numpy(p, skeleton) for p in frame.points]
        )
        for n, frame in enumerate(frames)
    ]
    sleap_io.Labels(labelled).save(str(path))


def theirs(
    recipe: str, overrides: list[str], folder: Path, python: str
) -> tuple[dict, list[float]]:
    config, stages = validated(*composed_from(recipe, overrides)), []
    for name in config.stages():
        own = config.stage(name)
        data = own.recipe().check()
        stages.append(own.stored() | {"stage": data.facts.stage, "crop": data.facts.crop[0]})
    for split in ("train", "val"):
        _write_split(data, split, folder / f"{split}.slp")
    (folder / "stages.json").write_text(json.dumps(stages))
    with (folder / "sleap-nn.log").open("w") as log:
        script = Path(__file__).with_name("pose_peer.py")
        subprocess.run([python, script, folder], stdout=log, stderr=log, check=True)

    nodes = data.facts.skeleton.nodes
    found = {frame.frame_idx: frame for frame in sleap_io.load_slp(str(folder / "found.slp"))}
    scores = Scores(nodes, config.validation.oks_sigma, one_animal=recipe == "pose_single")
    for number, frame in enumerate(data.frames("val")):
        instances = found[number].predicted_instances if number in found else []
        instances = [instance for instance in instances if np.isfinite(instance.numpy()).any()]
        points = np.reshape([instance.numpy() for instance in instances], (-1, len(nodes), 2))
        scores.add(number, points, np.array([i.score for i in instances]), frame.points)
    return scores.metrics(), json.loads((folder / "seconds.json").read_text())


def _row(recipe: str, tool: str, metrics: dict, seconds: list[float], minutes: float) -> str:
    error = metrics["mean_error_px"]
    error = "-" if error is None else f"{error:.2f}"
    return (
        f"| {recipe} | {tool} | {metrics['oks_map']:.3f} | {error} "
        f"| {metrics['points_found']:.1%} | {metrics['frames_complete']:.0%} "
        f"| {' and '.join(f'{1000 * s:.0f}' for s in seconds)} | {minutes:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--recipes", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--sleap-nn", metavar="PYTHON", help="an interpreter that has sleap-nn")
    parser.add_argument("--keep", type=Path, help="a folder for the runs and their logs")
    args = parser.parse_args()
    print("| Recipe | Tool | OKS mAP | Error | Points found | Whole frames | ms a step | Minutes |")
    print("|---|---|---|---|---|---|---|---|")
    for recipe in args.recipes:
        overrides = [
            f"data.root={args.data / CASES[recipe].data}",
            *_SHARED,
            *CASES[recipe].overrides,
        ]
        with tempfile.TemporaryDirectory() as scratch:
            folder = (args.keep or Path(scratch)).absolute() / recipe
            folder.mkdir(parents=True)
            start = time.perf_counter()
            result = ours(recipe, overrides, folder)
            print(_row(recipe, "memfit", *result, (time.perf_counter() - start) / 60), flush=True)
            if args.sleap_nn:
                start = time.perf_counter()
                result = theirs(recipe, overrides, folder, args.sleap_nn)
                print(
                    _row(recipe, "sleap-nn", *result, (time.perf_counter() - start) / 60),
                    flush=True,
                )


if __name__ == "__main__":
    main()
