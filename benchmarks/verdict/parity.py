"""Every route against the plain step: loss, gradients, buffers and generators."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from benchmarks.verdict.checks import Check, NotApplicableError, Result, Setup
from benchmarks.verdict.networks import (
    CLASSES,
    IGNORED,
    Mixed,
    Specialised,
    Volumetric,
    mixed_batch,
)
from memfit import Autoscaler, plan_of, wrap
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.device.memory import synchronize
from memfit.autoscale.driver import plan_cache
from memfit.autoscale.passes.layout import Rewriter
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.random_state import state_of
from memfit.models import FCHarDNet70, UNet

_EXACT = 1e-9
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_ROUNDING = {"float32": 2.0**-10, "bf16": 2.0**-7, "fp16": 2.0**-10}
"""cuDNN computes float32 as TF32, which rounds as fp16 does."""
_MARGIN = 4
_LOSS_SCALE = 1024


def _on_labelled_pixels(logits: Tensor, masks: Tensor) -> Tensor:
    labelled = masks != IGNORED
    return F.cross_entropy(logits.movedim(1, -1)[labelled], masks[labelled])


@dataclass(frozen=True)
class Route:
    options: dict[str, Any]
    was_taken: Callable[[Plan], object]
    """Parity alone would also pass if everything fell back on the plain step."""
    build: Callable[[], nn.Module] = Mixed
    loss_fn: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    predicts: bool = False
    batch: dict[str, int] = field(default_factory=dict)
    wraps: bool = False
    """It goes through `wrap`, whose backward pass runs on autograd's thread for the GPU."""


def _is_split(plan: Plan) -> bool:
    return plan.micro_batch == 2 and not plan.notes


def _is_staged_in_part(plan: Plan) -> bool:
    return plan.micro_batch < plan.batch_size and "runs eagerly" in "".join(plan.notes)


_UNTRACEABLE = partial(Mixed, traceable=False)
_VOLUMES = {"side": 12, "rank": 3}
ROUTES = {
    "plain": Route({}, lambda plan: plan.relative_time is None and not plan.notes),
    "micro-batches": Route({"micro_batch": 2}, _is_split),
    "recompute": Route(
        {"budget": "min", "checkpointing": True, "offload": False},
        lambda plan: plan.recomputed and not plan.notes,
    ),
    "offload": Route(
        {"budget": "min", "checkpointing": False},
        lambda plan: plan.offloaded_bytes and not plan.notes,
    ),
    "a loss that runs eagerly": Route(
        {"micro_batch": 2}, _is_staged_in_part, loss_fn=_on_labelled_pixels
    ),
    "staged in part": Route({"micro_batch": 2}, _is_staged_in_part, _UNTRACEABLE),
    "staged in part, offload": Route(
        {"budget": "min", "micro_batch": 2},
        lambda plan: plan.offloaded_bytes and _is_staged_in_part(plan),
        _UNTRACEABLE,
    ),
    "split prediction": Route(
        {"budget": "min"}, lambda plan: plan.micro_batch < plan.batch_size, predicts=True
    ),
    "bands": Route(
        {"bands": 3, "budget": "min", "checkpointing": False},
        lambda plan: plan.bands == 3 and plan.offloaded_bytes,
    ),
    "prediction in bands": Route(
        {"bands": 3, "budget": "min"},
        lambda plan: plan.bands == 3 and not plan.notes,
        partial(UNet, CLASSES, width=8, depth=1, norm="group"),
        predicts=True,
        batch={"side": 64},
    ),
    "a GPU's own operators": Route({"micro_batch": 2}, _is_split, Specialised),
    "3-D with InstanceNorm": Route({"micro_batch": 2}, _is_split, Volumetric, batch=_VOLUMES),
    "3-D with InstanceNorm, in bands": Route(
        {"bands": 3, "budget": "min", "checkpointing": False},
        lambda plan: plan.bands == 3 and not plan.notes,
        Volumetric,
        batch=_VOLUMES,
    ),
}
_WRAPPED = {
    f"wrap, {name}": replace(ROUTES[name], wraps=True)
    for name in ("plain", "micro-batches", "offload", "staged in part", "bands")
}
_IN_CHANNELS_LAST = "bands", "3-D with InstanceNorm", "3-D with InstanceNorm, in bands"
_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}


