"""Reads the user's own `Dataset`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from memfit.data.raster import Raster
from memfit.errors import UserError
from memfit.importing import call_target, import_target, takes
from memfit.tasks.segmentation.corpus import Corpus, Legend
from memfit.tasks.segmentation.masks import Mask, MaskFormat
from memfit.tasks.segmentation.settings import DataSettings


@dataclass(frozen=True, eq=False)
class Item:
    dataset: Any
    index: int
    image_name: str

    @property
    def mask_name(self) -> str:
        return self.image_name

    def stamp(self) -> None:
        return None

    def load(self, masks: MaskFormat) -> tuple[np.ndarray, Mask]:
        try:
            item = self.dataset[self.index]
            image, mask = (item["image"], item["mask"]) if isinstance(item, Mapping) else item[:2]
            image, mask = _channels_last(image), _channels_last(mask)
        except MemoryError:
            raise
        except Exception as error:  # Whatever the user's code raises, the item's name helps.
            raise UserError(
                f"{self.image_name} failed ({type(error).__name__}: {error}). It must give an "
                "image and a mask, as a pair or under those keys."
            ) from None
        if _is_one_hot(mask):
            if (mask.sum(axis=2) != 1).any():
                raise UserError(
                    f"{self.image_name} has a mask of {mask.shape[2]} planes, where a pixel is in "
                    "no class or in several. Give the background a plane, or give class indices."
                )
            mask = mask.argmax(axis=2)[..., None]
        return masks.decode(Raster(mask), self.mask_name).under(Raster(image))


def _is_one_hot(mask: np.ndarray) -> bool:
    return bool((mask != mask[..., :1]).any() and np.isin(mask, (0, 1)).all())


def _planes(dataset: Any) -> list[str] | None:
    """Name the classes of one-hot masks, of which the last may be in none of them."""
    with suppress(Exception):  # The check will report it, with every other fault.
        item = dataset[0]
        if _is_one_hot(
            mask := _channels_last(item["mask"] if isinstance(item, Mapping) else item[1])
        ):
            return [f"class {label}" for label in range(mask.shape[2])]
    return None


def _channels_last(picture: Any) -> np.ndarray:
    """A tensor has its channels first. An array has them on whichever outer axis is shorter."""
    pixels = np.asarray(picture)
    if pixels.ndim not in (2, 3):
        raise ValueError(f"an array has the shape {pixels.shape}")
    if pixels.ndim == 3 and (isinstance(picture, Tensor) or pixels.shape[0] < pixels.shape[2]):
        pixels = np.moveaxis(pixels, 0, -1)
    return np.ascontiguousarray(np.atleast_3d(pixels))


def read(settings: DataSettings) -> Corpus:
    assert settings._target_
    build, corpus = import_target("data", settings._target_), Corpus("dataset")
    offered = {"root": os.path.expanduser(settings.root)} if settings.root else {}
    if offered and not takes(build, "root"):
        raise UserError(f"data.root would be ignored: {settings._target_} has no root parameter.")
    has_splits = takes(build, "split") and "split" not in settings.args
    for split in ("train", "val") if has_splits else ("train",):
        dataset = call_target("data", build, settings.args, offered | {"split": split})
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise UserError(f"data._target_={settings._target_} needs __len__ and __getitem__.")
        name = f"{settings._target_}({split})" if has_splits else settings._target_
        corpus.splits[split] = [Item(dataset, i, f"{name}[{i}]") for i in range(len(dataset))]
    names = getattr(dataset, "class_names", None)
    names = _planes(dataset) if names is None else names
    corpus.legend = Legend(settings._target_, None if names is None else list(map(str, names)))
    return corpus
