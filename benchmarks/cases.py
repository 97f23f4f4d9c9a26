"""The models and the ways of taking a step that the benchmarks compare."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.devices import device_named
from memfit import Autoscaler, wrap
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.runtime.stores import FileStore
from memfit.models import FCHarDNet70, UNet
from memfit.tasks.segmentation.losses import BootstrappedCrossEntropy

CLASSES = 19
_BOOTSTRAPPED = BootstrappedCrossEntropy(top_k=4096, threshold=0.3)


def _smp(architecture: str, encoder: str) -> nn.Module:
    import segmentation_models_pytorch as smp

    return smp.create_model(architecture, encoder, encoder_weights=None, classes=CLASSES)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "hardnet": partial(FCHarDNet70, CLASSES),
    "unet": partial(UNet, CLASSES, width=16),
    "unet-groupnorm": partial(UNet, CLASSES, width=16, norm="group"),
    "unet-resnet34": partial(_smp, "unet", "resnet34"),
    "deeplabv3plus-resnet50": partial(_smp, "deeplabv3plus", "resnet50"),
    "segformer-b0": partial(_smp, "segformer", "mit_b0"),
}


@dataclass(frozen=True)
class Problem:
    model: str
    batch: int
    size: int
    device: str
    precision: str | None = None
    bootstrapped: bool = False
    """It uses the loss of `seg_cityscapes`, in place of cross-entropy."""

    def __str__(self) -> str:
        shape = f"{self.batch} × {self.size} × {self.size}"
        return ", ".join(filter(None, (self.model, shape, self.precision)))

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return MODELS[self.model]().to(device_named(self.device))

    def data(self) -> tuple[Tensor, Tensor]:
        """Return a batch on the host, as a loader gives it."""
        torch.manual_seed(1)
        images = torch.randn(self.batch, 3, self.size, self.size)
        return images, torch.randint(CLASSES, (self.batch, self.size, self.size))

    def loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        return (_BOOTSTRAPPED if self.bootstrapped else F.cross_entropy)(logits, masks)


CITYSCAPES = Problem("hardnet", 16, 1024, "cpu", bootstrapped=True)


@dataclass(frozen=True)
class Variant:
    method: str
    """It is plain, channels-last, accumulation, checkpointing, compile, memfit or wrap."""
    options: dict[str, Any] = field(default_factory=dict)
    keeps_logits: bool = False
    """The loop still holds them when its backward pass ends."""


class Stepper:
    """Takes a variant's step, and leaves the gradients in place."""

    def __init__(self, problem: Problem, variant: Variant, model: nn.Module) -> None:
        self._problem, self._variant, self._model = problem, variant, model
        self._loss = lambda images, masks: problem.loss(model(images), masks)
        self.auto = None
        if variant.method == "memfit":
            self.auto = Autoscaler(
                model, problem.loss, precision=problem.precision, **variant.options
            )
        elif variant.method == "wrap":
            wrap(model, **variant.options)
        elif variant.method == "channels-last":
            model.to(memory_format=torch.channels_last)
        elif variant.method == "compile":
            self._loss = _compiled(self._loss, **variant.options)
        elif variant.method == "checkpointing":
            for block in _checkpointed(model, variant.options.get("outer_only", False)):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            if variant.options.get("offload"):
                self._loss = _offloading(self._loss, torch.device(problem.device))

    def prepare(self, images: Tensor, masks: Tensor) -> None:
        """Plan or compile."""
        if self.auto:
            self.auto.prepare(images, masks)
        elif self._variant.method in ("compile", "wrap"):
            self(images, masks)
            self._model.zero_grad()

    def __call__(self, images: Tensor, masks: Tensor) -> None:
        if self.auto:
            self.auto.backward(images, masks)
            return
        device, precision = self._problem.device, self._problem.precision
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision or "")
        accumulates = self._variant.method == "accumulation"
        micro = self._variant.options["micro_batch"] if accumulates else len(images)
        for x, y in zip(images.split(micro), masks.split(micro), strict=True):
            with torch.autocast(torch.device(device).type, dtype, enabled=dtype is not None):
                if self._variant.keeps_logits:
                    logits = self._model(x.to(device))
                    loss = self._problem.loss(logits, y.to(device))
                else:
                    loss = self._loss(x.to(device), y.to(device))
            (loss * len(x) / len(images)).backward()


def _compiled(function: Callable[..., Tensor], share: float, backend: str = "inductor") -> Any:
    def with_its_own_budget(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        with torch._functorch.config.patch(activation_memory_budget=share):
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return torch.compile(function, backend=with_its_own_budget, dynamic=False)


def _offloading(function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """Use torch's `save_on_cpu`. A CPU would save nothing so, and gets memfit's scratch file."""
    store = FileStore(device)

    def pack(tensor: Tensor) -> tuple[Value, Any]:
        value, region = Value.of(tensor), store.reserve(tensor.nbytes)
        store.write(region, 0, tensor.permute(value.order).contiguous())
        return value, region

    def unpack(packed: tuple[Value, Any]) -> Tensor:
        value, region = packed
        tensor = value.empty()
        store.read(region, 0, tensor.permute(value.order))
        return tensor

    def offloading(*args: Tensor) -> Tensor:
        with saved_tensors_hooks(pack, unpack) if device.type == "cpu" else save_on_cpu(True):
            return function(*args)

    return offloading


def _checkpointed(model: nn.Module, outer_only: bool) -> list[nn.Module]:
    """Return the blocks that a user would checkpoint. The outer ones have the largest maps."""
    if isinstance(model, FCHarDNet70):
        blocks = [model.stem, *model.encoder, *model.transitions, *model.decoder]
    elif isinstance(model, UNet):
        blocks = [*model.encoder, *model.decoder]
    else:
        kinds = ("BasicBlock", "Bottleneck", "UnetDecoderBlock", "DeepLabV3PlusDecoder", "Block")
        blocks = [module for module in model.modules() if type(module).__name__ in kinds]
    if not outer_only:
        return blocks
    count = len(blocks) // 4
    decoder = [block for block in blocks[-count:] if type(block).__name__ != "Bottleneck"]
    return blocks[:count] + decoder
