"""Presents page segmentation as the commands see it."""

from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from memfit.data.destinations import destinations
from memfit.data.geometry import Size
from memfit.data.preprocessing import Preprocessing
from memfit.errors import UserError
from memfit.files import Record
from memfit.models.kraken_files import SEPARATORS, coreml_bytes
from memfit.models.settings import VGSLSettings
from memfit.models.transfer import Pretrained
from memfit.models.vgsl import DEFAULT_SPEC, Spec, VGSLNetwork
from memfit.task.base import Model, Task
from memfit.task.pictures import Legend
from memfit.task.predicting import Predictions, one_file_each
from memfit.task.workload import Exportable, Predictors, Workload
from memfit.tasks.pages import check
from memfit.tasks.pages.check import Checked
from memfit.tasks.pages.datasets import Rendering, WholePages
from memfit.tasks.pages.exchange import maps_for, padding_advice
from memfit.tasks.pages.metadata import Metadata, View
from memfit.tasks.pages.networks import AtQuarterSize
from memfit.tasks.pages.pictures import LEGEND
from memfit.tasks.pages.prediction import PageLabeller
from memfit.tasks.pages.segmenter import Segmenter
from memfit.tasks.pages.settings import Config
from memfit.tasks.pages.targets import PageLoss, positive_cells
from memfit.tasks.pages.validation import PageValidation

_HEIGHT, _ASSUMED_ASPECT = 1800, 1300 / 1800


