"""Reads SLEAP's projects and packages. Only what a user has labelled counts, and no prediction."""

import copy
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from memfit.data import video as videos
from memfit.data.file_index import agreement, as_written
from memfit.errors import UserError
from memfit.tasks.pose.labels import (
    Cropped,
    Frame,
    ImageFile,
    Labels,
    Source,
    StoredFrames,
    VideoFile,
)
from memfit.tasks.pose.skeleton import Skeleton

_LEVELS_UP = 3


def load(file: Path) -> Any:
    import sleap_io  # It is slow to load.

    try:
        return sleap_io.load_slp(str(file), open_videos=False)
    except Exception as error:  # A damaged file raises almost any type.
        raise UserError(f"{file} cannot be read ({error}). Save it again from SLEAP.") from None


def read(root: Path) -> Labels | None:
    file = _project_in(root) if root.is_dir() else root
    if file is None or file.suffix.lower() != ".slp":
        return None
    project = load(file)
    labelled = [frame for frame in project.labeled_frames if frame.user_instances]
    if not labelled:
        raise UserError(f"{file} has no instance that a user has labelled. Label some frames.")
    own = labelled[0].user_instances[0].skeleton
    skeleton = Skeleton(list(own.node_names), list(own.edge_inds), list(own.symmetry_inds))
    labels = Labels("sleap", file, skeleton)
    by_video = defaultdict(list)
    for frame in sorted(labelled, key=lambda frame: frame.frame_idx):
        by_video[id(frame.video)].append(frame)
    finder = Finder(file, project.videos)
    for number, video in enumerate(project.videos):
        try:
            sequence = _name_of(video, file)
            sequence += f" (video {number})" if len(project.videos) > 1 else ""
            frames = by_video[id(video)]
            sources = finder.sources(video, [int(f.frame_idx) for f in frames], labels.warnings)
            for frame, source in zip(frames, sources, strict=True):
                points = np.array([_points(labels, each) for each in frame.user_instances])
                labels.frames.append(Frame.of_video(source, sequence, int(frame.frame_idx), points))
                labels.frames[-1].is_grey = bool(video.backend_metadata.get("grayscale"))
        except UserError as error:
            labels.errors.append(str(error))
    return labels


class Finder:
    """Finds a project's videos and images after it has moved, and never takes one for another."""

    def __init__(self, file: Path, videos: list[Any]) -> None:
        self._file, self._stored = file, defaultdict(set)
        for names in (video.filename for video in videos):
            for name in [names] if isinstance(names, str) else names:
                self._stored[as_written(name).name].add(name)

    def sources(self, video: Any, indices: list[int], warnings: list[str]) -> list[Source]:
        """Return what each of these frames is read from."""
        names = video.filename
        if not indices:
            return []
        if isinstance(names, str):
            return [_source(self.find(names), video, warnings)] * len(indices)
        if max(indices) >= len(names):
            raise UserError(
                f"{self._file} has no frame {max(indices)} in its {len(names)} images. Remove it."
            )
        return [_cropped(ImageFile(self.find(names[index])), video) for index in indices]

    def find(self, stored: str) -> Path:
        """Return the place near the project that has most of the stored folders."""
        written, folder = as_written(stored), self._file.parent
        tails = [written.parts[start:] for start in range(len(written.parts))]
        beside = list(dict.fromkeys([*(folder.joinpath(*tail) for tail in tails), Path(written)]))
        above = [up.joinpath(*tail) for up in folder.parents[:_LEVELS_UP] for tail in tails[:-1]]
        found = [Path(os.path.abspath(p)) for p in (*beside, *above) if os.path.isfile(p)]
        if not found:
            raise UserError(
                f"{self._file} needs {stored}, which is at none of {', '.join(map(str, beside))}. "
                "Put it beside the project."
            )
        if os.path.isfile(folder / written):
            return found[0]
        path = max(found, key=lambda place: agreement(stored, place))
        for other in sorted(self._stored[written.name] - {stored}):
            if agreement(other, path) >= agreement(stored, path):
                raise UserError(
                    f"{self._file} needs {stored}, which has moved, and {path} may just as well be "
                    f"{other}. Put it at {folder.joinpath(*written.parts[-2:])}"
                )
        return path


def _project_in(folder: Path) -> Path | None:
    files = sorted(p for p in folder.glob("[!.]*") if p.suffix.lower() == ".slp")
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise UserError(f"{folder} holds several projects: {names}. Give one as data.root.")
    return files[0] if files else None


def _name_of(video: Any, file: Path) -> str:
    """A package's frames are named by the video that they are from."""
    names = video.filename
    name = as_written(names if isinstance(names, str) else names[0]).name
    if name != file.name:
        return name
    return _name_of(video.source_video, file) if video.source_video is not None else "package"


def _points(labels: Labels, instance: Any) -> np.ndarray:
    names, nodes = list(instance.skeleton.node_names), labels.skeleton.nodes
    if sorted(names) != sorted(nodes):
        raise UserError(f"{labels.file} uses several skeletons. Keep one, in a project of its own.")
    points: np.ndarray = instance.numpy()[[names.index(node) for node in nodes]]
    return points


def _source(path: Path, video: Any, warnings: list[str]) -> Source:
    if path.suffix.lower() not in videos.SUFFIXES:
        video = copy.deepcopy(video)
        video.close()
        video.replace_filename(str(path), open=False)
        return StoredFrames(path, video)
    seeks = videos.seeks_exactly(path)
    if not seeks:
        warnings.append(
            f"Seeking in {path} is not exact, so memfit counts its frames from the start, which is "
            "slow. A program that seeks, as SLEAP does, may have shown other frames under the same "
            "numbers: look at the contact sheet. To label it reliably, encode it again: "
            f"{videos.encoding_advice(path)}"
        )
    return _cropped(VideoFile(path, seeks), video)


def _cropped(source: Source, video: Any) -> Source:
    notes = video.backend_metadata
    if notes.get("crop") is None:
        return source
    left, top, right, bottom = map(int, notes["crop"])
    fill = notes.get("crop_fill", 0)
    return Cropped(source, (left, top, right, bottom), tuple(fill) if np.ndim(fill) else fill)
