"""Pose estimation as the commands see it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from memfit.data.geometry import Size, rounded_up, scaled
from memfit.data.sheets import sheet, spread_over
from memfit.errors import UserError
from memfit.files import Record
from memfit.models.outputs import class_tensors
from memfit.models.settings import ModelSettings
from memfit.models.transfer import Pretrained, transfer
from memfit.pose import networks, prediction
from memfit.pose.check import Checked, check
from memfit.pose.datasets import TrainingSet
from memfit.pose.estimator import Estimator, Stage
from memfit.pose.facts import Facts
from memfit.pose.learning import Learning
from memfit.pose.pictures import drawn
from memfit.pose.settings import (
    DecodeSettings,
    PoseAugmentSettings,
    PoseDataSettings,
    PosePredictSettings,
    PoseSettings,
)
from memfit.pose.skeleton import Skeleton
from memfit.pose.targets import HardMining, PoseLoss, Targets
from memfit.pose.validation import PoseValidation
from memfit.task.interface import Exportable, Model, Predictors, Workload

_ASSUMED_NODES, _ASSUMED_FRAME, _ASSUMED_INSTANCE = 13, (1024, 1024), (256, 256)


@dataclass(frozen=True)
class PoseRecipe:
    stage: str
    model: ModelSettings
    pose: PoseSettings
    data: PoseDataSettings
    augment: PoseAugmentSettings
    decoding: DecodeSettings
    predicting: PosePredictSettings
    seed: int

    score_name = "oks"

    @property
    def _stride(self) -> int:
        of_fields = self.pose.paf_stride if self.stage == "bottomup" else 1
        return int(np.lcm.reduce([self.model.input_stride(), self.pose.output_stride, of_fields]))

    def check(self, known: Record | None = None, foreign: bool = False) -> Checked:
        facts = Facts.of(known) if known else None
        checked = check(self.data, facts, foreign)
        learning = Learning(self.stage, self.pose, self.data, self.augment, self._stride)
        checked.facts = facts or learning.facts(checked)
        crowded = [entry.name for entry in checked.entries if len(entry.frame.points) > 1]
        if crowded and self.stage == "single":
            checked.errors.append(
                f"{checked.labels.file}: {len(crowded)} frames have several animals, such as "
                f"{crowded[0]}. Use conf=pose_topdown or conf=pose_bottomup."
            )
        return checked

    def adopt(self, data: Checked, given: Pretrained) -> None:
        """The data alone decides."""

    def contact_sheet(self, data: Checked) -> np.ndarray:
        crops, edges = self.training_set(data), data.facts.limbs or data.facts.skeleton.edges
        return sheet(
            (drawn(*crops.augmented(*key), edges, 384) for key in spread_over(len(crops))), 4
        )

    def workload(self, facts: Record, download: bool = False) -> Workload:
        known, pose = Facts.of(facts), self.pose
        slots = known.most_instances if self.stage in ("centroid", "bottomup") else 1

        def example(batch: int, size: Size) -> tuple[Tensor, Targets]:
            points = torch.rand(batch, slots, len(known.map_names), 2) * min(size)
            points[torch.rand(points.shape[:3]) < 0.2] = torch.nan
            images = torch.rand(batch, known.channels, *size)
            if known.has_unlabelled:
                return images, [points, images[:, :1] < 0.01]
            return images, points

        torch.manual_seed(self.seed)
        model, network = networks.build(self.model, self._heads(known), known.channels, download)
        mining = HardMining(pose.hard_weight, pose.hard_ratio, pose.min_hard, pose.max_hard)
        loss_fn = PoseLoss(
            stride=pose.output_stride,
            sigma=pose.sigma,
            ignore_missing=pose.missing == "ignore" and self.stage != "centroid",
            limbs=known.limbs,
            paf_stride=pose.paf_stride,
            paf_sigma=pose.paf_sigma,
            reach=1.5 * known.reach * self.data.scale if self.stage == "bottomup" else None,
            paf_weight=pose.paf_weight,
            mining=mining if pose.hard_weight else None,
            peak_weight=pose.peak_weight,
        )
        return Workload(model, network, loss_fn, example, known.crop, self._stride)

    def _heads(self, facts: Facts, maps: int | None = None) -> networks.Heads:
        heads = [(maps or len(facts.map_names), self.pose.output_stride)]
        if facts.limbs:
            heads.append((2 * len(facts.limbs), self.pose.paf_stride))
        return heads

    def assumed_facts(self) -> tuple[Record, list[str]] | None:
        data = self.data
        if data.root:
            return None
        count = data.num_nodes or _ASSUMED_NODES
        size = scaled(_ASSUMED_INSTANCE if self.stage == "instance" else _ASSUMED_FRAME, data.scale)
        crop = rounded_up(data.crop_size or size, self._stride)
        limbs = [(0, node) for node in range(1, count) if self.stage == "bottomup"]
        facts = Facts(self.stage, Skeleton([""] * count), limbs, None, 1, None, crop, 2, 32.0)
        assumed = ["grey frames"]
        if not data.num_nodes:
            assumed.append(f"data.num_nodes={count}")
        if not data.crop_size:
            assumed.append(f"data.crop={crop[0]}")
        return facts.plain(), assumed

    def start_from(self, given: Pretrained, model: Model) -> list[str]:
        facts, network = Facts.of(model.facts), model.workload.network
        heads = class_tensors(
            network,
            len(facts.map_names),
            lambda maps: networks.build(self.model, self._heads(facts, maps), facts.channels)[1],
        )
        return transfer(network, given, heads, facts.map_names, bgr=False)

    def training_set(self, data: Checked) -> TrainingSet:
        return TrainingSet(
            data.frames("train"), data.facts, self.data.scale, self.augment, self.seed
        )

    def describe(self, data: Checked) -> list[str]:
        facts, counts = data.facts, [data.count(split) for split in ("train", "val")]
        kind = "grey" if facts.channels == 1 else "colour"
        nodes = len(facts.skeleton.nodes)
        lines = [f"{counts[0]} training and {counts[1]} validation {kind} frames, {nodes} nodes"]
        if facts.held_out:
            lines.append("memfit set the validation frames aside; data.json lists them")
        if self.data.crop_size not in (None, facts.crop):
            lines.append(f"data.crop is rounded up to fit the model's stride of {self._stride}")
        return lines

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> PoseValidation:
        return PoseValidation(data, split, self.estimator(model, predictors))

    def predict(
        self, model: Model, source: Path, output: Path, predictors: Predictors
    ) -> Iterator[str]:
        if self.stage == "centroid" and not model.companions:
            raise UserError(
                "run_dir holds only a centroid stage. Give the folder above it, once its instance "
                "stage has a checkpoint."
            )
        return prediction.predict(
            self.estimator(model, predictors),
            Facts.of(model.facts),
            self.predicting,
            source,
            output,
        )

    def exportable(self, model: Model) -> Exportable:
        facts = Facts.of(model.facts)
        metadata = {
            key: model.facts[key] for key in ("stage", "class_names", "skeleton", "limbs", "crop")
        }
        outputs = ["confidence_maps", "affinity_fields"][: len(self._heads(facts))]
        metadata |= {"scale": self.data.scale, "pose": asdict(self.pose)}
        return Exportable(model.workload.model, facts.preprocessing, outputs, metadata)

    def estimator(self, model: Model, predictors: Predictors) -> Estimator:
        stages = {}
        for each in (model, *model.companions.values()):
            recipe, facts, work = each.recipe, Facts.of(each.facts), each.workload
            assert isinstance(recipe, PoseRecipe)
            stages[facts.stage] = Stage(
                work.model, work.stride, facts, recipe.pose, recipe.data.scale, predictors
            )
        if len(stages) > 1:
            first, second = stages["centroid"].facts, stages["instance"].facts
            if first.skeleton.nodes != second.skeleton.nodes or first.anchor != second.anchor:
                raise UserError(
                    "The reused stage was trained with other nodes or another pose.anchor. Set the "
                    "same anchor, or train both stages."
                )
        return Estimator(stages, self.decoding)
