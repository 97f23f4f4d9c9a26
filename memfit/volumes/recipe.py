"""Segmentation of volumes as the commands see it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from memfit.data.geometry import shown
from memfit.data.preprocessing import Preprocessing
from memfit.data.sheets import sheet, spread_over
from memfit.errors import require
from memfit.files import Record
from memfit.models.outputs import class_tensors
from memfit.models.settings import CustomSettings, DynUNetSettings, ModelSettings
from memfit.models.transfer import Pretrained, transfer
from memfit.segmentation.classes import Classes
from memfit.segmentation.datasets import random_batch
from memfit.segmentation.loss_settings import LossSettings
from memfit.segmentation.networks import Logits
from memfit.task.interface import Exportable, Model, Predictors, Workload
from memfit.volumes.check import Checked, check, patch_and_levels
from memfit.volumes.datasets import TrainingSet
from memfit.volumes.facts import Facts, monai
from memfit.volumes.pictures import three_planes
from memfit.volumes.segmenter import Segmenter
from memfit.volumes.settings import VolumeAugmentSettings, VolumeDataSettings, WindowSettings
from memfit.volumes.shapes import fitted, total_strides
from memfit.volumes.validation import SCORE, VolumeValidation

_ASSUMED_PATCH = 128, 128, 128
_WIDEST = 320
_SMALL_PATCH = 64**3
_MOST_HEADS = 3


@dataclass(frozen=True)
class VolumeRecipe:
    model: ModelSettings
    data: VolumeDataSettings
    augment: VolumeAugmentSettings
    loss: LossSettings
    inference: WindowSettings
    seed: int

    score_name = SCORE

    @property
    def _own_stride(self) -> int | None:
        """None for the network that is made to suit the data."""
        takes_volumes = isinstance(self.model, DynUNetSettings | CustomSettings)
        name = getattr(self.model, "name", "")
        require(takes_volumes, "model", name, "dynunet for volumes, or your own as model._target_")
        return None if isinstance(self.model, DynUNetSettings) else self.model.input_stride()

    def check(self, known: Record | None = None, foreign: bool = False) -> Checked:
        return check(self.data, self._own_stride, Facts.of(known) if known else None, foreign)

    def adopt(self, data: Checked, given: Pretrained) -> None:
        """The data alone decides."""

    def contact_sheet(self, data: Checked) -> np.ndarray:
        patches, facts = self.training_set(data), data.facts
        samples = (patches.augmented(*key) for key in spread_over(len(patches))[::2])
        colours = facts.classes.colours
        return sheet((three_planes(x[0], [y], facts.spacing, colours) for x, y in samples), 1)

    def workload(self, facts: Record, download: bool = False) -> Workload:
        known = Facts.of(facts)
        classes, strides = len(known.classes.names), total_strides(known.strides)
        example = partial(random_batch, classes, known.channels)
        torch.manual_seed(self.seed)
        network = self._network(known, classes)
        model = Logits(network, classes, bool(self.loss.aux_weights))
        return Workload(
            model,
            network,
            self.loss.build(known.class_pixels),
            example,
            known.crop,
            max(strides),
            smallest_crop=fitted((2, 2, 2), strides, upwards=True),
            notices=model.notices,
        )

    def _network(self, facts: Facts, classes: int) -> nn.Module:
        if not isinstance(self.model, DynUNetSettings):
            return self.model.build(classes, facts.channels)
        levels, weights = len(facts.strides), self.loss.aux_weights
        width = self.model.width or (16 if math.prod(facts.crop) < _SMALL_PATCH else 32)
        heads = len(weights) if isinstance(weights, list) else _MOST_HEADS
        network: nn.Module = monai("networks.nets").DynUNet(
            spatial_dims=3,
            in_channels=facts.channels,
            out_channels=classes,
            kernel_size=facts.kernels,
            strides=facts.strides,
            upsample_kernel_size=facts.strides[1:],
            filters=[min(width << level, max(width, _WIDEST)) for level in range(levels)],
            deep_supervision=bool(weights),
            deep_supr_num=max(1, min(heads, levels - 2)),
            res_block=self.model.residual,
        )
        return network

    def assumed_facts(self) -> tuple[Record, list[str]] | None:
        data = self.data
        if data.root:
            return None
        count = 2 if data.binary_threshold else data.of_labels().class_count
        assumed = ["one modality", *([] if count else ["data.num_classes=2"])]
        if not data.crop_size:
            assumed.append(f"data.crop={_ASSUMED_PATCH[0]}")
        spacing, count = data.spacing or [1.0] * 3, count or 2
        wanted = data.crop_size or _ASSUMED_PATCH
        crop, kernels, strides = patch_and_levels(wanted, spacing, self._own_stride, True)
        shared = Classes([""] * count, [], {}), [1] * count, 1, None, crop, "", None
        return Facts(*shared, spacing, [None], [], kernels, strides).plain(), assumed

    def start_from(self, given: Pretrained, model: Model) -> list[str]:
        facts, network = Facts.of(model.facts), model.workload.network
        names = facts.classes.names
        heads = class_tensors(network, len(names), partial(self._network, facts))
        return transfer(network, given, heads, names, bgr=False)

    def training_set(self, data: Checked) -> TrainingSet:
        return TrainingSet(data, self.data, self.augment, self.seed)

    def describe(self, data: Checked) -> list[str]:
        facts = data.facts
        counts = f"{data.count('train')} training and {data.count('val')} validation volumes"
        scalings = (
            f"a CT window of {w[0]:g} to {w[1]:g}" if w else "a z-score" for w in facts.windows
        )
        steps = " × ".join(f"{step:.3g}" for step in facts.spacing)
        lines = [
            f"{counts}, {len(facts.classes.names)} classes",
            f"voxels of {steps}, with {', '.join(scalings)}",
        ]
        if facts.held_out:
            lines.append("memfit set the validation volumes aside; data.json lists them")
        if self.data.crop_size not in (None, facts.crop):
            lines.append(
                f"data.crop is rounded up to fit strides of {shown(total_strides(facts.strides))}"
            )
        return lines

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> VolumeValidation:
        return VolumeValidation(data, split, self._segmenter(model, predictors))

    def predict(
        self, model: Model, source: Path, output: Path, predictors: Predictors
    ) -> Iterator[str]:
        return self._segmenter(model, predictors).write_all(source, output)

    def exportable(self, model: Model) -> Exportable:
        facts, keys = Facts.of(model.facts), ("class_names", "spacing", "windows", "crop")
        unchanged = Preprocessing.unnormalised(facts.channels)
        module = Logits(model.workload.network, len(facts.classes.names))
        return Exportable(module, unchanged, ["logits"], {k: model.facts[k] for k in keys}, sides=3)

    def _segmenter(self, model: Model, predictors: Predictors) -> Segmenter:
        module = model.workload.model
        dtype = next(module.parameters()).dtype
        return Segmenter(predictors(module), dtype, Facts.of(model.facts), self.inference)
