"""Defines the `model.*` keys of each model. A class's docstring is its help."""

import math
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from memfit import models
from memfit.config.keys import Rule, Settings, at_least, between, key, one_of
from memfit.data.geometry import Size, rounded_up
from memfit.errors import UserError, require, require_choice
from memfit.files import Record
from memfit.importing import call_target, import_extra, import_target

if TYPE_CHECKING:
    from torch.nn import Module

    from memfit.models.vgsl import Spec

_STRIDE = Rule("a power of two from 2 to 256", lambda side: side in [2**n for n in range(1, 9)])


@dataclass
class ModelSettings(Settings, ABC):
    section = "model"
    name: str = ""
    """It records what `model=` has chosen."""

    @abstractmethod
    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        """`download` allows pretrained weights to be fetched."""

    def origin(self) -> str | None:
        """Name the pretrained weights that `build` loads, if there are any."""
        return None

    def normalisation(self) -> Record | None:
        """Return the `mean`, `std` and `bgr` that those weights were trained with."""
        return None

    def rates(self) -> dict[str, float]:
        """Return the share of the learning rate for the weights whose names match a pattern."""
        return {}

    def input_stride(self) -> int:
        """Return the stride of the network's coarsest level."""
        return getattr(self, "stride", 32)

    def padded_size(self, size: Size) -> Size:
        """Return what an input of this size is padded to."""
        return rounded_up(size, self.input_stride())


@dataclass
class UNetSettings(ModelSettings):
    """A plain UNet."""

    name: str = "unet"
    width: int = key(32, at_least(1))
    """The channels of the first level."""
    depth: int = key(4, between(1, 8))
    """How often it halves the size."""
    norm: str = key("batch", one_of("batch", "group", "instance", "none"))
    """The normalisation."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        return models.UNet(num_classes, in_channels, self.width, self.depth, self.norm)

    def input_stride(self) -> int:
        return 1 << self.depth


@dataclass
class HarDNetSettings(ModelSettings):
    """FC-HarDNet-70, whose stride is 64."""

    name: str = "hardnet"
    xavier: bool = False
    """Draw its first weights as its authors do."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        return models.FCHarDNet70(num_classes, in_channels, self.xavier)

    def input_stride(self) -> int:
        return models.FCHarDNet70.stride

    def padded_size(self, size: Size) -> Size:
        """It pads as little as it can, as its resizing aligns corners and so feels the border."""
        return size if min(size) >= 2 * self.input_stride() else super().padded_size(size)


@dataclass
class HarDNetUNetSettings(ModelSettings):
    """A UNet on a HarDNet encoder, whose stride is 32."""

    name: str = "hardnet_unet"
    variant: str = key("68", one_of("39ds", "68", "85"))
    """The encoder."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        return models.HarDNetUNet(num_classes, in_channels, self.variant)


@dataclass
class SleapUNetSettings(ModelSettings):
    """SLEAP's UNet."""

    name: str = "sleap_unet"
    width: int = key(16, at_least(1))
    """The channels of the first level."""
    rate: float = key(2.0, between(1, 4))
    """Each level has so many times the channels of the one before."""
    max_stride: int = key(16, _STRIDE)
    """The stride of the coarsest level."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        return self.with_heads([(num_classes, 1)], in_channels)

    def with_heads(self, heads: list[tuple[int, int]], in_channels: int) -> "Module":
        from memfit.models.sleap_unet import SleapUNet

        return SleapUNet(heads, in_channels, self.width, self.rate, self.max_stride)

    def input_stride(self) -> int:
        return self.max_stride


@dataclass
class VGSLSettings(ModelSettings):
    """A network in kraken's notation."""

    name: str = "vgsl"
    spec: str | None = key(None, text=True)
    """A VGSL string. By default it is that of `weights`, or else kraken's."""

    def __post_init__(self) -> None:
        self._parsed()

    def _parsed(self) -> "Spec":
        from memfit.models.vgsl import DEFAULT_SPEC, Spec

        return Spec.parse(self.spec or DEFAULT_SPEC)

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        from memfit.models.vgsl import VGSLNetwork

        return VGSLNetwork(self._parsed(), num_classes, in_channels)

    def input_stride(self) -> int:
        return math.lcm(*self._parsed().strides)


