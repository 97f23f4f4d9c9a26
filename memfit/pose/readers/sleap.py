"""SLEAP's projects and packages. Only what a user has labelled counts, and no prediction."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from memfit.data import video as videos
from memfit.errors import UserError
from memfit.pose.labels import Frame, ImageFile, Labels, Source, StoredFrames, VideoFile
from memfit.pose.skeleton import Skeleton


def read(root: Path) -> Labels | None:
    file = _project_in(root) if root.is_dir() else root
    if file is None or file.suffix.lower() != ".slp":
        return None
    import sleap_io  # It is slow to load.

    try:
        project = sleap_io.load_slp(str(file), open_videos=False)
    except Exception as error:  # A damaged file raises almost any type.
        raise UserError(f"{file} cannot be read ({error}). Save it again from SLEAP.") from None
    labelled = [frame for frame in project.labeled_frames if frame.user_instances]
    if not labelled:
        raise UserError(f"{file} has no instance that a user has labelled. Label some frames.")
    own = labelled[0].user_instances[0].skeleton
    skeleton = Skeleton(list(own.node_names), list(own.edge_inds), list(own.symmetry_inds))
    labels = Labels("sleap", file, skeleton)
    for number, video in enumerate(project.videos):
        frames = sorted((f for f in labelled if f.video is video), key=lambda f: f.frame_idx)
        try:
            _add_video(labels, video, number if len(project.videos) > 1 else None, frames)
        except UserError as error:
            labels.errors.append(str(error))
    return labels


def _project_in(folder: Path) -> Path | None:
    files = sorted(p for p in folder.glob("[!.]*") if p.suffix.lower() == ".slp")
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise UserError(f"{folder} holds several projects: {names}. Give one as data.root.")
    return files[0] if files else None


def _add_video(labels: Labels, video: Any, number: int | None, frames: list[Any]) -> None:
    names = video.filename
    shared = _source(labels.file, video) if frames and isinstance(names, str) else None
    first = PurePosixPath((names if isinstance(names, str) else names[0]).replace("\\", "/")).name
    sequence = first if number is None else f"{first} (video {number})"
    for frame in frames:
        index = int(frame.frame_idx)
        if shared is None and index >= len(names):
            raise UserError(
                f"{labels.file} labels frame {index} of {len(names)} images. Remove it."
            )
        source = shared or ImageFile(_found(labels.file, names[index]))
        points = np.array([_points(labels, instance) for instance in frame.user_instances])
        labels.frames.append(Frame.of_video(source, sequence, index, points))


def _points(labels: Labels, instance: Any) -> np.ndarray:
    names, nodes = list(instance.skeleton.node_names), labels.skeleton.nodes
    if sorted(names) != sorted(nodes):
        raise UserError(f"{labels.file} uses several skeletons. Keep one, in a project of its own.")
    points: np.ndarray = instance.numpy()[[names.index(node) for node in nodes]]
    return points


def _source(file: Path, video: Any) -> Source:
    path = _found(file, video.filename)
    if path.suffix.lower() in videos.SUFFIXES:
        return VideoFile(path)
    video.close()
    video.replace_filename(str(path), open=False)
    return StoredFrames(path, video)


def _found(file: Path, stored: str) -> Path:
    """Where the project says, or else beside it, with as many of the stored folders as fit."""
    written = PurePosixPath(stored.replace("\\", "/"))
    tails = (written.parts[start:] for start in range(len(written.parts)))
    places = list(dict.fromkeys([*(file.parent.joinpath(*tail) for tail in tails), Path(written)]))
    for place in places:
        if os.path.isfile(place):
            return place.absolute()
    raise UserError(
        f"{file} needs {stored}, which is at none of {', '.join(map(str, places))}. Put it beside "
        "the project."
    )
