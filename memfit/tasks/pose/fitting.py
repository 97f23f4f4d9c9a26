"""Settles what the settings leave to the data: the skeleton's pairs, the channels and the crop."""

from dataclasses import replace

import numpy as np

from memfit.data.geometry import Size, rounded_up, scaled
from memfit.data.preprocessing import common_window
from memfit.errors import require
from memfit.tasks.pose.check import Checked
from memfit.tasks.pose.geometry import instance_crop, robust_reach
from memfit.tasks.pose.metadata import Metadata
from memfit.tasks.pose.settings import Config
from memfit.tasks.pose.skeleton import Pair, Skeleton


def fit_metadata(checked: Checked, config: Config, stage: str, stride: int) -> Metadata:
    frames, skeleton = checked.frames("train"), _skeleton(checked, config)
    count, given = len(skeleton.nodes), config.data.num_nodes
    require(given in (None, count), "data.num_nodes", given, f"the labels' {count}, or unset")
    anchor = (
        None if config.pose.anchor is None else skeleton.index("pose.anchor", config.pose.anchor)
    )
    if not frames:
        return Metadata(stage, skeleton, [], anchor, 1, None, (0, 0), 0, 0.0)
    entries = checked.split("train")
    instances = np.concatenate([frame.points for frame in frames])
    reach = robust_reach(instances, anchor)
    channels = 1 if all(entry.channels == 1 for entry in checked.entries) else 3
    channels = {"grey": 1, "rgb": 3}.get(config.data.colour, channels)
    ranges = [e.intensities for e in entries if e.intensities and e.channels <= 3]
    if channels == 1:
        ranges = [np.mean(own, axis=0, keepdims=True).tolist() for own in ranges]
    largest = scaled(np.max([e.size for e in entries], axis=0).tolist(), config.data.scale)
    return Metadata(
        stage,
        skeleton,
        _limbs(skeleton, instances, checked) if stage == "bottomup" else [],
        anchor,
        channels,
        common_window(ranges) if ranges else None,
        _crop(config, largest, reach if stage == "instance" else None, stride),
        max(len(frame.points) for frame in frames),
        reach,
        has_unlabelled=stage != "instance" and any(f.unlabelled for f in frames),
        layout=checked.layout,
    )


def _crop(config: Config, frame: Size, reach: float | None, stride: int) -> Size:
    """`reach` is given for the stage that sees one instance at a time."""
    if config.data.crop_size or reach is None:
        return rounded_up(config.data.crop_size or frame, stride)
    largest_zoom = max(1.0, config.augment.scale_range[1])
    return instance_crop(
        (reach * largest_zoom + config.augment.shift) * config.data.scale, frame, stride
    )


def _skeleton(checked: Checked, config: Config) -> Skeleton:
    skeleton, pose = replace(checked.labels.skeleton), config.pose
    if len(set(skeleton.nodes)) < len(skeleton.nodes):
        checked.errors.append(f"{checked.labels.file} gives two nodes one name. Rename one.")
    if pose.edges is not None:
        skeleton.edges = skeleton.pairs("pose.edges", pose.edges)
    if pose.symmetries is not None:
        skeleton.symmetries = skeleton.pairs("pose.symmetries", pose.symmetries)
    elif (
        config.augment.horizontal_flip or config.augment.vertical_flip
    ) and not skeleton.symmetries:
        skeleton.symmetries = skeleton.symmetries_by_name()
        if skeleton.symmetries:
            checked.warnings.append(
                f"The labels declare no left and right, so flips swap these, by their names: "
                f"{skeleton.named(skeleton.symmetries)}. pose.symmetries sets others."
            )
        else:
            checked.errors.append(
                f"Flips must swap left and right, and {checked.labels.file} does not say which "
                "nodes those are. Set 'pose.symmetries=[[a,b]]', or 'pose.symmetries=[]' if "
                "there are none, or turn the flips off."
            )
    paired = [node for pair in skeleton.symmetries for node in pair]
    require(len(set(paired)) == len(paired), "pose.symmetries", pose.symmetries, "disjoint pairs")
    return skeleton


def _limbs(skeleton: Skeleton, instances: np.ndarray, checked: Checked) -> list[Pair]:
    limbs = skeleton.tree(instances)
    added = [limb for limb in limbs if not {limb, limb[::-1]} & set(skeleton.edges)]
    if added:
        checked.warnings.append(
            f"The skeleton does not join all nodes, so grouping also uses: "
            f"{skeleton.named(added)}. pose.edges sets others."
        )
    return limbs
