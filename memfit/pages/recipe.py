"""Page segmentation as the commands see it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from memfit.data.geometry import Size
from memfit.data.preprocessing import Preprocessing
from memfit.data.sheets import sheet, spread_over
from memfit.errors import UserError, pasteable
from memfit.files import FORMAT, Record
from memfit.models.kraken_files import SEPARATORS, coreml_bytes
from memfit.models.outputs import class_tensors
from memfit.models.settings import ModelSettings, VGSLSettings
from memfit.models.transfer import Pretrained, transfer
from memfit.models.vgsl import DEFAULT_SPEC, Spec, VGSLNetwork
from memfit.pages import prediction
from memfit.pages.check import Checked, check
from memfit.pages.datasets import Rendering, TrainingSet
from memfit.pages.facts import Facts, View
from memfit.pages.networks import AtQuarterSize
from memfit.pages.pictures import drawn
from memfit.pages.segmenter import Segmenter
from memfit.pages.settings import (
    PageAugmentSettings,
    PageDataSettings,
    PageDecodeSettings,
    PagePredictSettings,
    PageSettings,
)
from memfit.pages.targets import PageLoss, positive_cells
from memfit.pages.validation import PageValidation
from memfit.task.interface import Exportable, Model, Predictors, Workload

_HEIGHT, _ASSUMED_ASPECT = 1800, 1300 / 1800


def _quartered(size: Size) -> Size:
    return -(-size[0] // AtQuarterSize.STRIDE), -(-size[1] // AtQuarterSize.STRIDE)


def _merging_advice(own: list[str], earlier: list[str]) -> str:
    """Where the model has one map of a kind, all the data's types of that kind can go into it."""
    merges, merged = [], set(own)
    for kind in ("line", "region"):
        theirs, ours = ([n for n in names if n.startswith(f"{kind}:")] for names in (earlier, own))
        if len(theirs) == 1 and ours and ours != theirs:
            merges.append(pasteable(f"pages.merge_{kind}s", theirs[0].partition(":")[2]))
            merged = merged - set(ours) | set(theirs)
    if not merges:
        return ""
    if merged != set(earlier):
        merges.append("pages.resize=union")
    return f" To go on with the maps that it has learnt, set: {' '.join(merges)}"


def _padding_advice(sideways: int, vertical: int) -> str:
    if not (sideways or vertical):
        return ""
    remedy = f"Add --input-pad {sideways} to its segment command."
    if sideways != vertical:
        remedy = (
            "Its --input-pad takes one number, so in its Python API set "
            f"input_padding=({sideways}, {vertical})."
        )
    return f"The model was trained on padded pages, which kraken 7 does not read from it. {remedy}"