@dataclass
class LibrarySettings(ModelSettings):
    pretrained: bool = True
    """Start from the library's pretrained weights."""
    args: dict[str, Any] = key({})
    """Further arguments for the library."""

    def origin(self) -> str | None:
        source = getattr(self, "encoder", None) or getattr(self, "repo", "ImageNet's backbone")
        return source if self.pretrained else None


@dataclass
class PretrainedSettings(LibrarySettings):
    """A light decoder on any backbone of timm's or transformers'. It needs the extra `hf`."""

    name: str = "pretrained"
    backbone: str = key("facebook/dinov2-small", text=True)
    """A name on the Hugging Face hub, or a folder. `timm/NAME` or a bare name is one of timm's,
    which needs the extra `timm`."""
    backbone_lr_mult: float = key(0.01, at_least(0))
    """The backbone's share of the learning rate, where `optim.groups` gives it no other."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if os.path.isfile(os.path.join(folder := os.path.expanduser(self.backbone), "config.json")):
            self.backbone = os.path.abspath(folder)

    def origin(self) -> str | None:
        return self.backbone if self.pretrained else None

    def rates(self) -> dict[str, float]:
        return {r"^backbone\.": self.backbone_lr_mult} if self.pretrained else {}

    def normalisation(self) -> Record | None:
        from memfit.models import backbones

        return backbones.normalisation(self.backbone)

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        from memfit.models.backbones import Backbone
        from memfit.models.pyramid import Pyramid

        try:
            backbone = Backbone(self.backbone, self.args, self.pretrained and download)
        except UserError:
            raise
        except Exception as error:  # The hub's clients raise types of their own.
            cause = str(error).strip().partition("\n")[0][:200]
            raise UserError(
                f"model.backbone={self.backbone} cannot be built ({type(error).__name__}: "
                f"{cause}). Name a network for images, such as facebook/dinov2-small or "
                "timm/resnet18.a1_in1k. Without a connection, give a folder that holds one."
            ) from None
        return Pyramid(backbone, num_classes, in_channels)


@dataclass
class SmpSettings(LibrarySettings):
    """Any model of segmentation_models.pytorch. It needs the extra `smp`."""

    name: str = "smp"
    arch: str = "unet"
    """The decoder."""
    encoder: str = "resnet34"
    """One of smp's, or after `tu-` one of timm's."""
    stride: int | None = key(None, at_least(1))
    """Inputs are padded to a multiple of this: 32, or two patches of a vision transformer."""

    def input_stride(self) -> int:
        patch = re.search(r"vit.*patch(\d+)", self.encoder)
        return self.stride or (2 * int(patch[1]) if patch else 32)

    def normalisation(self) -> Record | None:
        smp = import_extra("segmentation_models_pytorch", "smp", "model=smp")
        if self.encoder not in smp.encoders.get_encoder_names():
            from memfit.models import backbones

            return backbones.normalisation(f"timm/{self.encoder[3:]}")
        own = smp.encoders.get_preprocessing_params(self.encoder)
        factor = own["input_range"][1]
        record = {name: [value / factor for value in own[name]] for name in ("mean", "std")}
        return record | {"bgr": own["input_space"] == "BGR"}

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        smp = import_extra("segmentation_models_pytorch", "smp", "model=smp")
        kinds = smp.MODEL_ARCHITECTURES_MAPPING
        require_choice("model.arch", self.arch.lower(), kinds)
        if not self.encoder.startswith("tu-"):
            require_choice("model.encoder", self.encoder, smp.encoders.get_encoder_names())
        weights = "imagenet" if self.pretrained and download else None
        offered = dict(encoder_name=self.encoder, in_channels=in_channels, classes=num_classes)
        if self.encoder.startswith("tu-vit") and self.arch.lower() == "dpt":
            offered |= {} if "dynamic_img_size" in self.args else {"dynamic_img_size": True}
        try:
            model: Module = kinds[self.arch.lower()](
                encoder_weights=weights, **offered, **self.args
            )
            _fit_decoder_to_patches(model, self.args)
        except Exception as error:  # The hub's clients raise types of their own.
            remedy = ", or set model.pretrained=false if the hub is unreachable" if weights else ""
            raise UserError(
                f"model.encoder={self.encoder} cannot be built with model.arch={self.arch} "
                f"({type(error).__name__}: {error}). Check them and model.args{remedy}."
            ) from None
        return model


def _fit_decoder_to_patches(model: Any, args: dict[str, Any]) -> None:
    """smp's DPT scales its maps by whole factors, which agree only for a power of two."""
    encoder = model.encoder
    if type(model).__name__ == "DPT" and any(n.bit_count() > 1 for n in encoder.output_strides):
        own = {k.removeprefix("decoder_"): v for k, v in args.items() if k.startswith("decoder_")}
        strides = [2 ** round(math.log2(stride)) for stride in encoder.output_strides]
        kind = type(model.decoder)
        model.decoder = kind(encoder.out_channels, strides, encoder.has_prefix_tokens, **own)


