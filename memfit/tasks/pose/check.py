"""Finds every fault in a set of labels before training does, and learns what training needs."""

from dataclasses import dataclass

import numpy as np

from memfit.data import limits
from memfit.data.cache import stamp_of
from memfit.data.preprocessing import intensity_range
from memfit.data.surveying import Found, Survey, pixel_digest
from memfit.errors import UserError, first_of
from memfit.files import Record
from memfit.tables import table
from memfit.task.checking import CheckedSet, Entry
from memfit.tasks.pose.labels import Frame, ImageFile, Labels
from memfit.tasks.pose.metadata import Metadata
from memfit.tasks.pose.readers import read_labels
from memfit.tasks.pose.settings import PoseDataSettings

_SURVEY = Survey("frames", version=2)
_FAR = 0.25
"""A point may lie outside its frame by this share of the frame's longer side."""


@dataclass(eq=False)
class LabelledFrame(Entry):
    frame: Frame
    channels: int
    intensities: list[list[float]] | None


class Checked(CheckedSet[LabelledFrame, Metadata]):
    noun = "frame"

    def __init__(self, labels: Labels) -> None:
        super().__init__(labels.layout, labels.errors, labels.warnings)
        self.labels = labels

    def frames(self, split: str) -> list[Frame]:
        return [entry.frame for entry in self.split(split)]

    def counts(self, entries: list[LabelledFrame]) -> Record:
        instances = sum(len(entry.frame.points) for entry in entries)
        outside = sum(entry.frame.points_outside for entry in entries)
        points = int(self._points(entries).sum()) + outside
        return {"instances": instances, "points": points, "points_outside": outside}

    def details(self) -> Record:
        metadata = self.metadata
        return {
            "nodes": metadata.skeleton.nodes,
            "channels": metadata.channels,
            "crop": metadata.crop,
        }

    def overview(self) -> list[str]:
        height, width = self.metadata.crop
        points = zip(self.metadata.skeleton.nodes, self._points(self.entries), strict=True)
        return [
            f"Crop: {height} × {width}",
            f"Instances: {self.counts(self.entries)['instances']}, with these points:",
            table(((node, f"{count:,}") for node, count in points), "<>"),
        ]

    def _points(self, entries: list[LabelledFrame]) -> np.ndarray:
        """Return how often each node is labelled."""
        none = np.zeros(len(self.labels.skeleton.nodes), int)
        return sum((np.isfinite(entry.frame.points[..., 0]).sum(0) for entry in entries), none)


def read(data: PoseDataSettings, known: Metadata | None) -> Checked:
    labels = read_labels("data.root", data.root)
    if known:
        labels.reorder(known.skeleton.nodes)
        labels.skeleton = known.skeleton
    if data.val_root:
        _add_validation(labels, read_labels("data.val_root", data.val_root))
    frames, parallel = labels.frames, all(isinstance(f.source, ImageFile) for f in labels.frames)
    usable: list[LabelledFrame] = []
    outside: list[str] = []
    for frame, found in zip(frames, _SURVEY.over(frames, _stamp, _inspect, parallel), strict=True):
        if _is_usable(frame, found, data, labels, outside):
            identity = frame.name, frame.name, tuple(found["size"]), found["digest"]
            channels = 1 if frame.is_grey else found["channels"]
            usable.append(LabelledFrame(*identity, frame, channels, found["intensities"]))
    if outside:
        labels.warnings.append(
            f"{len(outside)} points lie just outside their frames, and count as missing: "
            f"{first_of(outside, 3)}."
        )
    if not usable and not labels.errors:
        labels.errors.append(f"{labels.file} has no instance with a usable point. Label some.")

    checked = Checked(labels)
    has_training = any(entry.frame.split == "train" for entry in usable)
    for entry in usable:
        checked.splits[entry.frame.split if has_training else "train"].append(entry)
    return checked


