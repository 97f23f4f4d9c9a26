"""Finds every fault in a set of labels before training does, and learns what training needs."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from memfit.data.cache import stamp_of
from memfit.data.preprocessing import intensity_range
from memfit.data.splitting import digest_of_names
from memfit.data.surveying import Found, Survey
from memfit.errors import UserError
from memfit.pose.facts import Facts
from memfit.pose.labels import Frame, ImageFile, Labels
from memfit.pose.readers import read_labels
from memfit.pose.settings import PoseDataSettings
from memfit.pose.splitting import held_out_frames

_SURVEY = Survey("frames", version=1)
_FAR = 0.25
"""A point may lie outside its frame by this share of the frame's longer side."""
_FEW_FRAMES = 10


@dataclass
class Checked:
    labels: Labels
    found: dict[Frame, Found]
    """For each usable frame."""
    held_out: list[str] | None = None
    facts: Facts = field(init=False)

    @property
    def errors(self) -> list[str]:
        return self.labels.errors

    @property
    def warnings(self) -> list[str]:
        return self.labels.warnings

    def split(self, name: str) -> list[Frame]:
        """A set too small to part is validated on its training frames."""
        return self._own(name) or (self._own("train") if name == "val" else [])

    def count(self, split: str) -> int:
        return len(self.split(split))

    def record(self) -> dict[str, Any]:
        digest = digest_of_names(frame.name for frame in self.split("train"))
        return self.facts.plain() | {"training_digest": digest}

    def report(self) -> dict[str, Any]:
        def counts(frames: list[Frame]) -> dict[str, int]:
            return {
                "samples": len(frames),
                "instances": sum(len(frame.points) for frame in frames),
                "points": sum(int(np.isfinite(frame.points[..., 0]).sum()) for frame in frames),
            }

        sizes = Counter(tuple(found["size"]) for found in self.found.values())
        return {
            "layout": self.labels.layout,
            **counts(list(self.found)),
            "splits": {s: counts(self._own(s)) for s in ("train", "val", "test") if self._own(s)},
            "sizes": {f"{width}x{height}": n for (height, width), n in sizes.most_common()},
            "nodes": self.facts.skeleton.nodes,
            **{key: getattr(self.facts, key) for key in ("channels", "crop", "held_out")},
        }

    def overview(self) -> list[str]:
        nodes, (height, width) = self.facts.skeleton.nodes, self.facts.crop
        labelled = sum(np.isfinite(frame.points[..., 0]).sum(0) for frame in self.found)
        total, longest = self.report()["instances"], max(map(len, nodes))
        counts = zip(nodes, np.broadcast_to(labelled, len(nodes)), strict=True)
        return [f"Crop: {height} × {width}", f"Instances: {total}, with these points:"] + [
            f"  {node:<{longest}}  {count:>7,}" for node, count in counts
        ]

    def _own(self, split: str) -> list[Frame]:
        return [frame for frame in self.found if frame.split == split]


def check(data: PoseDataSettings, known: Facts | None, foreign: bool) -> Checked:
    """All but the facts."""
    labels = read_labels("data.root", data.root)
    if known:
        labels.reorder(known.skeleton.nodes)
        labels.skeleton = known.skeleton
    if data.val_root:
        _add_validation(labels, read_labels("data.val_root", data.val_root))
    frames, parallel = labels.frames, all(isinstance(f.source, ImageFile) for f in labels.frames)
    checked = Checked(labels, {})
    for frame, found in zip(frames, _SURVEY.over(frames, _stamp, _inspect, parallel), strict=True):
        if _is_usable(frame, found, data, labels):
            checked.found[frame] = found
    if not checked.found and not labels.errors:
        labels.errors.append(f"{labels.file} has no instance with a usable point. Label some.")
    _part(checked, data, known, foreign)
    _note_oddities(checked, known)
    return checked


def _add_validation(labels: Labels, other: Labels) -> None:
    other.reorder(labels.skeleton.nodes)
    for frame in other.frames:
        frame.split = "val"
    labels.frames += other.frames
    labels.errors += other.errors
    labels.warnings += other.warnings


def _stamp(frame: Frame) -> str | None:
    return (stamp := stamp_of(frame.source.path)) and f"{stamp} {frame.name}"


def _inspect(frame: Frame) -> Found:
    try:
        image = frame.read()
    except UserError as error:
        return {"error": str(error)}
    # Compression tints a grey video by a level or two.
    sparse = image[::4, ::4].astype(np.float32)
    is_grey = image.shape[2] == 3 and np.ptp(sparse, axis=2).max() <= 3 * (image.dtype == np.uint8)
    return {
        "size": image.shape[:2],
        "channels": 1 if is_grey else image.shape[2],
        "digest": hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:16],
        "intensities": None
        if image.dtype == np.uint8
        else intensity_range(image[..., :1] if is_grey else image),
    }


def _is_usable(frame: Frame, found: Found, data: PoseDataSettings, labels: Labels) -> bool:
    """Leaves the frame with its usable instances, in which every missing point is NaN."""
    if error := found.get("error"):
        labels.errors += [error] * (error not in labels.errors)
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
    empty = np.isnan(points).all(axis=(1, 2))
    labels.warnings += [
        f"{frame.name}, instance {instance} has no visible point, and is skipped."
        for instance in np.flatnonzero(empty)
    ]
    frame.points = points[~empty]
    return bool(len(frame.points))


def _part(checked: Checked, data: PoseDataSettings, known: Facts | None, foreign: bool) -> None:
    frames = list(checked.found)
    if not any(frame.split == "train" for frame in frames):
        for frame in frames:
            frame.split = "train"
    if any(frame.split == "val" for frame in frames):
        return
    frames = checked.split("train")
    if known:
        chosen = {frame.name for frame in frames} if foreign else set(known.held_out or ())
    else:
        digests = [checked.found[frame]["digest"] for frame in frames]
        chosen = held_out_frames(frames, digests, data.val_share, data.split_seed)
    for frame in frames:
        frame.split = "val" if frame.name in chosen else "train"
    checked.held_out = sorted(chosen)
    if frames and not chosen:
        checked.warnings.append(
            "No frame can be set aside, so validation uses the training frames."
        )


def _note_oddities(checked: Checked, known: Facts | None) -> None:
    first: dict[str, Frame] = {}
    for frame, found in checked.found.items():
        if (twin := first.setdefault(found["digest"], frame)) is not frame:
            effect = " They are in different splits, which flatters the score."
            checked.warnings.append(
                f"{frame.name} is a duplicate of {twin.name}.{effect * (twin.split != frame.split)}"
            )
    training = checked.split("train")
    if training and not known:
        if len(training) < _FEW_FRAMES:
            checked.warnings.append(f"There are only {len(training)} training frames.")
        unseen = np.isnan(np.concatenate([frame.points for frame in training])).all(axis=(0, 2))
        if unseen.any():
            names = ", ".join(np.array(checked.labels.skeleton.nodes)[unseen])
            checked.warnings.append(f"No training frame has a point for: {names}.")