@dataclass
class TransformersSettings(LibrarySettings):
    """Any of transformers' models for semantic segmentation. It needs the extra `hf`."""

    name: str = "hf"
    repo: str | None = key(None, text=True)
    """A name on the Hugging Face hub, or a folder."""
    arch: str | None = None
    """With a model type here, the network comes from `model.args` alone, and `model.repo` gives
    only weights: its own or its backbone's."""
    stride: int = key(32, at_least(1))
    """Inputs are padded to a multiple of this."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        from memfit.models import hub

        expected = "a name on the Hugging Face hub, such as nvidia/mit-b0, or a folder"
        require(self.repo or self.arch, "model.repo", "", expected)
        load = self.pretrained and download
        return hub.build(self.repo, self.arch, self.args, num_classes, in_channels, load)

    def normalisation(self) -> Record | None:
        from memfit.models import hub

        return hub.normalisation(self.repo) if self.repo else None


@dataclass
class TorchvisionSettings(LibrarySettings):
    """One of torchvision's segmentation models. It needs the extra `torchvision`."""

    name: str = "torchvision"
    arch: str = "deeplabv3_resnet50"
    """The model's name there."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        library = import_extra("torchvision.models", "torchvision", "model=torchvision")
        require_choice("model.arch", self.arch, library.list_models(library.segmentation))
        if in_channels != 3:
            raise UserError(
                f"model=torchvision takes 3 channels, not {in_channels}. Use model=smp."
            )
        weights = "IMAGENET1K_V1" if self.pretrained and download else None
        try:
            model: Module = library.get_model(
                self.arch, num_classes=num_classes, weights_backbone=weights, **self.args
            )
        except OSError as error:
            raise UserError(
                f"The ImageNet weights of {self.arch} cannot be fetched ({error}). Give a file as "
                "weights=, or set model.pretrained=false"
            ) from None
        except (TypeError, ValueError, NotImplementedError) as error:
            raise UserError(f"model.args do not fit {self.arch} ({error}). Mend them.") from None
        return model

    def normalisation(self) -> Record | None:
        return {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "bgr": False}

    def input_stride(self) -> int:
        return 8 if "resnet" in self.arch else 16


@dataclass
class DynUNetSettings(ModelSettings):
    """MONAI's 3-D UNet for volumes, whose levels are made to suit the patch."""

    name: str = "dynunet"
    width: int | None = key(None, at_least(1))
    """The channels of the first level: 32 by default, or 16 for a patch under 64³."""
    residual: bool = False
    """Use residual blocks."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        raise UserError("model=dynunet is for volumes. Use conf=seg_volumes, or model=unet.")


@dataclass
class CustomSettings(ModelSettings):
    """Your own network. Setting `model._target_` chooses it."""

    name: str = "custom"
    _target_: str = key("", Rule("your class or function, as module.Name", bool))
    """It builds the network."""
    args: dict[str, Any] = key({})
    """Its arguments."""
    stride: int = key(32, at_least(1))
    """Inputs are padded to a multiple of this."""

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> "Module":
        from torch import nn

        offered = dict.fromkeys(("in_channels", "n_channels"), in_channels)
        offered |= dict.fromkeys(
            ("num_classes", "n_classes", "classes", "out_channels"), num_classes
        )
        model: Module = call_target(
            "model", import_target("model", self._target_), self.args, offered
        )
        self.require("_target_", isinstance(model, nn.Module), "a torch.nn.Module")
        return model


_KINDS = (
    *(UNetSettings, HarDNetSettings, HarDNetUNetSettings, SleapUNetSettings, VGSLSettings),
    *(PretrainedSettings, SmpSettings, TransformersSettings, TorchvisionSettings),
    *(DynUNetSettings, CustomSettings),
)
MODELS: dict[str, type[ModelSettings]] = {kind.name: kind for kind in _KINDS}
