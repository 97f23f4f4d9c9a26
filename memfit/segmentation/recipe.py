"""Segmentation as the commands see it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from memfit.data.augmentation import AugmentSettings
from memfit.data.geometry import automatic_crop
from memfit.data.preprocessing import as_rgb
from memfit.data.sheets import sheet, spread_over
from memfit.files import Record
from memfit.models.outputs import class_tensors
from memfit.models.settings import ModelSettings
from memfit.models.transfer import Pretrained, transfer
from memfit.segmentation.check import Checked, check
from memfit.segmentation.classes import Classes
from memfit.segmentation.datasets import TrainingSet, random_batch
from memfit.segmentation.facts import Facts
from memfit.segmentation.loss_settings import LossSettings
from memfit.segmentation.networks import FullSize, Logits
from memfit.segmentation.pictures import side_by_side
from memfit.segmentation.prediction import MaskWriter, PredictSettings
from memfit.segmentation.readers import find_corpus
from memfit.segmentation.segmenter import Segmenter
from memfit.segmentation.settings import DataSettings, ValidationSettings
from memfit.segmentation.validation import MaskValidation
from memfit.task.interface import Exportable, Model, Predictors, Workload


@dataclass(frozen=True)
class SegmentationRecipe:
    model: ModelSettings
    data: DataSettings
    augment: AugmentSettings
    loss: LossSettings
    inference: ValidationSettings
    prediction: PredictSettings
    seed: int

    score_name = "miou"

    def check(self, known: Record | None = None, foreign: bool = False) -> Checked:
        facts = Facts.of(known) if known else None
        return check(find_corpus(self.data), self.data, self.model.input_stride(), facts, foreign)

    def adopt(self, data: Checked, given: Pretrained) -> None:
        """The data alone decides."""

    def contact_sheet(self, data: Checked) -> np.ndarray:
        crops, colours = self.training_set(data), data.facts.classes.colours
        samples = (crops.augmented(*key) for key in spread_over(len(crops)))
        return sheet((side_by_side(as_rgb(x), [labels], colours, 256) for x, labels in samples), 3)

    def workload(self, facts: Record, download: bool = False) -> Workload:
        known, stride = Facts.of(facts), self.model.input_stride()
        classes, channels = len(known.classes.names), known.channels
        example = partial(random_batch, classes, channels)
        torch.manual_seed(self.seed)
        network = self.model.build(classes, channels, download)
        model = FullSize(network, classes, self.model.padded_size, bool(self.loss.aux_weights))
        loss_fn = self.loss.build(known.class_pixels)
        return Workload(model, network, loss_fn, example, known.crop, stride, notices=model.notices)

    def assumed_facts(self) -> tuple[Record, list[str]] | None:
        data = self.data
        given = 2 if data.binary_threshold else data.class_count
        if (data.root or data._target_ or data.generated) and not (given and data.crop_size):
            return None
        crop = data.crop_size or automatic_crop([], self.model.input_stride())
        assumed = [] if given else ["data.num_classes=2"]
        if not data.crop_size:
            assumed.append(f"data.crop={crop[0]}")
        count, channels = given or 2, len(data.channels or data.mean or ()) or 3
        facts = Facts(Classes([""] * count, [], {}), [1] * count, channels, None, crop, "", None)
        return facts.plain(), assumed

    def start_from(self, given: Pretrained, model: Model) -> list[str]:
        facts, network = Facts.of(model.facts), model.workload.network
        names, build = facts.classes.names, partial(self.model.build, in_channels=facts.channels)
        return transfer(
            network, given, class_tensors(network, len(names), build), names, self.data.bgr
        )

    def training_set(self, data: Checked) -> TrainingSet:
        return TrainingSet(data, self.data, self.augment, self.seed)

    def describe(self, data: Checked) -> list[str]:
        facts, stride = data.facts, self.model.input_stride()
        kind = "generated scenes" if self.data.generated else "images"
        counts = f"{data.count('train')} training and {data.count('val')} validation {kind}"
        lines = [f"{counts}, {len(facts.classes.names)} classes"]
        if facts.held_out:
            lines.append("the validation images were set aside at random; data.json lists them")
        if facts.window:
            ranges = ", ".join(f"{low:g} to {high:g}" for low, high in facts.window[:8])
            lines.append(f"intensities are read in a window of {ranges}")
        if (padded := self.model.padded_size(facts.crop)) != facts.crop:
            lines.append(
                f"crops are padded to {padded[0]} × {padded[1]} to fit the model's stride of "
                f"{stride}; a data.crop of that size costs no more"
            )
        return lines

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> MaskValidation:
        return MaskValidation(data, split, self._segmenter(model, predictors))

    def predict(
        self, model: Model, source: Path, output: Path, predictors: Predictors
    ) -> Iterator[str]:
        classes, segmenter = Facts.of(model.facts).classes, self._segmenter(model, predictors)
        return MaskWriter(segmenter, classes, self.prediction).write_all(source, output)

    def exportable(self, model: Model) -> Exportable:
        facts, network = Facts.of(model.facts), model.workload.network
        classes = facts.classes
        metadata = {
            "class_names": classes.names,
            "colours": classes.colours,
            "scale": self.data.scale,
            "short_side": self.data.short_side,
        }
        module = Logits(network, len(classes.names))
        return Exportable(module, facts.preprocessing(self.data), ["logits"], metadata)

    def _segmenter(self, model: Model, predictors: Predictors) -> Segmenter:
        module, preprocessing = model.workload.model, Facts.of(model.facts).preprocessing(self.data)
        assert isinstance(module, FullSize)
        return Segmenter(module, preprocessing, self.data.scale_of, self.inference, predictors)
