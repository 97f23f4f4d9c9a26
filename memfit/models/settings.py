"""The `model.*` keys of each choice of the `model` group."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from memfit.data.geometry import Size, rounded_up
from memfit.errors import UserError, require, require_choice
from memfit.importing import call_target, import_extra, import_target
from memfit.models import hub
from memfit.models.hardnet import FCHarDNet70
from memfit.models.hardnet_unet import VARIANTS, HarDNetUNet
from memfit.models.sleap_unet import SleapUNet
from memfit.models.unet import NORMS, UNet
from memfit.models.vgsl import DEFAULT_SPEC, Spec, VGSLNetwork


class ModelSettings(ABC):
    @abstractmethod
    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        """`download` allows pretrained weights to be fetched."""

    @abstractmethod
    def input_stride(self) -> int:
        """The stride of the network's coarsest level."""

    def padded_size(self, size: Size) -> Size:
        """What an input of this size is padded to."""
        return rounded_up(size, self.input_stride())


@dataclass
class UNetSettings(ModelSettings):
    name: str = "unet"
    width: int = 32
    depth: int = 4
    norm: str = "batch"

    def __post_init__(self) -> None:
        require(self.width >= 1, "model.width", self.width, "at least 1")
        require(1 <= self.depth <= 8, "model.depth", self.depth, "from 1 to 8")
        require_choice("model.norm", self.norm, NORMS)

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        return UNet(num_classes, in_channels, self.width, self.depth, self.norm)

    def input_stride(self) -> int:
        return 1 << self.depth


@dataclass
class HarDNetSettings(ModelSettings):
    name: str = "hardnet"
    xavier: bool = False

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        return FCHarDNet70(num_classes, in_channels, self.xavier)

    def input_stride(self) -> int:
        return FCHarDNet70.stride

    def padded_size(self, size: Size) -> Size:
        """As little as it can: its resizing aligns corners, and so feels where the image ends."""
        return size if min(size) >= 2 * FCHarDNet70.stride else super().padded_size(size)


@dataclass
class HarDNetUNetSettings(ModelSettings):
    name: str = "hardnet_unet"
    variant: str = "68"

    def __post_init__(self) -> None:
        require_choice("model.variant", self.variant, VARIANTS)

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        return HarDNetUNet(num_classes, in_channels, self.variant)

    def input_stride(self) -> int:
        return HarDNetUNet.stride


@dataclass
class SleapUNetSettings(ModelSettings):
    name: str = "sleap_unet"
    width: int = 16
    rate: float = 2.0
    max_stride: int = 16

    def __post_init__(self) -> None:
        require(self.width >= 1, "model.width", self.width, "at least 1")
        require(1 <= self.rate <= 4, "model.rate", self.rate, "from 1 to 4")
        valid = self.max_stride in [2**n for n in range(1, 9)]
        require(valid, "model.max_stride", self.max_stride, "a power of two from 2 to 256")

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        return self.with_heads([(num_classes, 1)], in_channels)

    def with_heads(self, heads: list[tuple[int, int]], in_channels: int) -> nn.Module:
        return SleapUNet(heads, in_channels, self.width, self.rate, self.max_stride)

    def input_stride(self) -> int:
        return self.max_stride


@dataclass
class VGSLSettings(ModelSettings):
    name: str = "vgsl"
    spec: str | None = None

    def __post_init__(self) -> None:
        Spec.parse(self.spec or DEFAULT_SPEC)

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        return VGSLNetwork(Spec.parse(self.spec or DEFAULT_SPEC), num_classes, in_channels)

    def input_stride(self) -> int:
        return math.lcm(*Spec.parse(self.spec or DEFAULT_SPEC).strides)


