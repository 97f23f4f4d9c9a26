"""Finds the instances in videos, images and SLEAP's projects, a frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from memfit.data import video
from memfit.data.images import images_under, is_image_file, read_image
from memfit.errors import UserError
from memfit.progress_bars import progress_bar
from memfit.task.pictures import overlay_path, write_overlay
from memfit.task.predicting import Predictions
from memfit.tasks.pose.labelling import PoseLabeller
from memfit.tasks.pose.pictures import drawn
from memfit.tasks.pose.readers import sleap
from memfit.tasks.pose.settings import PosePredictSettings, span_of
from memfit.tasks.pose.tracking import Tracker
from memfit.tasks.pose.writers import Result, destination, write

_LEAST_SIDE, _MOST_SIDE = 640, 1920
_Frames = Iterator[tuple[int | None, np.ndarray]]


@dataclass(frozen=True)
class _Clip:
    file: Path
    frames: Callable[[], _Frames]
    video: Any = None
    """This is a project's own entry for it."""
    place: int = 0
    """This is that entry's number."""


def predictions(
    labeller: PoseLabeller, settings: PosePredictSettings, source: Path, output: Path
) -> Predictions[_Clip]:
    estimator, metadata, warnings = labeller.estimator, labeller.metadata, list[str]()
    is_project = source.is_file() and source.suffix.lower() == ".slp"
    clips = (_of_project if is_project else _of_files)(source, settings, warnings)
    drawn_before = output.parent if output.suffix else output
    if not source.is_relative_to(drawn_before := drawn_before / "overlays"):
        clips = [clip for clip in clips if not clip.file.is_relative_to(drawn_before)]
    sequences = {None if is_image_file(clip.file) else id(clip) for clip in clips}
    output = destination(output, len(sequences), settings.tracking, metadata)
    results = list[Result]()

    def take(clip: _Clip) -> list[str]:
        own = []
        with _overlays(clip, source, output.parent) as show:
            for number, image in clip.frames():
                found = labeller.instances(image, clip.file)
                own.append(Result(clip.file, number, image.shape, found, clip.video))
                if settings.overlays:
                    side = min(max(*image.shape[:2], _LEAST_SIDE), _MOST_SIDE)
                    levels = image if image.dtype == np.uint8 else metadata.levels(image, clip.file)
                    show(number, drawn(levels, found, metadata.skeleton.edges, side))
        results.extend(own)  # A clip that fails gives none of its frames.
        return []

    def finish(count: int) -> Iterator[str]:
        yield from (f"Warning: {text}" for text in warnings)
        if settings.tracking:
            most = 1 if metadata.stage == "single" else estimator.settings.max_instances
            tracks = _track(results, partial(Tracker, metadata.reach, settings.max_gap, most))
            yield f"Found {tracks} tracks"
        if results:
            write(output, results, metadata, source)
            instances = sum(len(result.instances) for result in results)
            yield f"Wrote {instances:,} instances in {len(results):,} frames to {output}"
        if estimator.non_finite:
            yield f"Warning: {estimator.non_finite} inputs gave maps that were not finite."

    return Predictions(clips, take, finish)


@contextmanager
def _overlays(
    clip: _Clip, source: Path, folder: Path
) -> Iterator[Callable[[int | None, np.ndarray], None]]:
    """A video gets a video. An image, and each frame of a project, gets a picture."""
    stem = clip.file.relative_to(source if source.is_dir() else source.parent).with_suffix("")
    with ExitStack() as files:

        @cache
        def film() -> Callable[[np.ndarray], None]:
            path = overlay_path(clip.file, folder, f"{stem}.mp4")
            return files.enter_context(video.writing(path, like=clip.file))

        def show(number: int | None, picture: np.ndarray) -> None:
            if number is None:
                write_overlay(picture, clip.file, folder, str(stem))
            elif clip.video is None:
                film()(picture)
            else:
                write_overlay(picture, clip.file, folder, f"{stem}.{clip.place}.{number}")

        yield show


def _track(results: list[Result], new_tracker: Callable[[], Tracker]) -> int:
    """Track each video or folder of images, and return the most tracks that any one has."""
    trackers: dict[object, Tracker] = {}
    for place, result in enumerate(results):
        key = result.file.parent if result.frame is None else (result.file, id(result.video))
        tracker = trackers.get(key) or trackers.setdefault(key, new_tracker())
        frame = place if result.frame is None else result.frame
        result.tracks = tracker.numbers(frame, result.instances[..., :2])
    return max((max(result.tracks or [-1]) + 1 for result in results), default=0)


def _of_files(source: Path, settings: PosePredictSettings, warnings: list[str]) -> list[_Clip]:
    files, span = [source], span_of(settings.frames)
    if source.is_dir():
        videos = (p for p in source.rglob("[!.]*") if p.suffix.lower() in video.SUFFIXES)
        files = [*sorted(images_under(source), key=_in_natural_order), *sorted(videos)]
    if not files:
        raise UserError(f"input: {source} holds no images or videos. Check the path.")
    if settings.frames is not None and (not span or any(map(is_image_file, files))):
        kind = "videos or " if span else ""
        raise UserError(f"predict.frames={settings.frames} is for {kind}a .slp file. Leave it out.")
    return [_Clip(file, partial(_frames, file, span, warnings)) for file in files]


def _in_natural_order(path: Path) -> tuple[Path, str, int]:
    stem = path.stem.rstrip("0123456789")
    return path.parent, stem, int(path.stem[len(stem) :] or -1)


def _frames(file: Path, span: range | None, warnings: list[str]) -> _Frames:
    if is_image_file(file):
        yield None, read_image(file)
    elif span:
        seeks, count = video.seeks_exactly(file), video.frame_count(file)
        for index in progress_bar(
            range(span.start, max(span.start + 1, min(span.stop, count))), file.name
        ):
            yield index, video.read_frame(file, index, seeks)
    else:
        count, frames = 0, progress_bar(video.frames_of(file), file.name, video.frame_count(file))
        for count, frame in enumerate(frames, 1):
            yield count - 1, frame
        warnings += filter(None, [video.shortfall(file, count)])


def _of_project(file: Path, settings: PosePredictSettings, warnings: list[str]) -> list[_Clip]:
    project, span = sleap.load(file), span_of(settings.frames)
    finder = sleap.Finder(file, project.videos)
    labelled = [frame for frame in project.labeled_frames if frame.user_instances]
    choices = {"labelled": labelled, "suggested": project.suggestions}
    chosen = choices.get(settings.frames, [*labelled, *project.suggestions])
    if not (chosen or span):
        raise UserError(
            f"{file} has no {settings.frames or 'labelled or suggested'} frames. Give a range, as "
            "in predict.frames=0-99"
        )

    def frames(own: Any, indices: list[int]) -> _Frames:
        sources = finder.sources(own, indices, warnings)
        for index, source in zip(progress_bar(indices, file.name), sources, strict=True):
            yield index, source.read(index)

    clips = []
    for place, own in enumerate(project.videos):
        indices = span or sorted({int(frame.frame_idx) for frame in chosen if frame.video is own})
        if indices:
            clips.append(_Clip(file, partial(frames, own, list(indices)), own, place))
    return clips