def checks(setup: Setup) -> dict[str, Check]:
    found: dict[str, Check] = {}
    for precision in ("float64", *_ROUNDING):
        found |= {
            f"{name}, {precision}": partial(_route, name, precision) for name in ROUTES | _WRAPPED
        }
        found |= {
            f"{name}, channels-last, {precision}": partial(_in_channels_last, name, precision)
            for name in _IN_CHANNELS_LAST
        }
        found[f"accumulation is caught, {precision}"] = partial(_control, precision)
    found |= {f"{name} attention, fp16": partial(_attention, name) for name in _KERNELS}
    return found | {
        "a deep network's smallest plan, float64": _deep_network,
        "cudnn.benchmark, fp16": _with_searched_kernels,
        "the GPU as the default device, float32": _as_default_device,
        "wrap under DDP, float32": _under_ddp,
        "a hook's non-blocking copy, float32": _non_blocking_copy,
    }


def _route(name: str, precision: str, setup: Setup) -> Result:
    return compare((ROUTES | _WRAPPED)[name], precision, setup)


def _in_channels_last(name: str, precision: str, setup: Setup) -> Result:
    """The layout is forced, whether or not it is the faster one on this device."""
    if not setup.is_gpu:
        raise NotApplicableError("a CPU's layouts are fixed, and the other routes take them")

    def both(hardware: Hardware, device: torch.device) -> Hardware:
        return replace(hardware, channels_last_ranks=(2, 3))

    with (
        mock.patch.object(plan_cache, "with_sound_layouts", both),
        mock.patch.object(Rewriter, "pays", return_value=True),
    ):
        return compare(ROUTES[name], precision, setup)


def _control(precision: str, setup: Setup) -> Result:
    """The same comparison must tell plain accumulation from the step."""
    figures = compare(ROUTES["plain"], precision, setup, accumulating=True).figures
    summary = f"off by {figures['error']:.1e}, where {figures['tolerance']:.1e} is allowed"
    caught = figures["error"] > figures["tolerance"]
    return Result.judged(summary, figures, [] if caught else ["the tolerance is too wide"])


def _attention(name: str, setup: Setup) -> Result:
    kernel = _KERNELS[name]
    build = partial(Mixed, masked=kernel != SDPBackend.FLASH_ATTENTION)
    with sdpa_kernel(kernel):
        try:
            with warnings.catch_warnings(action="ignore"):
                _Plain(Route({}, bool, build), "fp16", setup).step(0)
            x = torch.ones(1, 1, 8, 16, dtype=torch.float16, device=setup.device).requires_grad_()
            if "ScaledDotProduct" not in F.scaled_dot_product_attention(x, x, x).grad_fn.name():
                raise RuntimeError("No available kernel")  # This device ignores the choice.
        except RuntimeError as error:
            if not any(words in str(error) for words in ("No available kernel", "No viable")):
                raise
            raise NotApplicableError("torch has no such kernel for this device") from None
        return compare(replace(ROUTES["offload"], build=build), "fp16", setup)


def _deep_network(setup: Setup) -> Result:
    """Its pieces are large enough for a copy to be overtaken by the work, if streams let it."""
    build = partial(UNet, CLASSES, width=4) if setup.small else partial(FCHarDNet70, CLASSES)
    route = Route({"budget": "min"}, ROUTES["offload"].was_taken, build)
    return compare(replace(route, batch={"side": 64 if setup.small else 384}), "float64", setup)


def _with_searched_kernels(setup: Setup) -> Result:
    if not setup.device.startswith("cuda"):
        raise NotApplicableError("only CUDA has cuDNN")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        return compare(ROUTES["3-D with InstanceNorm, in bands"], "fp16", setup)


def _as_default_device(setup: Setup) -> Result:
    return compare(ROUTES["offload"], "float32", setup, around=partial(torch.device, setup.device))


def _under_ddp(setup: Setup) -> Result:
    """One process is enough for DDP to use its buckets, its hooks and its stream."""
    kind = torch.device(setup.device).type
    backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
    if not dist.is_backend_available(backend):
        raise NotApplicableError(f"this torch lacks {backend}")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        return compare(_WRAPPED["wrap, offload"], "float32", setup, outer=DistributedDataParallel)
    finally:
        dist.destroy_process_group()


def _non_blocking_copy(setup: Setup) -> Result:
    """The hook waits for its copy, as it should, and then reads it."""
    plain, sums = _Plain(ROUTES["plain"], "float32", setup), []

    def hook(module: nn.Module, inputs: Any, output: Tensor) -> None:
        on_host = output.detach().to("cpu", non_blocking=True)
        synchronize(plain.device)
        sums.append(float(on_host.square().sum()))

    plain.model.encoder[0][1].register_forward_hook(hook)
    plain.step(0)
    Autoscaler(plain.twin(), F.cross_entropy, micro_batch=2).backward(*plain.batch)
    error = abs(sums[1] / sums[0] - 1)
    faults = [] if error < _ROUNDING["float32"] else ["the hook read other values"]
    return Result.judged(f"off by {error:.1e}", {"error": error}, faults)