@dataclass(frozen=True)
class PageRecipe:
    model: ModelSettings
    pages: PageSettings
    data: PageDataSettings
    augment: PageAugmentSettings
    decoding: PageDecodeSettings
    prediction: PagePredictSettings
    batch_size: int
    seed: int

    score_name = "miou"

    def check(self, known: Record | None = None, foreign: bool = False) -> Checked:
        facts = Facts(**known) if known else None
        checked = check(self.data, self.pages, facts, foreign)
        aspect = max((page.size[1] / page.size[0] for page in checked.split("train")), default=1.0)
        own = self._facts([*SEPARATORS, *checked.map_names], aspect, {})
        checked.facts = facts or replace(own, held_out=checked.held_out)
        if facts and (new := [n for n in checked.map_names if n not in facts.class_names]):
            checked.warnings.append(f"The run has no map for {', '.join(new)}.")
        if not checked.errors:
            self._require_targets(checked)
        return checked

    def _facts(self, names: list[str], aspect: float, earlier: Record) -> Facts:
        """The settings decide, then the model that the run starts from, and then the defaults."""
        text = None
        if isinstance(self.model, VGSLSettings):
            text = self.model.spec or earlier.get("spec") or DEFAULT_SPEC
        spec = Spec.parse(text) if text else None
        height = self.data.height or earlier.get("height") or (spec and spec.height) or _HEIGHT
        padding = self.pages.padding or earlier.get("padding") or [0, 0]
        position = self.pages.line_position or earlier.get("line_position") or "base"
        return Facts(names, text, spec.channels if spec else 3, height, padding, position, aspect)

    def _require_targets(self, checked: Checked) -> None:
        rendering = self._rendering(checked.facts)
        for split in ("train", "val"):
            pages = checked.split(split)
            counts = (
                rendering.counts(rendering.layout(p), rendering.view.size(p.size)) for p in pages
            )
            if pages and not any(positive_cells(each)[2:].any() for each in counts):
                checked.errors.append(
                    f"The {split} pages' targets are empty at the network's output size. Check "
                    "that they have baselines or regions of the chosen types, and raise "
                    "pages.line_width or data.scale."
                )
                return

    def adopt(self, data: Checked, given: Pretrained) -> None:
        own, earlier = data.facts.class_names, given.class_names or []
        names = own
        if earlier[:2] == SEPARATORS:
            new, gone = [n for n in own if n not in earlier], [n for n in earlier if n not in own]
            if (new or gone) and self.pages.resize == "fail":
                raise UserError(
                    f"The classes differ from those of {given.source}. Only in the data: "
                    f"{', '.join(new) or 'none'}. Only in the model: {', '.join(gone) or 'none'}. "
                    "Set pages.resize=union to keep both, or pages.resize=new for the data's alone."
                    + _merging_advice(own, earlier)
                )
            kept = [name for name in earlier if name in own or self.pages.resize == "union"]
            names = kept + sorted(new, key=lambda name: name.startswith("region:"))
        facts = self._facts(names, data.facts.aspect, given.facts)
        data.facts = replace(facts, held_out=data.facts.held_out)

    def facts_of(self, given: Pretrained) -> Record:
        """For using one of kraken's models as it is."""
        if (given.class_names or [])[:2] != SEPARATORS or not given.facts.get("spec"):
            raise UserError(
                f"weights: {given.source} is not a model of kraken's, and only those can be used "
                "without a run. Give run_dir instead."
            )
        return self._facts(given.class_names or [], _ASSUMED_ASPECT, given.facts).plain()

    def contact_sheet(self, data: Checked) -> np.ndarray:
        pages = self.training_set(data)
        return sheet((drawn(*pages.augmented(*key), 600) for key in spread_over(len(pages))), 4)

    def workload(self, facts: Record, download: bool = False) -> Workload:
        known = Facts(**facts)
        maps, rendering = len(known.class_names), self._rendering(known)

        def example(batch: int, size: Size) -> tuple[Tensor, Tensor]:
            counts = torch.randint(17, (batch, maps + 1, *rendering.cells(size))).float()
            counts[:, -1] = 16
            return torch.rand(batch, known.channels, *size), counts

        torch.manual_seed(self.seed)
        network = self._network(known, maps, download)
        model = network if known.spec else AtQuarterSize(network, maps, self.model.padded_size)
        widest = rendering.view.size((10**6, round(10**6 * known.aspect) + 1))
        loss_fn, stride = PageLoss(self.pages.dice_weight), self.model.input_stride()
        return Workload(model, network, loss_fn, example, widest, stride, self.data.scale)

    def _network(self, facts: Facts, maps: int, download: bool = False) -> nn.Module:
        if facts.spec:
            return VGSLNetwork(Spec.parse(facts.spec), maps, facts.channels)
        return self.model.build(maps, facts.channels, download)

    def _rendering(self, facts: Facts) -> Rendering:
        """On a scaled page lines get thinner too, but no thinner than a cell of the output."""
        given, scale = self.pages.line_width, self.data.scale
        cells = Spec.parse(facts.spec).output_size if facts.spec else _quartered
        return Rendering(View(facts, scale), max(given * scale, min(given, 4)), cells)

    def assumed_facts(self) -> tuple[Record, list[str]] | None:
        if self.data.root:
            return None
        facts = self._facts([*SEPARATORS, "line:default", "region:text"], _ASSUMED_ASPECT, {})
        return facts.plain(), ["pages of 13 by 18", "one type of line and one of region"]

    def start_from(self, given: Pretrained, model: Model) -> list[str]:
        facts, network = Facts(**model.facts), model.workload.network
        heads = class_tensors(network, len(facts.class_names), partial(self._network, facts))
        return transfer(network, given, heads, facts.class_names, bgr=False)

    def training_set(self, data: Checked) -> TrainingSet:
        rendering = self._rendering(data.facts)
        return TrainingSet(
            data.split("train"), rendering, self.augment, self.batch_size > 1, self.seed
        )

    def describe(self, data: Checked) -> list[str]:
        counts = f"{data.count('train')} training and {data.count('val')} validation pages"
        lines = [counts, f"maps: {', '.join(data.facts.class_names)}"]
        if self.batch_size > 1:
            lines.append("every page is padded to the widest, to make batches")
        return lines

    def validation(
        self, data: Checked, split: str, model: Model, predictors: Predictors
    ) -> PageValidation:
        return PageValidation(data.split(split), self._segmenter(model, predictors))

    def predict(
        self, model: Model, source: Path, output: Path, predictors: Predictors
    ) -> Iterator[str]:
        return prediction.predict(
            self._segmenter(model, predictors), self.prediction, source, output
        )

    def exportable(self, model: Model) -> Exportable:
        facts, work = Facts(**model.facts), model.workload
        height = View(facts, self.data.scale).size((1, 1), padded=False)[0]
        metadata = {
            key: model.facts[key] for key in ("class_names", "spec", "padding", "line_position")
        }
        metadata["height"] = height
        count = facts.channels
        inversion = Preprocessing(count, given_mean=[1.0] * count, given_std=[-1.0] * count)
        exportable = Exportable(work.model, inversion, ["logits"], metadata)
        if facts.spec:
            spec, state = Spec.parse(facts.spec), work.network.state_dict()
            exportable.own_formats[".mlmodel"] = partial(
                coreml_bytes, spec, state, metadata | {"format": FORMAT}
            )
            exportable.advice = _padding_advice(*facts.padding)
        return exportable

    def _segmenter(self, model: Model, predictors: Predictors) -> Segmenter:
        module, rendering = model.workload.model, self._rendering(Facts(**model.facts))
        dtype, order = next(module.parameters()).dtype, self.prediction.right_to_left
        return Segmenter(predictors(module), dtype, rendering, self.decoding.threshold, order)
