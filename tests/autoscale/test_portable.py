"""Layers for which a GPU picks other operators than the CPU are split all the same."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torchgen
from torch import nn
from torch.nn import functional as F
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.verdict.networks import Mixed, Volumetric, mixed_batch
from memfit import Autoscaler, plan_of, wrap
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.estimate import CudaEstimator, fake_gpu
from memfit.autoscale.ops import batch_norm
from memfit.autoscale.ops.portable import portable_form
from tests.autoscale.small import Apply, batch, net
from tests.parity import (
    assert_fully_split,
    assert_parity,
    assert_same,
    cross_entropy,
    plain_step,
    state_of,
)

aten = torch.ops.aten


def on_pixels(part, pick=lambda result: result):
    def layer(x, m):
        pixels = x.permute(0, 2, 3, 1)
        return pick(m.part(pixels.flatten(0, 2))).view(pixels.shape).permute(0, 3, 1, 2)

    return Apply(layer, part=part)


def warp(x, m):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=True)


SPECIAL = {
    "RMSNorm": lambda: on_pixels(nn.RMSNorm(6)),
    "grid_sample": lambda: Apply(warp),
    "GRUCell": lambda: on_pixels(nn.GRUCell(6, 6)),
    "GRUCell without a bias": lambda: on_pixels(nn.GRUCell(6, 6, bias=False)),
    "LSTMCell": lambda: on_pixels(nn.LSTMCell(6, 6), lambda states: states[0] * states[1]),
    "LSTMCell's memory": lambda: on_pixels(nn.LSTMCell(6, 6, bias=False), lambda states: states[1]),
    "a map of one pixel": lambda: Apply(
        lambda x, m: x * m.norm(x.mean((2, 3), keepdim=True)), norm=nn.BatchNorm2d(6)
    ),
}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", SPECIAL)
def test_a_layer_is_split_and_exact(name):
    auto = assert_parity(net(SPECIAL[name]()), cross_entropy, *batch(), steps=2, micro_batch=2)
    assert_fully_split(auto.plan, 2)


@pytest.mark.skipif(not fake_gpu.is_possible(), reason="this torch cannot trace on a fake GPU")
@pytest.mark.parametrize("name", SPECIAL)
def test_cudas_plan_for_it_is_split_as_the_cpus_is(name):
    model, (inputs, masks) = net(SPECIAL[name]()).float(), batch(32)
    for kind in (Autoscaler, CudaEstimator):
        auto = kind(model, cross_entropy, budget="8GB", micro_batch=1)
        assert_fully_split(auto.prepare(inputs.float(), masks), 1)


def linear_backward(x, grad, weight, wanted):
    of_weight = torch.einsum("...o,...i->oi", grad, x)
    return grad @ weight, of_weight, grad.flatten(0, -2).sum(0) if wanted[2] else None


def max_pool2d_backward(grad, x, *geometry):
    places = aten.max_pool2d_with_indices(x, *geometry)[1].flatten(2)
    return x.new_zeros(x.shape).flatten(2).scatter_add(2, places, grad.flatten(2)).view(x.shape)


def rms_norm(x, shape, weight, eps):
    inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * inverse * weight, inverse


def rms_norm_backward(grad, x, shape, inverse, weight, wanted):
    normalised, scaled = x * inverse, grad * weight
    of_x = inverse * (scaled - normalised * (scaled * normalised).mean(-1, keepdim=True))
    return of_x, (grad * normalised).flatten(0, -2).sum(0)


def miopen_batch_norm_backward(x, grad, weight, mean, var, saved_mean, invstd, eps):
    statistics = mean, var, saved_mean, invstd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def miopen(x, m):
    affine, running = (m.norm.weight, m.norm.bias), (m.norm.running_mean, m.norm.running_var)
    return aten.miopen_batch_norm(x.tanh(), *affine, *running, True, 0.3, 1e-3)[0]


KERNELS = {
    "linear": (
        lambda: Apply(lambda x, m: m.part(x.movedim(1, -1)).movedim(-1, 1), part=nn.Linear(6, 6)),
        {"linear": lambda x, w, b=None: x @ w.T + b, "linear_backward": linear_backward},
    ),
    "max_pool2d": (
        lambda: nn.MaxPool2d(3, 1, 1),
        {
            "max_pool2d": lambda *args: aten.max_pool2d_with_indices(*args)[0],
            "max_pool2d_backward": max_pool2d_backward,
        },
    ),
    "cuDNN's grid_sample": (
        lambda: Apply(lambda x, m: aten.cudnn_grid_sampler(x, x[:, :2].movedim(1, -1).tanh())),
        {
            "cudnn_grid_sampler": lambda x, grid: F.grid_sample(x, grid, align_corners=True),
            "cudnn_grid_sampler_backward": lambda x, grid, grad: aten.grid_sampler_2d_backward(
                grad, x, grid, 0, 0, True, [True, True]
            ),
        },
    ),
    "MIOpen's BatchNorm": (
        lambda: Apply(miopen, norm=nn.BatchNorm2d(6)),
        {
            "miopen_batch_norm": torch.native_batch_norm,
            "miopen_batch_norm_backward": miopen_batch_norm_backward,
        },
    ),
    "RMSNorm": (
        lambda: on_pixels(nn.RMSNorm(6, eps=1e-5)),
        {"_fused_rms_norm": rms_norm, "_fused_rms_norm_backward": rms_norm_backward},
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_vendors_own_operator_is_split_and_exact(name):
    """Once the CPU has a kernel for it, torch treats it as on that vendor's GPUs."""
    build, kernels = KERNELS[name]
    if not all(hasattr(aten, kernel) for kernel in kernels):
        pytest.skip(f"torch {torch.__version__} has no such operator")
    layer, (inputs, masks) = build(), batch()
    for kernel in kernels:  # Its answer must be that for a CPU without the kernel.
        portable_form(getattr(aten, kernel).default)
    with private.kernels_overridden("CPU", **kernels):
        model = net(layer)
        with Called() as called:
            model(inputs).sum().backward()
        model.zero_grad()
        assert kernels.keys() <= {op.overloadpacket.__name__ for op in called.operators}
        auto = assert_parity(model, cross_entropy, inputs, masks, steps=2, micro_batch=2)
    assert_fully_split(auto.plan, 2)