class _Plain:
    """Takes the step as people write it."""

    def __init__(self, route: Route, precision: str, setup: Setup) -> None:
        setup.require(precision)
        dtype = torch.float64 if precision == "float64" else torch.float32
        self._route, self._autocast = route, _AUTOCAST.get(precision)
        self.device = torch.device(setup.device)
        torch.manual_seed(0)
        self.model = route.build().to(self.device, dtype).train(not route.predicts)
        self.batch = mixed_batch(dtype, **route.batch)

    def twin(self) -> nn.Module:
        return copy.deepcopy(self.model).to(self.device)  # This also compacts an LSTM's weights.

    def step(self, seed: int, noise: float = 0.0) -> dict[str, Tensor]:
        """With `noise`, the images differ by so much, as if they had been rounded otherwise."""
        model, (images, masks) = self.twin(), self.batch
        images = images * (1 + noise * torch.randn_like(images))
        torch.manual_seed(seed)
        return _state(self.run(model, images, masks), model)

    def run(self, model: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
        cast = torch.autocast(self.device.type, self._autocast) if self._autocast else nullcontext()
        with cast, torch.set_grad_enabled(not self._route.predicts):
            output = model(images.to(self.device))
        if self._route.predicts:
            return output
        loss = self._route.loss_fn(output.to(images.dtype), masks.to(self.device))
        (loss * _LOSS_SCALE).backward()
        for weight in model.parameters():
            weight.grad /= _LOSS_SCALE
        return loss


def _state(result: Tensor, model: nn.Module) -> dict[str, Tensor]:
    state = {"the result": result, **dict(model.named_buffers())}
    state |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: tensor.detach().cpu().double().clone() for name, tensor in state.items()}


def _generators(device: torch.device) -> list[list[int]]:
    return [state_of(each).tolist() for each in (torch.device("cpu"), device)]


def _largest_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[float, str]:
    """Each tensor's is relative to its own size, unless that is no more than rounding."""
    if actual.keys() != expected.keys():
        return torch.inf, min(actual.keys() ^ expected.keys())
    errors = {
        name: (actual[name] - wanted).norm() / wanted.norm().clamp(min=1e-4)
        for name, wanted in expected.items()
    }
    return max((float(error.nan_to_num(torch.inf)), name) for name, error in errors.items())


def compare(
    route: Route,
    precision: str,
    setup: Setup,
    accumulating: bool = False,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    outer: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> Result:
    """Take two steps, so that the second runs a plan that is cached.

    Args:
        around: Makes a context for each of memfit's steps.
        outer: Puts a wrapped model inside another module.
    """
    plain = _Plain(route, precision, setup)
    model, faults, errors = plain.twin(), [], []
    if accumulating:
        forward = model.forward
        model.forward = lambda images: torch.cat([forward(part) for part in images.split(2)])
    cast = precision if precision in _AUTOCAST else None
    if route.wraps:
        step = partial(plain.run, outer(wrap(model, **route.options)))
    else:
        auto = Autoscaler(model, route.loss_fn, precision=cast, **route.options)
        step = (lambda images, masks: auto.predict(images)) if route.predicts else auto.backward
    batch = setup.loaded(plain.batch)
    for seed in (1, 2):
        expected = plain.step(seed)
        generators = _generators(plain.device)
        model.load_state_dict(plain.model.state_dict())
        model.zero_grad()
        torch.manual_seed(seed)
        with around():
            result = step(*batch)
        errors.append(_largest_error(_state(result, model), expected))
        if generators != _generators(plain.device):
            faults.append(f"the generators end elsewhere in step {seed}")

    tolerance = _EXACT
    if precision in _ROUNDING:  # What rounding does to the plain step itself, on this device.
        tolerance = _MARGIN * _largest_error(plain.step(seed, _ROUNDING[precision]), expected)[0]
    error, where = max(errors)
    plan = plan_of(model) if route.wraps else auto.predict_plan or auto.plan
    if not error <= tolerance < 1:
        faults.append(f"{where} differs")
    if not route.was_taken(plan):
        faults.append(f"another route was taken: {'; '.join([plan.means, *plan.notes])}")
    figures = {"error": error, "where": where, "tolerance": tolerance, "plan": plan.as_dict()}
    return Result.judged(f"off by {error:.1e}, where {tolerance:.1e} is allowed", figures, faults)
