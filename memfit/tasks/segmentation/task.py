"""Presents segmentation as the commands see it."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from memfit.data.destinations import destinations
from memfit.data.geometry import automatic_crop, shown
from memfit.data.splitting import group_of
from memfit.files import Record
from memfit.task.base import Model, Task
from memfit.task.pictures import Legend
from memfit.task.predicting import Predictions, one_file_each
from memfit.task.workload import Exportable, Predictors, Workload
from memfit.tasks.segmentation import check
from memfit.tasks.segmentation.check import Checked
from memfit.tasks.segmentation.datasets import Crops, random_batch
from memfit.tasks.segmentation.labelling import MaskLabeller
from memfit.tasks.segmentation.loss_building import build_loss
from memfit.tasks.segmentation.metadata import Metadata, unnamed_classes
from memfit.tasks.segmentation.networks import FullSize, Logits
from memfit.tasks.segmentation.pictures import legend
from memfit.tasks.segmentation.prediction import MaskWriter
from memfit.tasks.segmentation.readers import find_corpus
from memfit.tasks.segmentation.segmenter import Segmenter
from memfit.tasks.segmentation.settings import Config
from memfit.tasks.segmentation.sides import sides_note
from memfit.tasks.segmentation.validation import MaskValidation


class Segmentation(Task[Config, Checked]):
    metadata_class, score_name = Metadata, "miou"
    panels = "the image, the truth, and the prediction"
    empty_report: ClassVar[Record] = {"class_pixels": []}

    def read(self, known: Metadata | None) -> Checked:
        return check.read(find_corpus(self.config.data), self.config.data)

    def group_of(self, name: str) -> str:
        return group_of(name, self.config.data.group_by)

    def fit_metadata(self, data: Checked) -> Metadata:
        return check.fit_metadata(data, self.config.data, self.config.model.input_stride())

    def inspect(self, data: Checked, is_new: bool) -> None:
        check.inspect_images(data, self.config.data, is_new)
        check.inspect_labels(data, self.config.data, is_new)

    def assumed_metadata(self) -> tuple[Metadata, list[str]] | None:
        data = self.config.data
        classes, assumed = unnamed_classes(data)
        if (data.root or data._target_ or data.generated) and (assumed or not data.crop_size):
            return None
        crop = data.crop_size or automatic_crop([], self.config.model.input_stride())
        assumed += [] if data.crop_size else [f"data.crop={crop[0]}"]
        channels = len(data.channels or data.mean or ()) or 3
        return Metadata(classes, [1] * len(classes.names), channels, None, crop), assumed

    def network(self, metadata: Metadata, maps: int, download: bool = False) -> nn.Module:
        network: nn.Module = self.config.model.build(maps, metadata.channels, download)
        return network

    def workload(self, metadata: Metadata, network: nn.Module) -> Workload:
        config, classes = self.config, len(metadata.class_names)
        model = FullSize(network, classes, config.model.padded_size, bool(config.loss.aux_weights))
        loss_fn, stride = (
            build_loss(config.loss, metadata.class_pixels),
            config.model.input_stride(),
        )
        example = partial(random_batch, classes, metadata.channels)
        return Workload(
            model, network, loss_fn, example, metadata.crop, stride, notices=model.notices
        )

    def samples(self, data: Checked) -> Crops:
        return Crops(data, self.config.data, self.config.augment, self.config.seed)

    def describe(self, data: Checked) -> list[str]:
        metadata, model = data.metadata, self.config.model
        lines = [f"{len(metadata.class_names)} classes"]
        if metadata.classes.gap is not None:
            lines.append(f"the masks' value {metadata.classes.gap} is ignored")
        if metadata.mirrored:
            lines.append(sides_note(metadata.mirrored))
        if metadata.window:
            ranges = ", ".join(f"{low:g} to {high:g}" for low, high in metadata.window[:8])
            lines.append(f"intensities are read in a window of {ranges}")
        if (padded := model.padded_size(metadata.crop)) != metadata.crop:
            lines.append(
                f"crops are padded to {shown(padded)} to fit the model's stride of "
                f"{model.input_stride()}; a data.crop of that size costs no more"
            )
        return lines

    def legend(self, metadata: Metadata) -> Legend:
        return legend(metadata.classes)

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> MaskValidation:
        return MaskValidation(data, split, self._segmenter(model, predictors))

    def labeller(self, model: Model, predictors: Predictors) -> MaskLabeller:
        segmenter = self._segmenter(model, predictors)
        return MaskLabeller(segmenter, model.metadata, self.config.predict, model.workload.stride)

    def predictions(self, labeller: MaskLabeller, source: Path, output: Path) -> Predictions[Path]:
        write = MaskWriter(labeller).write
        return one_file_each(destinations(source, output, [".png", ".tif", ".tiff"]), output, write)

    def exportable(self, model: Model) -> Exportable:
        classes, data = model.metadata.classes, self.config.data
        notes = dict(colours=classes.colours, scale=data.scale, short_side=data.short_side)
        notes |= dict(class_values=classes.numbers, scaling=model.metadata.scaling)
        module = Logits(model.workload.network, len(classes.names))
        return Exportable(module, model.metadata.preprocessing(data), ["logits"], notes)

    def _segmenter(self, model: Model, predictors: Predictors) -> Segmenter:
        module: Any = model.workload.model
        data, settings = self.config.data, self.config.validation
        preprocessing, mirrored = model.metadata.preprocessing(data), model.metadata.mirrored
        return Segmenter(module, preprocessing, data.scale_of, settings, predictors, mirrored)
