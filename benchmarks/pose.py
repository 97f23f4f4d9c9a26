"""Accuracy and speed of the pose recipes on real labels, beside sleap-nn's."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import sleap_io

import memfit
from memfit.cli.api import composed_from
from memfit.cli.checking import validated
from memfit.tasks.pose.scores import Scores
from memfit.training.loop import Trainer

_FLIES = "sleap-fly-pair/centered_pair.pkg.slp"
_SHARED = ["augment.rotation=180", "train.val_every=100000", "device=cpu"]
"""With one validation, at the end, the last weights are also the best."""
_LEAST_FRAMES = 50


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


def _write_frames(data, frames: list, path: Path) -> None:
    """With the frames as grey PNG files, so that both tools see the same pixels."""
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


def theirs(
    recipe: str, overrides: list[str], folder: Path, python: str
) -> tuple[dict, list[float]]:
    config, stages = validated(*composed_from(recipe, overrides)), []
    for name in config.stages():
        own = config.stage(name)
        data = own.recipe().check()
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
    scores = Scores(nodes, config.validation.oks_sigma, one_animal=recipe == "pose_single")
    for number, frame in enumerate(data.frames("val")):
        instances = found[number].predicted_instances if number in found else []
        instances = [instance for instance in instances if np.isfinite(instance.numpy()).any()]
        points = np.reshape([instance.numpy() for instance in instances], (-1, len(nodes), 2))
        scores.add(number, points, np.array([i.score for i in instances]), frame.points)
    return scores.metrics(), json.loads((folder / "seconds.json").read_text())


def _run(recipe: str, tool: str, seed: int, folder: Path, args: argparse.Namespace) -> dict:
    """A run that the folder holds already is not repeated."""
    case, result = CASES[recipe], folder / "result.json"
    if not result.exists():
        folder.mkdir(parents=True)
        data = f"data.root={args.data / case.data}", f"data.val_share={case.val_share}"
        overrides = [*data, *_SHARED, *case.overrides, f"seed={seed}", *args.set]
        frames = validated(*composed_from(recipe, overrides)).recipe().check().count("val")
        assert frames >= _LEAST_FRAMES, f"{recipe} has only {frames} validation frames"
        if tool == "memfit":
            metrics, seconds = ours(recipe, overrides, folder)
        else:
            metrics, seconds = theirs(recipe, overrides, folder, args.sleap_nn)
        result.write_text(json.dumps(metrics | {"seconds": seconds}))
    return json.loads(result.read_text())


def _row(recipe: str, tool: str, runs: list[dict]) -> str:
    def mean(key: str) -> float:
        return statistics.mean(np.nan if run[key] is None else run[key] for run in runs)

    seconds = np.median([run["seconds"] for run in runs], axis=0)
    cells = [
        *(f"`{recipe}`", tool, f"{mean('oks_map'):.3f}"),
        ", ".join(f"{run['oks_map']:.3f}" for run in runs),
        *(f"{mean('mean_error_px'):.2f}", f"{mean('points_found'):.1%}"),
        " and ".join(f"{1000 * each:.0f}" for each in seconds),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--recipes", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sleap-nn", metavar="PYTHON", help="an interpreter that has sleap-nn")
    parser.add_argument("--only", choices=["memfit", "sleap-nn"])
    parser.add_argument("--set", metavar="KEY=VALUE", nargs="+", default=[])
    parser.add_argument("--keep", type=Path, help="a folder for the runs, to go on from later")
    args = parser.parse_args()
    if args.only == "sleap-nn" and not args.sleap_nn:
        parser.error("--only sleap-nn needs --sleap-nn")
    tools = [args.only] if args.only else ["memfit", "sleap-nn"][: 1 + bool(args.sleap_nn)]
    print("| Recipe | Tool | OKS mAP | Each seed | Error, px | Points found | ms a step |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch)).absolute()
        for recipe, tool in product(args.recipes, tools):
            folders = {seed: root / f"{recipe}-{tool}-{seed}" for seed in args.seeds}
            runs = [_run(recipe, tool, *each, args) for each in folders.items()]
            print(_row(recipe, tool, runs), flush=True)


if __name__ == "__main__":
    main()