@dataclass
class SmpSettings(ModelSettings):
    name: str = "smp"
    arch: str = "unet"
    encoder: str = "resnet34"
    pretrained: bool = True
    args: dict[str, Any] = field(default_factory=dict)

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        smp = import_extra("segmentation_models_pytorch", "smp", "model=smp")
        kinds = smp.MODEL_ARCHITECTURES_MAPPING
        require_choice("model.arch", self.arch.lower(), kinds)
        if not self.encoder.startswith("tu-"):
            require_choice("model.encoder", self.encoder, smp.encoders.get_encoder_names())
        weights = "imagenet" if self.pretrained and download else None
        offered = dict(encoder_name=self.encoder, in_channels=in_channels, classes=num_classes)
        try:
            model: nn.Module = kinds[self.arch.lower()](
                encoder_weights=weights, **offered, **self.args
            )
        except Exception as error:  # The hub's clients raise types of their own.
            remedy = ", or set model.pretrained=false if the hub is unreachable" if weights else ""
            raise UserError(
                f"model.encoder={self.encoder} cannot be built with model.arch={self.arch} "
                f"({type(error).__name__}: {error}). Check them and model.args{remedy}."
            ) from None
        return model

    def input_stride(self) -> int:
        return 32


@dataclass
class TransformersSettings(ModelSettings):
    name: str = "hf"
    repo: str | None = None
    arch: str | None = None
    pretrained: bool = True
    args: dict[str, Any] = field(default_factory=dict)
    stride: int = 32

    def __post_init__(self) -> None:
        require(self.stride >= 1, "model.stride", self.stride, "at least 1")

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        expected = "a name on the Hugging Face hub, such as nvidia/mit-b0, or a folder"
        require(self.repo or self.arch, "model.repo", "", expected)
        load = self.pretrained and download
        return hub.build(self.repo, self.arch, self.args, num_classes, in_channels, load)

    def input_stride(self) -> int:
        return self.stride


@dataclass
class TorchvisionSettings(ModelSettings):
    name: str = "torchvision"
    arch: str = "deeplabv3_resnet50"
    pretrained: bool = True
    args: dict[str, Any] = field(default_factory=dict)

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        models = import_extra("torchvision.models", "torchvision", "model=torchvision")
        require_choice("model.arch", self.arch, models.list_models(models.segmentation))
        if in_channels != 3:
            raise UserError(
                f"model=torchvision takes 3 channels, not {in_channels}. Use model=smp."
            )
        weights = "IMAGENET1K_V1" if self.pretrained and download else None
        try:
            model: nn.Module = models.get_model(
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

    def input_stride(self) -> int:
        return 8 if "resnet" in self.arch else 16


@dataclass
class DynUNetSettings(ModelSettings):
    name: str = "dynunet"
    width: int | None = None
    residual: bool = False

    def __post_init__(self) -> None:
        require(self.width is None or self.width >= 1, "model.width", self.width, "at least 1")

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        raise UserError("model=dynunet is for volumes. Use conf=seg_volumes, or model=unet.")

    def input_stride(self) -> int:
        return 16


@dataclass
class CustomSettings(ModelSettings):
    name: str = "custom"
    _target_: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    stride: int = 32

    def __post_init__(self) -> None:
        require(self._target_, "model._target_", "", "your class or function, as module.Name")
        require(self.stride >= 1, "model.stride", self.stride, "at least 1")

    def build(self, num_classes: int, in_channels: int, download: bool = False) -> nn.Module:
        offered = dict.fromkeys(
            ("num_classes", "n_classes", "classes", "out_channels"), num_classes
        )
        offered |= dict.fromkeys(("in_channels", "n_channels"), in_channels)
        model = call_target("model", import_target("model", self._target_), self.args, offered)
        require(isinstance(model, nn.Module), "model._target_", self._target_, "a torch.nn.Module")
        assert isinstance(model, nn.Module)
        return model

    def input_stride(self) -> int:
        return self.stride


MODELS: dict[str, type[ModelSettings]] = {
    "unet": UNetSettings,
    "hardnet": HarDNetSettings,
    "hardnet_unet": HarDNetUNetSettings,
    "sleap_unet": SleapUNetSettings,
    "vgsl": VGSLSettings,
    "smp": SmpSettings,
    "hf": TransformersSettings,
    "torchvision": TorchvisionSettings,
    "dynunet": DynUNetSettings,
    "custom": CustomSettings,
}
