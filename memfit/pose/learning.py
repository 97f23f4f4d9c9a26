"""Settles what the settings leave to the data: the skeleton's pairs, the channels and the crop."""

from dataclasses import dataclass, replace

import numpy as np

from memfit.data.geometry import Size, rounded_up, scaled
from memfit.data.preprocessing import common_window
from memfit.errors import require
from memfit.pose.check import Checked
from memfit.pose.facts import Facts
from memfit.pose.geometry import instance_crop, robust_reach
from memfit.pose.settings import PoseAugmentSettings, PoseDataSettings, PoseSettings
from memfit.pose.skeleton import Pair, Skeleton


@dataclass(frozen=True)
class Learning:
    stage: str
    pose: PoseSettings
    data: PoseDataSettings
    augment: PoseAugmentSettings
    stride: int

    def facts(self, checked: Checked) -> Facts:
        frames, skeleton = checked.frames("train"), self._skeleton(checked)
        count, given = len(skeleton.nodes), self.data.num_nodes
        require(given in (None, count), "data.num_nodes", given, f"the labels' {count}, or unset")
        anchor = (
            None if self.pose.anchor is None else skeleton.index("pose.anchor", self.pose.anchor)
        )
        if not frames:
            return Facts(self.stage, skeleton, [], anchor, 1, None, (0, 0), 0, 0.0)
        entries = checked.split("train")
        instances = np.concatenate([frame.points for frame in frames])
        reach = robust_reach(instances, anchor)
        channels = 1 if all(entry.channels == 1 for entry in checked.entries) else 3
        channels = {"grey": 1, "rgb": 3}.get(self.data.colour, channels)
        ranges = [e.intensities for e in entries if e.intensities and e.channels <= 3]
        if channels == 1:
            ranges = [np.mean(own, axis=0, keepdims=True).tolist() for own in ranges]
        largest = scaled(np.max([e.size for e in entries], axis=0).tolist(), self.data.scale)
        return Facts(
            self.stage,
            skeleton,
            self._limbs(skeleton, instances, checked) if self.stage == "bottomup" else [],
            anchor,
            channels,
            common_window(ranges) if ranges else None,
            self._crop(largest, reach),
            max(len(frame.points) for frame in frames),
            reach,
            held_out=checked.held_out,
            reads_every_label=False,
            has_unlabelled=self.stage != "instance" and any(f.unlabelled for f in frames),
        )

    def _crop(self, frame: Size, reach: float) -> Size:
        if self.data.crop_size or self.stage != "instance":
            return rounded_up(self.data.crop_size or frame, self.stride)
        largest_zoom = max(1.0, self.augment.scale_range[1])
        return instance_crop(
            (reach * largest_zoom + self.augment.shift) * self.data.scale, frame, self.stride
        )

    def _skeleton(self, checked: Checked) -> Skeleton:
        skeleton, pose = replace(checked.labels.skeleton), self.pose
        if len(set(skeleton.nodes)) < len(skeleton.nodes):
            checked.errors.append(f"{checked.labels.file} gives two nodes one name. Rename one.")
        if pose.edges is not None:
            skeleton.edges = skeleton.pairs("pose.edges", pose.edges)
        if pose.symmetries is not None:
            skeleton.symmetries = skeleton.pairs("pose.symmetries", pose.symmetries)
        elif (
            self.augment.horizontal_flip or self.augment.vertical_flip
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
        require(
            len(set(paired)) == len(paired), "pose.symmetries", pose.symmetries, "disjoint pairs"
        )
        return skeleton

    def _limbs(self, skeleton: Skeleton, instances: np.ndarray, checked: Checked) -> list[Pair]:
        limbs = skeleton.tree(instances)
        added = [limb for limb in limbs if not {limb, limb[::-1]} & set(skeleton.edges)]
        if added:
            checked.warnings.append(
                f"The skeleton does not join all nodes, so grouping also uses: "
                f"{skeleton.named(added)}. pose.edges sets others."
            )
        return limbs
