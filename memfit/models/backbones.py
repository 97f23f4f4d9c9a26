"""Loads a backbone of timm's or transformers' by name, behind one shape of input and output."""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.errors import UserError, first_of
from memfit.files import Record
from memfit.importing import import_extra, takes
from memfit.models import hub

_TRIED_SIZE = 256, 320
_LEVELS = 4


def _is_timms(name: str) -> bool:
    return name.startswith("timm/") or not ("/" in name or os.path.isabs(name))


def _timm() -> Any:
    return import_extra("timm", "timm", "A backbone of timm's")


def normalisation(name: str) -> Record | None:
    if not _is_timms(name):
        return hub.normalisation(name)
    known = _timm().get_pretrained_cfg(name.removeprefix("timm/"))
    return known and {"mean": list(known.mean), "std": list(known.std), "bgr": False}


class _OfTimm(nn.Module):
    def __init__(self, name: str, args: dict[str, Any], load: bool) -> None:
        super().__init__()
        timm, name = _timm(), name.removeprefix("timm/")
        with torch.device("meta"):
            bare = timm.create_model(name, **args)
        any_size = {"dynamic_img_size": True} if takes(type(bare), "dynamic_img_size") else {}
        self.net = timm.create_model(name, pretrained=load, features_only=True, **any_size | args)
        self.native = getattr(getattr(bare, "patch_embed", None), "img_size", None)
        self.native = self.native or bare.pretrained_cfg["input_size"][1:]
        strides = set(self.net.feature_info.reduction())
        self.patch = strides.pop() if len(strides) == 1 else None
        self.has_channels_last = getattr(bare, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        return [x.movedim(3, 1) if self.has_channels_last else x for x in self.net(images)]


class _OfTransformers(nn.Module):
    def __init__(self, name: str, args: dict[str, Any], load: bool) -> None:
        super().__init__()
        library = import_extra("transformers", "hf", f"model.backbone={name}")
        config = hub.configuration(name, args)
        if load:
            net, report = library.AutoModel.from_pretrained(
                name, config=config, output_loading_info=True
            )
            if absent := [key for key in report["missing_keys"] if "pooler" not in key]:
                raise UserError(
                    f"model.backbone={name} has no weights for {first_of(absent, 3)}. Name "
                    "another, or leave out model.args."
                )
        else:
            net = library.AutoModel.from_config(config)
        self.net = getattr(net, "vision_model", net).float()
        config = self.net.config
        side = getattr(config, "image_size", None) or 224
        self.native = (side, side) if isinstance(side, int) else side
        self.patch = None if hasattr(config, "depths") else getattr(config, "patch_size", None)
        can = takes(self.net.forward, "interpolate_pos_encoding")
        self._options = {"interpolate_pos_encoding": True} if can else {}

    def forward(self, images: Tensor) -> list[Tensor]:
        output = self.net(images, output_hidden_states=True, **self._options)
        states = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
        if not self.patch:  # Of each width, the deepest map counts.
            return list({state.shape[1]: state for state in states}.values())
        rows, columns = (side // self.patch for side in images.shape[2:])
        step = max(1, (len(states) - 1) // _LEVELS)
        return [  # Any class and register tokens come first.
            state[:, -rows * columns :].unflatten(1, (rows, columns)).movedim(3, 1)
            for state in states[:0:-step][_LEVELS - 1 :: -1]
        ]


class Backbone(nn.Module):
    """Takes three channels with sides that are multiples of 32, and gives a list of maps.

    A vision transformer gets the image resized so that a patch covers a power of two of its
    pixels. A network that takes only one size gets the image in windows of that size.
    """

    def __init__(self, name: str, args: dict[str, Any], load: bool) -> None:
        super().__init__()
        self.body: Any = (_OfTimm if _is_timms(name) else _OfTransformers)(name, args, load)
        self._patch = self.body.patch or 1
        self._covered = min(32, 2 ** round(math.log2(self._patch)))
        self._window: Any = None
        self.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            image = torch.rand(1, 3, *_TRIED_SIZE)
            try:
                maps = self(image)
            except (AssertionError, RuntimeError, ValueError):
                self._window = self.body.native
                maps = self(image)
            if not all(map(torch.allclose, maps, self(image))):
                raise ValueError("it masks or shuffles its patches")
        self.train()
        self.levels = [
            (2 ** round(math.log2(_TRIED_SIZE[1] / each.shape[3])), each.shape[1]) for each in maps
        ]
        """Each map has a stride and a number of channels."""

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._patch != self._covered:
            size = [side // self._covered * self._patch for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        return self._in_windows(images, *self._window) if self._window else self.body(images)

    def _in_windows(self, images: Tensor, high: int, wide: int) -> list[Tensor]:
        height, width = images.shape[2:]
        rows, columns = (height + high - 1) // high, (width + wide - 1) // wide
        images = F.pad(images, (0, columns * wide - width, 0, rows * high - height))
        windows = images.unflatten(3, (columns, wide)).unflatten(2, (rows, high))
        joined = []
        for maps in self.body(windows.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)):
            grid = maps.unflatten(0, (-1, rows, columns)).permute(0, 3, 1, 4, 2, 5)
            kept = height * maps.shape[2] // high, width * maps.shape[3] // wide
            joined.append(grid.flatten(4, 5).flatten(2, 3)[..., : kept[0], : kept[1]])
        return joined
