"""Presents segmentation of volumes as the commands see it."""

import math
from functools import partial
from pathlib import Path
from typing import ClassVar

from torch import nn

from memfit.data.geometry import shown
from memfit.data.preprocessing import Preprocessing
from memfit.data.splitting import group_of
from memfit.errors import require
from memfit.files import Record
from memfit.models.settings import CustomSettings, DynUNetSettings
from memfit.task.base import Model, Task
from memfit.task.pictures import Legend
from memfit.task.predicting import Predictions
from memfit.task.workload import Exportable, Predictors, Workload
from memfit.tasks.segmentation.check import inspect_labels
from memfit.tasks.segmentation.datasets import random_batch
from memfit.tasks.segmentation.loss_building import build_loss
from memfit.tasks.segmentation.metadata import unnamed_classes
from memfit.tasks.segmentation.networks import Logits
from memfit.tasks.segmentation.pictures import legend
from memfit.tasks.volumes import check
from memfit.tasks.volumes.check import Checked, patch_and_levels
from memfit.tasks.volumes.datasets import Patches
from memfit.tasks.volumes.metadata import Metadata, monai
from memfit.tasks.volumes.prediction import VolumeLabeller
from memfit.tasks.volumes.segmenter import Segmenter
from memfit.tasks.volumes.settings import Config
from memfit.tasks.volumes.shapes import fitted, total_strides
from memfit.tasks.volumes.validation import SCORE, VolumeValidation

_ASSUMED_PATCH = 128, 128, 128
_WIDEST = 320
_SMALL_PATCH = 64**3
_MOST_HEADS = 3


class Volumes(Task[Config, Checked]):
    metadata_class, score_name = Metadata, SCORE
    panels = "the image, the truth, and the prediction, in each of three planes"
    empty_report: ClassVar[Record] = {"class_pixels": []}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model, expected = config.model, "dynunet for volumes, or your own as model._target_"
        require(isinstance(model, DynUNetSettings | CustomSettings), "model", model.name, expected)
        self._own_stride = None if isinstance(model, DynUNetSettings) else model.input_stride()
        """This is None for the network that is made to suit the data."""

    def read(self, known: Metadata | None) -> Checked:
        return check.read(self.config.data)

    def group_of(self, name: str) -> str:
        return group_of(name, self.config.data.group_by)

    def fit_metadata(self, data: Checked) -> Metadata:
        return check.fit_metadata(data, self.config.data, self._own_stride)

    def inspect(self, data: Checked, is_new: bool) -> None:
        check.inspect_volumes(data)
        inspect_labels(data, self.config.data, is_new)

    def assumed_metadata(self) -> tuple[Metadata, list[str]] | None:
        data = self.config.data
        if data.root:
            return None
        classes, assumed = unnamed_classes(data)
        assumed += [] if data.crop_size else [f"data.crop={_ASSUMED_PATCH[0]}"]
        spacing, wanted = data.spacing or [1.0] * 3, data.crop_size or _ASSUMED_PATCH
        crop, kernels, strides = patch_and_levels(wanted, spacing, self._own_stride, True)
        shared = classes, [1] * len(classes.names), 1, None, crop
        return Metadata(*shared, spacing, [None], [], kernels, strides), ["one modality", *assumed]

    def network(self, metadata: Metadata, maps: int, download: bool = False) -> nn.Module:
        model, weights = self.config.model, self.config.loss.aux_weights
        if self._own_stride:
            return model.build(maps, metadata.channels)  # type: ignore[no-any-return]
        levels = len(metadata.strides)
        width = model.width or (16 if math.prod(metadata.crop) < _SMALL_PATCH else 32)
        heads = len(weights) if isinstance(weights, list) else _MOST_HEADS
        network: nn.Module = monai("networks.nets").DynUNet(
            spatial_dims=3,
            in_channels=metadata.channels,
            out_channels=maps,
            kernel_size=metadata.kernels,
            strides=metadata.strides,
            upsample_kernel_size=metadata.strides[1:],
            filters=[min(width << level, max(width, _WIDEST)) for level in range(levels)],
            deep_supervision=bool(weights),
            deep_supr_num=max(1, min(heads, levels - 2)),
            res_block=model.residual,
        )
        return network

    def workload(self, metadata: Metadata, network: nn.Module) -> Workload:
        classes, strides = len(metadata.class_names), total_strides(metadata.strides)
        model = Logits(network, classes, bool(self.config.loss.aux_weights))
        return Workload(
            model,
            network,
            build_loss(self.config.loss, metadata.class_pixels),
            partial(random_batch, classes, metadata.channels),
            metadata.crop,
            max(strides),
            smallest_crop=fitted((2, 2, 2), strides, upwards=True),
            notices=model.notices,
        )

    def samples(self, data: Checked) -> Patches:
        return Patches(data, self.config.data, self.config.augment, self.config.seed)

    def describe(self, data: Checked) -> list[str]:
        metadata = data.metadata
        scalings = (
            f"a CT window of {w[0]:g} to {w[1]:g}" if isinstance(w, list) else w or "a z-score"
            for w in metadata.windows
        )
        steps = " × ".join(f"{step:.3g}" for step in metadata.spacing)
        lines = [f"{len(metadata.class_names)} classes"]
        lines.append(f"voxels of {steps}, with {', '.join(scalings)}")
        if self.config.data.crop_size not in (None, metadata.crop):
            strides = shown(total_strides(metadata.strides))
            lines.append(f"data.crop is rounded up to fit strides of {strides}")
        return lines

    def legend(self, metadata: Metadata) -> Legend:
        return legend(metadata.classes)

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> VolumeValidation:
        return VolumeValidation(data, split, self._segmenter(model, predictors))

    def labeller(self, model: Model, predictors: Predictors) -> VolumeLabeller:
        config = self.config
        return VolumeLabeller(self._segmenter(model, predictors), config.predict, config.data.scale)

    def predictions(
        self, labeller: VolumeLabeller, source: Path, output: Path
    ) -> Predictions[Path]:
        return labeller.predictions(source, output)

    def exportable(self, model: Model) -> Exportable:
        metadata = model.metadata
        notes = {key: getattr(metadata, key) for key in ("spacing", "unit", "windows", "crop")}
        notes["class_values"] = metadata.classes.stored_values
        unchanged = Preprocessing.unnormalised(metadata.channels)
        module = Logits(model.workload.network, len(metadata.class_names))
        return Exportable(module, unchanged, ["logits"], notes, sides=3)

    def _segmenter(self, model: Model, predictors: Predictors) -> Segmenter:
        module = model.workload.model
        dtype = next(module.parameters()).dtype
        return Segmenter(predictors(module), dtype, model.metadata, self.config.validation)
