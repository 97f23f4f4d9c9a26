"""Finds the instances in videos and images, a frame at a time, and writes them to one file."""

import csv
import io
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from memfit.data import video
from memfit.data.images import images_under, is_image_file, read_image
from memfit.errors import UserError, listed, require
from memfit.files import FORMAT, replacing
from memfit.pose.estimator import Estimator, scores_of
from memfit.pose.facts import Facts

_SCORER = f"memfit-format-{FORMAT}"


@dataclass(frozen=True, slots=True)
class _Result:
    file: Path
    frame: int | None
    """None for an image."""
    shape: tuple[int, ...]
    instances: np.ndarray


def predict(estimator: Estimator, facts: Facts, source: Path, output: Path) -> Iterator[str]:
    output = output / "predictions.slp" if output.is_dir() or not output.suffix else output
    write = {".slp": _write_slp, ".csv": _write_csv}.get(output.suffix.lower())
    require(write, "output", output, "a folder, or a file ending in .slp or .csv")
    assert write is not None
    if output.exists() and _SCORER.encode() not in output.read_bytes():
        raise UserError(f"{output} exists, and memfit did not write it. Choose another output.")
    results, errors, prepared = [], [], 0
    for file in _files(source):
        try:
            for number, image in _frames(file):
                if image.size > prepared:
                    estimator.prepare(image.shape[:2])
                    prepared = image.size
                found = estimator.instances(image, file).astype(np.float32)
                results.append(_Result(file, number, image.shape, found))
        except UserError as error:  # One bad file does not cost the others their results.
            errors.append(str(error))
    if results:
        with replacing(output, "output") as file_out:
            write(file_out, results, facts, source)
        count = sum(len(result.instances) for result in results)
        yield f"Wrote {count:,} instances in {len(results):,} frames to {output}"
    if faults := sum(stage.non_finite for stage in estimator.stages.values()):
        yield f"Warning: {faults} inputs gave maps that were not finite."
    if errors:
        raise UserError(listed("The input has", errors))


def _files(source: Path) -> Iterator[Path]:
    files = [source]
    if source.is_dir():
        videos = (p for p in source.rglob("[!.]*") if p.suffix.lower() in video.SUFFIXES)
        files = [*images_under(source), *sorted(videos)]
    if not files:
        raise UserError(f"input: {source} holds no images or videos. Check the path.")
    yield from tqdm(files, "Predicting", leave=False, delay=2, disable=len(files) == 1)


def _frames(file: Path) -> Iterator[tuple[int | None, np.ndarray]]:
    if is_image_file(file):
        yield None, read_image(file)
    else:
        frames = tqdm(video.frames_of(file), file.name, video.frame_count(file), False, delay=2)
        yield from enumerate(frames)


def _write_csv(out: IO[bytes], results: list[_Result], facts: Facts, source: Path) -> None:
    """As DeepLabCut does. The individuals are in the order of their scores, and are not tracked."""
    nodes, slots = facts.skeleton.nodes, max(1, *(len(result.instances) for result in results))
    columns = [
        (f"individual{i + 1}", n, c)
        for i in range(slots)
        for n in nodes
        for c in ("x", "y", "likelihood")
    ]
    headers = zip(("individuals", "bodyparts", "coords"), zip(*columns, strict=True), strict=True)
    text = io.TextIOWrapper(out, "utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(["scorer", *[_SCORER] * len(columns)])
    writer.writerows([name, *cells] for name, cells in list(headers)[facts.stage == "single" :])
    for result in results:
        name = result.file.relative_to(source if source.is_dir() else source.parent).as_posix()
        if result.frame is not None:
            name = f"{name}:{result.frame}" if source.is_dir() else str(result.frame)
        cells = ["" if np.isnan(value) else f"{value:.3f}" for value in result.instances.ravel()]
        writer.writerow([name, *cells, *[""] * (len(columns) - len(cells))])
    text.detach()


def _write_slp(out: IO[bytes], results: list[_Result], facts: Facts, source: Path) -> None:
    import sleap_io  # It is slow to load.

    own = facts.skeleton
    edges, symmetries = (
        [(own.nodes[a], own.nodes[b]) for a, b in p] for p in (own.edges, own.symmetries)
    )
    skeleton = sleap_io.Skeleton(list(own.nodes), edges=edges, symmetries=symmetries)
    groups: dict[Any, list[_Result]] = defaultdict(list)
    for result in results:  # To SLEAP, images of one size are the frames of one video.
        groups[result.shape if result.frame is None else result.file].append(result)
    frames = []
    for key, group in groups.items():
        name = str(key) if isinstance(key, Path) else [str(result.file) for result in group]
        clip = sleap_io.Video.from_filename(name)
        for number, result in enumerate(group):
            instances = [
                sleap_io.PredictedInstance.from_numpy(
                    points[:, :2],
                    skeleton=skeleton,
                    point_scores=np.nan_to_num(points[:, 2]),
                    score=float(score),
                )
                for points, score in zip(result.instances, scores_of(result.instances), strict=True)
            ]
            frames.append(sleap_io.LabeledFrame(clip, number, instances))
    labels = sleap_io.Labels(frames, skeletons=[skeleton], provenance={"writer": _SCORER})
    with tempfile.TemporaryDirectory() as folder:  # sleap-io writes only to a path.
        labels.save(f"{folder}/predictions.slp", verbose=False)
        out.write(Path(folder, "predictions.slp").read_bytes())
