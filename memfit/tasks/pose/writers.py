"""Writes predicted instances as SLEAP's project, its analysis file, or DeepLabCut's CSV."""

import io
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from memfit.data.destinations import output_file
from memfit.errors import UserError
from memfit.files import OUTPUT_FORMAT, replacing, replacing_path
from memfit.importing import import_extra
from memfit.tables import as_typed, write_csv
from memfit.tasks.pose.estimator import scores_of
from memfit.tasks.pose.metadata import Metadata

_SCORER = f"memfit-format-{OUTPUT_FORMAT}"


@dataclass(slots=True)
class Result:
    file: Path
    frame: int | None
    """It is None for an image."""
    shape: tuple[int, ...]
    instances: np.ndarray
    video: Any = None
    """This is a project's own entry for the video."""
    tracks: list[int] | None = None

    @property
    def slots(self) -> list[int]:
        return list(range(len(self.instances))) if self.tracks is None else self.tracks


def destination(output: Path, videos: int, tracking: bool, metadata: Metadata) -> Path:
    path = output_file(output, [".slp", ".csv", ".h5"], "predictions.slp")
    if path.exists() and _SCORER.encode() not in path.read_bytes():
        raise UserError(f"{path} exists, and memfit did not write it. Choose another output.")
    if path.suffix.lower() == ".h5" and metadata.layout == "deeplabcut":
        import_extra("tables", "deeplabcut", "DeepLabCut's .h5 file")
        return path
    if path.suffix.lower() == ".h5" and videos > 1:
        raise UserError(
            f"output={path} holds one video, and the input has {videos}. Write a .slp file."
        )
    if path.suffix.lower() == ".h5" and not (tracking or metadata.stage == "single"):
        raise UserError(f"output={path} holds tracks. Add predict.tracking=true")
    return path


def write(path: Path, results: list[Result], metadata: Metadata, source: Path) -> None:
    if path.suffix.lower() == ".csv":
        with replacing(path, "output") as file:
            _write_csv(file, results, metadata, source)
        return
    if path.suffix.lower() == ".h5" and metadata.layout == "deeplabcut":
        _write_table(path, results, metadata, source)
        return
    import sleap_io  # It is slow to load.

    labels = _project(sleap_io, results, metadata)
    with replacing_path(path, "output") as partial:
        if path.suffix.lower() == ".slp":
            sleap_io.save_slp(labels, str(partial), restore_original_videos=False, verbose=False)
        else:
            sleap_io.save_analysis_h5(labels, str(partial))


def _write_table(path: Path, results: list[Result], metadata: Metadata, source: Path) -> None:
    """DeepLabCut's own file is the CSV file's table, as pandas stores it."""
    pandas = import_extra("pandas", "deeplabcut", "DeepLabCut's .h5 file")
    _write_csv(text := io.BytesIO(), results, metadata, source)
    text.seek(0)
    table = pandas.read_csv(text, header=list(range(4 - (metadata.stage == "single"))), index_col=0)
    with replacing_path(path, "output") as partial:
        names = table.rename(columns=as_typed).rename_axis(None)
        names.to_hdf(partial, key="df_with_missing", format="table", mode="w")


def _write_csv(out: IO[bytes], results: list[Result], metadata: Metadata, source: Path) -> None:
    """Write DeepLabCut's layout. Without tracks, individuals are in the order of their scores."""
    nodes, slots = metadata.skeleton.nodes, 1 + max(max(r.slots, default=0) for r in results)
    columns = [
        (f"individual{i + 1}", n, c)
        for i in range(slots)
        for n in nodes
        for c in ("x", "y", "likelihood")
    ]
    names = "individuals", "bodyparts", "coords"
    headers = dict(zip(names, zip(*columns, strict=True), strict=True))
    if metadata.stage == "single":
        del headers["individuals"]
    write_csv(out, [["scorer", *[_SCORER] * len(columns)]])
    write_csv(out, ([name, *cells] for name, cells in headers.items()))
    videos = {id(result.video): result.video for result in results}
    prefixes = {key: f"video {n}:" if len(videos) > 1 else "" for n, key in enumerate(videos)}
    write_csv(out, (_row(each, source, prefixes[id(each.video)], slots) for each in results))


def _row(result: Result, source: Path, prefix: str, slots: int) -> list[str]:
    name = result.file.relative_to(source if source.is_dir() else source.parent).as_posix()
    if result.frame is not None:
        name = f"{name}:{result.frame}" if source.is_dir() else f"{prefix}{result.frame}"
    values = np.full((slots, *result.instances.shape[1:]), np.nan)
    values[result.slots] = result.instances
    return [name, *("" if np.isnan(value) else f"{value:.3f}" for value in values.ravel())]


def _project(sleap_io: Any, results: list[Result], metadata: Metadata) -> Any:
    own = metadata.skeleton
    edges, symmetries = (
        [(own.nodes[a], own.nodes[b]) for a, b in p] for p in (own.edges, own.symmetries)
    )
    skeleton = sleap_io.Skeleton(list(own.nodes), edges=edges, symmetries=symmetries)
    count = max(max(result.tracks or [-1]) for result in results) + 1
    tracks = [sleap_io.Track(f"track_{number}") for number in range(count)]
    groups: dict[Any, list[Result]] = defaultdict(list)
    for result in results:  # To SLEAP, images of one size are the frames of one video.
        key = result.shape if result.frame is None else (result.file, id(result.video))
        groups[key].append(result)
    frames = []
    for group in groups.values():
        clip = _video(sleap_io, group)
        for place, result in enumerate(group):
            parts = zip(result.instances, scores_of(result.instances), result.slots, strict=True)
            instances = [
                sleap_io.PredictedInstance.from_numpy(
                    points[:, :2],
                    skeleton=skeleton,
                    point_scores=np.nan_to_num(points[:, 2]),
                    score=float(score),
                    track=tracks[slot] if tracks else None,
                )
                for points, score, slot in parts
            ]
            number = place if result.frame is None else result.frame
            frames.append(sleap_io.LabeledFrame(clip, number, instances))
    return sleap_io.Labels(
        frames, skeletons=[skeleton], tracks=tracks, provenance={"writer": _SCORER}
    )


def _video(sleap_io: Any, group: list[Result]) -> Any:
    first = group[0]
    if first.video is not None:
        if first.video.filename == str(first.file):  # Its frames are inside the package.
            first.video.open()
        return first.video
    name = [str(result.file) for result in group] if first.frame is None else str(first.file)
    try:
        return sleap_io.Video.from_filename(name)
    except ValueError:  # It opens fewer kinds of file than memfit does.
        length = len(group) if first.frame is None else (group[-1].frame or 0) + 1
        notes: dict[str, Any] = {"shape": [length, *first.shape], "grayscale": False}
        if isinstance(name, list):
            notes |= {"filename": name[0], "filenames": name}
        return sleap_io.Video(name, backend_metadata=notes, open_backend=False)