def _add_validation(labels: Labels, other: Labels) -> None:
    other.reorder(labels.skeleton.nodes)
    for frame in other.frames:
        frame.split = "val"
    labels.frames += other.frames
    labels.errors += other.errors
    labels.warnings += other.warnings


def _stamp(frame: Frame) -> str | None:
    stamp, crop = stamp_of(frame.source.path), getattr(frame.source, "box", None)
    return stamp and f"{stamp} {frame.name} {crop} {[each.box for each in frame.unlabelled]}"


def _inspect(frame: Frame) -> Found:
    try:
        image = frame.read()
        side = max(image.shape[:2])
        limits.require_within(frame.name, side, limits.FRAME_SIDE, "pixels a side", "Crop it.")
        frame.unlabelled_pixels(*image.shape[:2])
    except UserError as error:
        return {"error": str(error)}
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        return {"error": f"{frame.name}: an outline cannot be drawn ({error}). Mend it."}
    # Compression tints a grey video by a level or two.
    sparse = image[::4, ::4].astype(np.float32)
    is_deep = image.dtype != np.uint8
    is_grey = image.shape[2] == 3 and np.ptp(sparse, axis=2).max() <= (0 if is_deep else 3)
    planes = image[..., :1] if is_grey else image
    return {
        "size": image.shape[:2],
        "channels": planes.shape[2],
        "digest": pixel_digest(image),
        "intensities": intensity_range(planes) if is_deep else None,
    }


def _is_usable(
    frame: Frame, found: Found, data: PoseDataSettings, labels: Labels, outside: list[str]
) -> bool:
    """Leave the frame with its usable instances, in which every missing point is NaN.

    Points just outside the frame are among those, and are added to `outside`.
    """
    if error := found.get("error"):
        if error not in labels.errors:
            labels.errors.append(error)
        return False
    height, width = found["size"]
    if frame.stated_size not in (None, (height, width)):
        labels.errors.append(
            f"{frame.source.path} is {width}x{height}, which is not the size that {labels.file} "
            "gives it. Restore the image that was labelled."
        )
    if found["channels"] not in (1, 3):
        labels.errors.append(f"{frame.name} has {found['channels']} channels. Give grey or RGB.")
    points, slack = frame.points, _FAR * max(height, width)
    points[np.isnan(points).any(axis=2) | (points == -1).all(axis=2)] = np.nan
    far = ((points < -slack) | (points > np.array([width, height]) + slack)).any(axis=2)
    refused = data.far_points == "refuse"
    for instance, node in np.argwhere(far):
        x, y = points[instance, node]
        remedy = "Mend it, or set data.far_points=missing." if refused else "It counts as missing."
        (labels.errors if refused else labels.warnings).append(
            f"{labels.file}: {frame.name}, instance {instance}, node {labels.skeleton.nodes[node]} "
            f"lies at ({x:.10g}, {y:.10g}), far outside the {width}x{height} frame. {remedy}"
        )
    points[far] = np.nan
    beyond = ((points < -0.5) | (points > np.array([width, height]))).any(axis=2)
    outside += [f"{labels.skeleton.nodes[n]} in {frame.name}" for n in np.nonzero(beyond)[1]]
    frame.points_outside = int(beyond.sum())
    points[beyond] = np.nan
    empty = np.isnan(points).all(axis=(1, 2))
    labels.warnings += [
        f"{frame.name}, instance {instance} has no visible point, and is skipped."
        for instance in np.flatnonzero(empty)
    ]
    frame.points = points[~empty]
    frame.areas = None if frame.areas is None else frame.areas[~empty]
    return bool(len(frame.points))


def note_unseen_nodes(checked: Checked) -> None:
    instances = np.concatenate([frame.points for frame in checked.frames("train")])
    unseen = np.isnan(instances).all(axis=(0, 2))
    if unseen.any():
        names = ", ".join(np.array(checked.labels.skeleton.nodes)[unseen])
        checked.warnings.append(f"No training frame has a point for: {names}.")