class Called(TorchDispatchMode):
    def __init__(self, kind="cpu"):
        super().__init__()
        self.kind, self.operators = kind, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        leaves = private.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if type(leaf) in (torch.Tensor, nn.Parameter)]
        if op.namespace == "aten" and any(t.device.type == self.kind for t in tensors):
            self.operators.add(op)
        return op(*args, **(kwargs or {}))


class Synchronised(nn.BatchNorm2d):
    """SyncBatchNorm's own code for several processes, in a group of one."""

    def forward(self, x):
        state = self.weight, self.bias, self.running_mean, self.running_var
        return SyncBatchNorm.apply(x, *state, 1e-3, 0.3, torch.distributed.group.WORLD, 1)


@pytest.fixture
def group(gpu):
    dist = torch.distributed
    backend = dist.Backend.default_device_backend_map.get(gpu.type, "gloo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("options", [{"micro_batch": 2}, {"bands": 3}], ids=str)
def test_sync_batch_norm_is_split_under_wrap(options, affine):
    states = []
    for prepare in (lambda model: model, lambda model: wrap(model, **options)):
        torch.manual_seed(0)
        model = prepare(net(nn.Tanh(), Synchronised(6, affine=affine), nn.Tanh()))
        for seed in range(2):
            loss = plain_step(model, cross_entropy, *batch(seed=seed))
        states.append(state_of(loss, model))
    assert_same(states[1], states[0])
    assert plan_of(model).notes == ()
    assert plan_of(model).micro_batch == 2 or plan_of(model).bands == 3


def backends_by_operator():
    """From torch's own list of its kernels. An operator without a line there is composite."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {text.partition("(")[0]: text for text in path.read_text().split("\n- func: ")[1:]}

    def backends(name):
        text = re.sub("#.*", "", entries.get(name, ""))
        found = set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^    ([\w, ]+):", text))))
        if delegate := re.search(r"structured_delegate: (\S+)", text):
            found |= backends(delegate[1])
        return found | ({"CPU", "CUDA"} if "ufunc_inner_loop" in text else set())

    return backends


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_runtime_calls_only_what_each_kind_of_gpu_has(precision, sim, monkeypatch):
    """The simulated GPU lacks what memfit asks torch about before it calls it."""
    for module in (private, batch_norm):
        monkeypatch.setattr(module, "has_kernel", lambda name, device: False)
    backends, plain, staged = backends_by_operator(), Called("sim"), Called("sim")
    for build, shape in ((Mixed, {}), (Volumetric, {"side": 12, "rank": 3})):
        model, (images, masks) = build().to(sim), mixed_batch(torch.float32, **shape)
        with plain, torch.autocast("sim", torch.float16) if precision else nullcontext():
            F.cross_entropy(model(images.to(sim)), masks.to(sim)).backward()
        for options in ({"micro_batch": 2}, {"bands": 3, "budget": "min"}):
            with staged:
                auto = Autoscaler(model, F.cross_entropy, precision=precision, **options)
                auto.backward(images, masks)
    names = [op.name().removeprefix("aten::") for op in staged.operators - plain.operators]
    assert len(names) > 20
    # An older torch lists only some of its kernels for the others there.
    for kind in ("CUDA", "MPS", "XPU") if torch.__version__ >= "2.14" else ("CUDA",):
        lacking = [
            name
            for name in names
            if backends(name) and not any(b == kind or "Composite" in b for b in backends(name))
        ]
        assert sorted(lacking) == [], kind
