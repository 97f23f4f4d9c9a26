"""A whole task in one file: it tells dark images from bright ones, by their folders' names."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from memfit.config import base
from memfit.config.keys import Settings, at_least, key
from memfit.data.destinations import destinations
from memfit.data.images import images_under, raster_of, read_image
from memfit.data.preprocessing import Preprocessing
from memfit.data.surveying import pixel_digest
from memfit.task.base import BaseMetadata, Task
from memfit.task.checking import CheckedSet, Entry
from memfit.task.predicting import one_file_each
from memfit.task.samples import Samples
from memfit.task.validation import Evaluation, Validation
from memfit.task.workload import Exportable, Workload

PIXELS = Preprocessing(3)


@dataclass
class NoiseSettings(Settings):
    section = "noise"
    levels: int = key(5, at_least(1))
    """So many grey levels of noise are added to a training image."""


@dataclass
class Config(base.Config):
    implementation = "memfit.tasks.brightness:Brightness"
    noise: NoiseSettings = key(NoiseSettings)


@dataclass(frozen=True)
class Metadata(BaseMetadata):
    class_names: list[str]


class Images(CheckedSet):
    noun = "image"


def load(names, entry):
    file = Path(entry.location)
    return read_image(file), names.index(file.parent.name)


class NoisyImages(Samples):
    def __init__(self, data, config):
        super().__init__(data.count("train"), config.seed)
        self._data, self._levels = data, config.noise.levels

    def sample(self, index, rng):
        image, label = load(self._data.metadata.class_names, self._data.split("train")[index])
        return image + rng.integers(self._levels, size=image.shape, dtype=np.uint8), label

    def encode(self, sample):
        return PIXELS.tensor(sample[0]), sample[1]

    def draw(self, sample):
        return sample[0]


class Hits(list):
    merge = list.extend

    def evaluation(self):
        accuracy = float(np.mean(self))
        return Evaluation(accuracy, {"accuracy": accuracy}, "", None)


class Accuracy(Validation):
    empty_scores = Hits

    def __init__(self, entries, names, predictor):
        super().__init__(entries, partial(load, names))
        self._predictor = predictor

    def prepare(self):
        return self._predictor.prepare_predict(torch.empty(1, 3, 16, 16))

    def score(self, scores, index, loaded):
        scores.append(classify(self._predictor, loaded[0]) == loaded[1])
        return lambda: loaded[0]


def classify(predictor, image):
    return int(predictor.predict(PIXELS.tensor(image)[None]).argmax())


class Brightness(Task):
    metadata_class, score_name = Metadata, "accuracy"

    def read(self, known):
        data, root = Images("folders", [], []), Path(self.config.data.root)
        for file in images_under(root):
            image, name = read_image(file), file.relative_to(root).as_posix()
            data.splits["train"].append(
                Entry(name, str(file), image.shape[:2], pixel_digest(image))
            )
        return data

    def fit_metadata(self, data):
        return Metadata(sorted({Path(entry.name).parent.name for entry in data.entries}))

    def network(self, metadata, maps, download=False):
        return self.config.model.build(maps, 3, download)

    def workload(self, metadata, network):
        def example(batch, size):
            return torch.rand(batch, 3, *size), torch.zeros(batch, dtype=torch.int64)

        model = nn.Sequential(network, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        stride = self.config.model.input_stride()
        return Workload(model, network, nn.CrossEntropyLoss(), example, (16, 16), stride)

    def samples(self, data):
        return NoisyImages(data, self.config)

    def validation(self, data, split, model, predictors):
        names = model.metadata.class_names
        return Accuracy(data.split(split), names, predictors(model.workload.model))

    def labeller(self, model, predictors):
        predictor, names = predictors(model.workload.model), model.metadata.class_names
        return lambda image: names[classify(predictor, raster_of(image).shades())]

    def predictions(self, labeller, source, output):
        def write(file, target):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(labeller(file))
            return []

        return one_file_each(destinations(source, output, [".txt"]), output, write)

    def exportable(self, model):
        return Exportable(model.workload.model, PIXELS, ["logits"], {})
