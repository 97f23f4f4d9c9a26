"""Finds the instances in videos and images, a frame at a time, and writes them to one file."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from memfit.bars import bar
from memfit.data import video
from memfit.data.destinations import output_file
from memfit.data.images import images_under, is_image_file, read_image
from memfit.errors import UserError, listed
from memfit.files import FORMAT, replacing
from memfit.pose.estimator import Estimator, scores_of
from memfit.pose.facts import Facts
from memfit.tables import write_csv

_SCORER = f"memfit-format-{FORMAT}"


@dataclass(frozen=True, slots=True)
class _Result:
    file: Path
    frame: int | None
    """None for an image."""
    shape: tuple[int, ...]
    instances: np.ndarray


def predict(estimator: Estimator, facts: Facts, source: Path, output: Path) -> Iterator[str]:
    output = output_file(output, [".slp", ".csv"], "predictions.slp")
    write = _write_slp if output.suffix.lower() == ".slp" else _write_csv
    if output.exists() and _SCORER.encode() not in output.read_bytes():
        raise UserError(f"{output} exists, and memfit did not write it. Choose another output.")
    results, errors, prepared = list[_Result](), [], 0
    for file in _files(source):
        own = []
        try:
            for number, image in _frames(file):
                if image.size > prepared:
                    estimator.prepare(image.shape[:2])
                    prepared = image.size
                found = estimator.instances(image, file).astype(np.float32)
                own.append(_Result(file, number, image.shape, found))
            if not is_image_file(file) and (doubt := video.shortfall(file, len(own))):
                yield f"Warning: {doubt}"
        except UserError as error:  # One bad file does not cost the others their results.
            errors.append(str(error))
        else:
            results += own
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
    yield from bar(files, "Predicting", disable=len(files) == 1)


def _frames(file: Path) -> Iterator[tuple[int | None, np.ndarray]]:
    if is_image_file(file):
        yield None, read_image(file)
    else:
        yield from enumerate(bar(video.frames_of(file), file.name, video.frame_count(file)))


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
    write_csv(out, [["scorer", *[_SCORER] * len(columns)]])
    write_csv(out, ([name, *cells] for name, cells in list(headers)[facts.stage == "single" :]))
    write_csv(out, (_row(result, source, len(columns)) for result in results))


def _row(result: _Result, source: Path, width: int) -> list[str]:
    name = result.file.relative_to(source if source.is_dir() else source.parent).as_posix()
    if result.frame is not None:
        name = f"{name}:{result.frame}" if source.is_dir() else str(result.frame)
    cells = ["" if np.isnan(value) else f"{value:.3f}" for value in result.instances.ravel()]
    return [name, *cells, *[""] * (width - len(cells))]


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
        try:
            clip = sleap_io.Video.from_filename(name)
        except ValueError:  # It opens fewer kinds of file than memfit does.
            notes: dict[str, Any] = {"shape": [len(group), *group[0].shape], "grayscale": False}
            if isinstance(name, list):
                notes |= {"filename": name[0], "filenames": name}
            clip = sleap_io.Video(name, backend_metadata=notes, open_backend=False)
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