class Pages(Task[Config, Checked]):
    metadata_class, score_name = Metadata, "miou"
    empty_report: ClassVar[Record] = {"lines": 0, "regions": 0}

    def read(self, known: Metadata | None) -> Checked:
        return check.read(self.config.data, self.config.pages)

    def fit_metadata(self, data: Checked) -> Metadata:
        aspect = max((page.size[1] / page.size[0] for page in data.split("train")), default=1.0)
        return self._metadata([*SEPARATORS, *data.map_names], aspect, {})

    def _metadata(self, names: list[str], aspect: float, earlier: Record) -> Metadata:
        """The settings decide, then the model that the run starts from, and then the defaults."""
        config, text = self.config, None
        if isinstance(config.model, VGSLSettings):
            text = config.model.spec or earlier.get("spec") or DEFAULT_SPEC
        spec = Spec.parse(text) if text else None
        height = config.data.height or earlier.get("height") or (spec and spec.height) or _HEIGHT
        padding = config.pages.padding or earlier.get("padding") or [0, 0]
        position = config.pages.line_position or earlier.get("line_position") or "base"
        return Metadata(
            names, text, spec.channels if spec else 3, height, padding, position, aspect
        )

    def inspect(self, data: Checked, is_new: bool) -> None:
        if new := [name for name in data.map_names if name not in data.metadata.class_names]:
            data.warnings.append(f"The run has no map for {', '.join(new)}.")
        rendering = self._rendering(data.metadata)
        for split in ("train", "val"):
            pages = [] if data.errors else data.split(split)
            sizes = (rendering.view.size(page.size) for page in pages)
            counts = map(rendering.counts, map(rendering.layout, pages), sizes)
            if pages and not any(positive_cells(each)[2:].any() for each in counts):
                data.errors.append(
                    f"The {split} pages' targets are empty at the network's output size. Check "
                    "that they have baselines or regions of the chosen types, and raise "
                    "pages.line_width or data.scale."
                )

    def assumed_metadata(self) -> tuple[Metadata, list[str]] | None:
        if self.config.data.root:
            return None
        metadata = self._metadata([*SEPARATORS, "line:default", "region:text"], _ASSUMED_ASPECT, {})
        return metadata, ["pages of 13 by 18", "one type of line and one of region"]

    def adapt_metadata(self, data: Checked | None, given: Pretrained) -> Metadata:
        if data:
            names = maps_for(data.metadata.class_names, given, self.config.pages.resize)
            return self._metadata(names, data.metadata.aspect, given.metadata)
        if (given.class_names or [])[:2] != SEPARATORS or not given.metadata.get("spec"):
            raise UserError(
                f"weights: {given.source} is not a model of kraken's, and only those can be used "
                "without a run. Give run_dir instead."
            )
        return self._metadata(given.class_names or [], _ASSUMED_ASPECT, given.metadata)

    def network(self, metadata: Metadata, maps: int, download: bool = False) -> nn.Module:
        if metadata.spec:
            return VGSLNetwork(Spec.parse(metadata.spec), maps, metadata.channels)
        network: nn.Module = self.config.model.build(maps, metadata.channels, download)
        return network

    def workload(self, metadata: Metadata, network: nn.Module) -> Workload:
        config, maps, rendering = self.config, len(metadata.class_names), self._rendering(metadata)

        def example(batch: int, size: Size) -> tuple[Tensor, Tensor]:
            counts = torch.randint(17, (batch, maps + 1, *rendering.cells(size))).float()
            counts[:, -1] = 16
            return torch.rand(batch, metadata.channels, *size), counts

        fit, expected = config.model.padded_size, metadata.normalisation
        model = network if metadata.spec else AtQuarterSize(network, maps, fit, expected)
        widest = rendering.view.size((10**6, round(10**6 * metadata.aspect) + 1))
        loss_fn, stride = PageLoss(config.pages.dice_weight), config.model.input_stride()
        return Workload(model, network, loss_fn, example, widest, stride, config.data.scale)

    def _rendering(self, metadata: Metadata) -> Rendering:
        """On a scaled page lines get thinner too, but no thinner than a cell of the output."""
        given, scale = self.config.pages.line_width, self.config.data.scale
        cells = Spec.parse(metadata.spec).output_size if metadata.spec else AtQuarterSize.cells
        return Rendering(View(metadata, scale), max(given * scale, min(given, 4)), cells)

    def samples(self, data: Checked) -> WholePages:
        return WholePages(data.split("train"), self._rendering(data.metadata), self.config)

    def describe(self, data: Checked) -> list[str]:
        lines = [f"maps: {', '.join(data.metadata.class_names)}"]
        if self.config.train.batch_size > 1:
            lines.append("every page is padded to the widest, to make batches")
        return lines

    def legend(self, metadata: Metadata) -> Legend:
        return LEGEND

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> PageValidation:
        return PageValidation(data.split(split), self._segmenter(model, predictors))

    def labeller(self, model: Model, predictors: Predictors) -> PageLabeller:
        return PageLabeller(self._segmenter(model, predictors), self.config.predict)

    def predictions(self, labeller: PageLabeller, source: Path, output: Path) -> Predictions[Path]:
        return one_file_each(destinations(source, output, [".xml"]), output, labeller.write)

    def exportable(self, model: Model) -> Exportable:
        metadata, work = model.metadata, model.workload
        keys = "class_names", "spec", "padding", "line_position"
        notes = {key: getattr(metadata, key) for key in keys}
        notes["height"] = View(metadata, self.config.data.scale).size((1, 1), padded=False)[0]
        count = metadata.channels
        inversion = Preprocessing(count, given_mean=[1.0] * count, given_std=[-1.0] * count)
        exportable = Exportable(work.model, inversion, ["logits"], notes)
        if metadata.spec:
            spec, state = Spec.parse(metadata.spec), work.network.state_dict()
            exportable.own_formats[".mlmodel"] = partial(coreml_bytes, spec, state, notes)
            exportable.advice = padding_advice(*metadata.padding)
        return exportable

    def _segmenter(self, model: Model, predictors: Predictors) -> Segmenter:
        module, config = model.workload.model, self.config
        options = config.validation.threshold, config.predict.right_to_left
        dtype = next(module.parameters()).dtype
        return Segmenter(predictors(module), dtype, self._rendering(model.metadata), *options)
