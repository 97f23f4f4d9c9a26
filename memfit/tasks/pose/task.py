"""Presents pose estimation as the commands see it."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from memfit.data.geometry import Size, rounded_up, scaled
from memfit.data.preprocessing import Preprocessing
from memfit.errors import UserError
from memfit.files import Record
from memfit.task.base import Model, Task
from memfit.task.pictures import Legend
from memfit.task.predicting import Predictions
from memfit.task.workload import Exportable, Predictors, Workload
from memfit.tasks.pose import check, networks, prediction
from memfit.tasks.pose.check import Checked, LabelledFrame
from memfit.tasks.pose.datasets import Crops
from memfit.tasks.pose.estimator import Estimator, Stage
from memfit.tasks.pose.fitting import fit_metadata
from memfit.tasks.pose.labelling import PoseLabeller
from memfit.tasks.pose.metadata import Metadata
from memfit.tasks.pose.pictures import node_colours
from memfit.tasks.pose.settings import Config
from memfit.tasks.pose.skeleton import Skeleton
from memfit.tasks.pose.splitting import held_out_frames
from memfit.tasks.pose.targets import HardMining, PoseLoss, Targets
from memfit.tasks.pose.validation import PoseValidation

_ASSUMED_NODES, _ASSUMED_FRAME, _ASSUMED_INSTANCE = 13, (1024, 1024), (256, 256)


class Pose(Task[Config, Checked]):
    metadata_class, score_name = Metadata, "oks"
    empty_report: ClassVar[Record] = {"instances": 0, "points": 0}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        pose = config.pose
        self._stage = config.stage or ("instance" if pose.method == "topdown" else pose.method)
        of_fields = pose.paf_stride if self._stage == "bottomup" else 1
        self._stride = math.lcm(config.model.input_stride(), pose.output_stride, of_fields)

    def read(self, known: Metadata | None) -> Checked:
        return check.read(self.config.data, known)

    def held_out(self, entries: list[LabelledFrame]) -> set[str]:
        frames, digests = [entry.frame for entry in entries], [entry.digest for entry in entries]
        return held_out_frames(frames, digests, self.config.data)

    def fit_metadata(self, data: Checked) -> Metadata:
        return fit_metadata(data, self.config, self._stage, self._stride)

    def inspect(self, data: Checked, is_new: bool) -> None:
        if is_new and data.splits["train"]:
            check.note_unseen_nodes(data)
        given = self.config.data
        Preprocessing(data.metadata.channels, None, None, given.mean, given.std)  # It checks them.
        crowded = [entry.name for entry in data.entries if len(entry.frame.points) > 1]
        if crowded and self._stage == "single":
            data.errors.append(
                f"{data.labels.file}: {len(crowded)} frames have several animals, such as "
                f"{crowded[0]}. Use conf=pose_topdown or conf=pose_bottomup."
            )

    def assumed_metadata(self) -> tuple[Metadata, list[str]] | None:
        data, stage = self.config.data, self._stage
        if data.root:
            return None
        count = data.num_nodes or _ASSUMED_NODES
        size = scaled(_ASSUMED_INSTANCE if stage == "instance" else _ASSUMED_FRAME, data.scale)
        crop = rounded_up(data.crop_size or size, self._stride)
        limbs = [(0, node) for node in range(1, count) if stage == "bottomup"]
        assumed = ["grey frames"]
        assumed += [] if data.num_nodes else [f"data.num_nodes={count}"]
        assumed += [] if data.crop_size else [f"data.crop={crop[0]}"]
        return Metadata(stage, Skeleton([""] * count), limbs, None, 1, None, crop, 2, 32.0), assumed

    def network(self, metadata: Metadata, maps: int, download: bool = False) -> nn.Module:
        heads = self._heads(metadata, maps)
        return networks.build(self.config.model, heads, metadata.channels, download)

    def _heads(self, metadata: Metadata, maps: int) -> networks.Heads:
        pose = self.config.pose
        fields = [(2 * len(metadata.limbs), pose.paf_stride)] if metadata.limbs else []
        return [(maps, pose.output_stride), *fields]

    def workload(self, metadata: Metadata, network: nn.Module) -> Workload:
        pose, stage, maps = self.config.pose, self._stage, len(metadata.class_names)
        slots = metadata.most_instances if stage in ("centroid", "bottomup") else 1

        def example(batch: int, size: Size) -> tuple[Tensor, Targets]:
            points = torch.rand(batch, slots, maps, 2) * min(size)
            points[torch.rand(points.shape[:3]) < 0.2] = torch.nan
            images = torch.rand(batch, metadata.channels, *size)
            return images, [points, images[:, :1] < 0.01] if metadata.has_unlabelled else points

        usual = "ignore" if metadata.layout == "coco" else "zero"
        missing = usual if pose.missing == "auto" else pose.missing
        mining = HardMining(pose.hard_weight, pose.hard_ratio, pose.min_hard, pose.max_hard)
        loss_fn = PoseLoss(
            stride=pose.output_stride,
            sigma=pose.sigma,
            ignore_missing=missing == "ignore" and stage != "centroid",
            limbs=metadata.limbs,
            paf_stride=pose.paf_stride,
            paf_sigma=pose.paf_sigma,
            reach=1.5 * metadata.reach * self.config.data.scale if stage == "bottomup" else None,
            paf_weight=pose.paf_weight,
            mining=mining if pose.hard_weight else None,
            peak_weight=pose.peak_weight,
        )
        model = networks.with_heads(self.config.model, network, self._heads(metadata, maps))
        return Workload(model, network, loss_fn, example, metadata.crop, self._stride)

    def samples(self, data: Checked) -> Crops:
        config = self.config
        return Crops(
            data.frames("train"), data.metadata, config.data.scale, config.augment, config.seed
        )

    def describe(self, data: Checked) -> list[str]:
        metadata = data.metadata
        kind = "grey" if metadata.channels == 1 else "colour"
        lines = [f"{kind} frames, {len(metadata.skeleton.nodes)} nodes"]
        if self.config.data.crop_size not in (None, metadata.crop):
            lines.append(f"data.crop is rounded up to fit the model's stride of {self._stride}")
        return lines

    def legend(self, metadata: Metadata) -> Legend:
        names = metadata.class_names
        return list(zip(names, node_colours(len(names)), strict=True))

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> PoseValidation:
        return PoseValidation(data, split, self.estimator(model, predictors))

    def labeller(self, model: Model, predictors: Predictors) -> PoseLabeller:
        if self._stage == "centroid" and not model.companions:
            raise UserError(
                "run_dir holds only a centroid stage. Give the folder above it, once its instance "
                "stage has a checkpoint."
            )
        return PoseLabeller(self.estimator(model, predictors), model.metadata)

    def predictions(self, labeller: PoseLabeller, source: Path, output: Path) -> Predictions[Any]:
        return prediction.predictions(labeller, self.config.predict, source, output)

    def exportable(self, model: Model) -> Exportable:
        metadata, record = model.metadata, model.metadata.plain()
        notes = {key: record[key] for key in ("stage", "skeleton", "limbs", "crop")}
        notes |= {"scale": self.config.data.scale, "pose": asdict(self.config.pose)}
        outputs = ["confidence_maps", *(["affinity_fields"] if metadata.limbs else [])]
        return Exportable(model.workload.model, metadata.preprocessing, outputs, notes)

    def estimator(self, model: Model, predictors: Predictors) -> Estimator:
        models = model, *model.companions.values()
        stages = {each.metadata.stage: Stage.of(each, predictors) for each in models}
        if len(stages) > 1:
            first, second = stages["centroid"].metadata, stages["instance"].metadata
            if first.skeleton.nodes != second.skeleton.nodes or first.anchor != second.anchor:
                raise UserError(
                    "The reused stage was trained with other nodes or another pose.anchor. Set the "
                    "same anchor, or train both stages."
                )
        return Estimator(stages, self.config.validation)
