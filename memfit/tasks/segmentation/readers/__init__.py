"""Finds the samples under `data.root`, whichever layout they have."""

import os
from pathlib import Path

from memfit.data.geometry import scaled
from memfit.data.other_formats import other_format
from memfit.errors import UserError, existing_path
from memfit.tasks.segmentation.corpus import Corpus
from memfit.tasks.segmentation.readers import (
    cityscapes,
    coco,
    custom,
    cvat,
    folders,
    generated,
    labelme,
    lists,
    yolo,
)
from memfit.tasks.segmentation.readers.legends import find_legend
from memfit.tasks.segmentation.settings import DataSettings

_READERS = {
    "cityscapes": cityscapes.read,
    "list": lists.read,
    "folders": folders.read,
    "coco": coco.read,
    "labelme": labelme.read,
    "cvat": cvat.read,
    "yolo": yolo.read,
}
"""Each returns None for a root that is not of its kind. The first that knows one reads it."""


def find_corpus(settings: DataSettings) -> Corpus:
    if settings.generated:
        if settings.root or settings._target_:
            raise UserError(
                f"{settings.root or settings._target_} would be ignored, because data.generated is "
                "true. To train on your own data, choose a recipe for it, such as conf=seg_folder."
            )
        height, width = scaled(settings.crop_size or (128, 128), 1 / settings.scale)
        return generated.read(settings.class_count or 5, (height, 2 * width))
    if settings._target_:
        return custom.read(settings)
    root = _root(settings)
    for name, read in _READERS.items():
        if settings.format in ("auto", name) and (corpus := read(root)):
            if corpus.legend.of_values is None:
                corpus.legend = find_legend(root if root.is_dir() else root.parent, corpus)
            return corpus
    if settings.format == "cityscapes":
        raise UserError(
            f"{root} lacks the folders leftImg8bit and gtFine. {cityscapes.HOW_TO_GET_IT}"
        )
    remedy = other_format(root) or (
        " Put the files in folders named images and masks, each mask named like its image, or give "
        "a list file with an image and its mask on each line."
    )
    raise UserError(
        f"data.root: {root} has no images with masks in a layout that memfit knows "
        f"(data.format={settings.format}).{remedy}"
    )


def _root(settings: DataSettings) -> Path:
    is_cityscapes = settings.format == "cityscapes"
    given = settings.root or (os.environ.get("CITYSCAPES_DATASET") if is_cityscapes else None)
    if not given and is_cityscapes:
        raise UserError(
            f"This recipe needs Cityscapes, and data.root is not set. {cityscapes.HOW_TO_GET_IT}"
        )
    if not given:
        raise UserError(
            "data.root is not set. Add data.root=FOLDER, or data.generated=true to try the recipe "
            "on generated scenes."
        )
    if is_cityscapes:
        return existing_path("data.root", given, cityscapes.HOW_TO_GET_IT)
    return existing_path("data.root", given)
