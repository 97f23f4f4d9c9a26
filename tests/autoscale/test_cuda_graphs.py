"""The graphs that a card would get, traced on fake CUDA tensors."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.verdict.networks import Mixed, mixed_batch
from benchmarks.verdict.parity import ROUTES
from memfit.autoscale.device.hardware import GPU
from memfit.autoscale.estimate import CudaEstimator, estimator, fake_gpu
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.spec import spec_of
from memfit.models import FCHarDNet70, HarDNetUNet, UNet
from memfit.models.sleap_unet import SleapUNet
from memfit.models.vgsl import DEFAULT_SPEC, Spec, VGSLNetwork
from memfit.tasks.segmentation.loss_building import build_loss
from memfit.tasks.segmentation.settings import LossSettings
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_operators import LAYERS
from tests.metering import Metering
from tests.parity import assert_fully_split, cross_entropy, images, labels
from tests.replay import planned, replay

needs_fake_cuda = pytest.mark.skipif(
    not fake_gpu.is_possible(), reason="it needs a CUDA build of torch 2.11 or later, and no card"
)
pytestmark = needs_fake_cuda


def cuda_operators(model, loss_fn, inputs, targets, **options):
    """Each must have a rule and a workspace."""
    auto = CudaEstimator(model.float(), loss_fn, budget="80GB", micro_batch=2, **options)
    step = planned(auto, inputs.float(), targets)
    choice = step.choice
    assert_fully_split(choice.plan, 2)
    graph = choice.route.program.partition.graph
    assert all(value.device.type == "cuda" for value in graph.outputs)
    nodes = [node for node in graph.nodes if node.output.device.type == "cuda"]
    assert {n.name for n in nodes if spec_of(n).gpu_workspace is workspace.unknown} == set()
    return {node.name for node in nodes}


def squares(output, targets):
    return sum(maps.square().mean() for maps in torch.utils._pytree.tree_leaves(output))


MODELS = {
    "FC-HarDNet-70": lambda: FCHarDNet70(3),
    "HarDNet UNet": lambda: HarDNetUNet(3),
    "UNet": lambda: UNet(3, width=8, depth=2),
    "UNet, GroupNorm": lambda: UNet(3, width=8, depth=2, norm="group"),
    "UNet, InstanceNorm": lambda: UNet(3, width=8, depth=2, norm="instance"),
    "SLEAP's UNet": lambda: SleapUNet([(2, 2), (4, 4)], in_channels=3, width=4),
    "kraken's network": lambda: VGSLNetwork(Spec.parse(DEFAULT_SPEC), 4, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_our_models(name, precision):
    inputs = images(5, 3, 64, 128)
    found = cuda_operators(MODELS[name](), squares, inputs, None, precision=precision)
    assert "convolution_backward" in found


@pytest.mark.parametrize("name", ["cross_entropy", "focal", "bootstrapped", "dice"])
def test_our_losses(name):
    loss_fn = build_loss(LossSettings(name, class_weights=[1, 2, 3]), [1, 1, 1])
    assert cuda_operators(net(), loss_fn, *batch(), precision="fp16")


@pytest.mark.parametrize("name", [name for name in LAYERS if "cumulative" not in name])
def test_layers(name):
    """This also shows that the layers that the GPU tests take make no tensor on the host."""
    assert cuda_operators(net(*LAYERS[name]()), cross_entropy, *batch())


def test_dropout_is_fused_and_its_draw_is_counted():
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Dropout(0.2))
    data = torch.randn(64, 3, 64, 64), labels(64, (64, 64), 32)
    step = planned(CudaEstimator(model, cross_entropy, budget="min"), *data)
    choice = step.choice
    replay(step, meter := Metering(fake_gpu.DEVICE, GPU))
    predicted = GPU.allocator.live(choice.plan.peak_bytes - choice.resident - choice.context)
    assert meter.peak >= 9 * 64 * 32 * 64 * 64
    assert predicted == pytest.approx(meter.peak, rel=0.02)


def test_cudnns_batch_norm_is_what_a_direct_call_gets_and_is_taken_apart():
    def layer(x, m):
        y = torch.batch_norm(x, m.norm.weight, m.norm.bias, None, None, True, 0.1, 1e-5, True)
        assert "Cudnn" in y.grad_fn.name()
        return y

    found = cuda_operators(net(Apply(layer, norm=nn.BatchNorm2d(6))), cross_entropy, *batch())
    assert {name for name in found if "batch_norm" in name} == set()


class NoLstm(nn.Module):
    """cuDNN's cannot be replayed without a card."""

    def forward(self, x):
        return x, None


def replayable(**options):
    model = Mixed(**options)
    model.lstm = NoLstm()
    return model


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.overloadpacket.__name__, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kernel", "backend"),
    [
        ("flash", SDPBackend.FLASH_ATTENTION),
        ("efficient", SDPBackend.EFFICIENT_ATTENTION),
        ("cudnn", SDPBackend.CUDNN_ATTENTION),
    ],
)
def test_each_attention_kernel_gets_micro_batches(kernel, backend):
    name, data = f"_scaled_dot_product_{kernel}_attention", mixed_batch(torch.float32)
    model = replayable(masked=kernel != "flash")
    with sdpa_kernel(backend):
        assert name in cuda_operators(model, F.cross_entropy, *data, precision="bf16")
        auto = CudaEstimator(model, F.cross_entropy, budget="min", micro_batch=1, precision="bf16")
        step = planned(auto, *data)
    replay(step, watch := Calls())
    for wanted in (name, f"{name}_backward"):
        assert {len(args[0]) for called, args, _ in watch.calls if called == wanted} == {1}


def test_attention_inside_torchs_own_layers_is_seen_and_its_dropout_is_not_promised():
    layer, inputs = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), torch.randn(6, 9, 16)
    step = planned(CudaEstimator(layer, F.mse_loss, budget="min"), inputs, inputs)
    choice = step.choice
    partition = choice.route.program.partition
    whole = {node.name for node in partition.graph.nodes if node not in partition.splits}
    assert "_scaled_dot_product_efficient_attention" in whole
    assert "run on the whole batch" in choice.plan.notes[0]


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", ROUTES)
def test_the_verdicts_routes_would_be_taken_on_a_fast_card(name, precision, monkeypatch):
    rates = dict(flops_per_second=2e14, bytes_per_second=3e12, offload_bytes_per_second=5e10)
    monkeypatch.setattr(estimator, "GPU", replace(GPU, call_seconds=6e-6, **rates))
    route = ROUTES[name]
    options = {"budget": "80GB", "precision": precision} | route.options
    auto = CudaEstimator(route.build(), route.loss_fn, **options)
    inputs, targets = mixed_batch(torch.float32, **route.batch)
    plan = auto.prepare_predict(inputs) if route.predicts else auto.prepare(inputs, targets)
    assert route.was_taken(plan), plan


def test_the_program_never_makes_the_host_wait():
    data = mixed_batch(torch.float32)
    step = planned(CudaEstimator(replayable(), F.cross_entropy, budget="min"), *data)
    replay(step, watch := Calls())
    transfers = [
        (args[0].device.type, *args[2:])
        for name, args, kwargs in watch.calls
        if (name == "copy_" and args[0].device != args[1].device)
        or (name == "_to_copy" and kwargs.get("device") not in (None, args[0].device))
    ]
    assert set(transfers) == {("cuda", True)}
    assert "_local_scalar_dense" not in {name for name, _, _ in watch.calls}


def test_where_a_number_is_read_the_cpu_computes_it():
    def layer(x, m):
        return x * torch.tensor([2, 3], device=x.device).sum().item()

    auto = CudaEstimator(net(Apply(layer)), cross_entropy, budget="8GB", micro_batch=2)
    plan = auto.prepare(*batch())
    assert (plan.micro_batch, len(plan.notes)) == (2, 1)
    assert "with the CPU's operators" in plan.notes[0]


def test_torch_is_as_it_was_afterwards():
    before = torch.cuda.get_rng_state, torch.cuda._lazy_init, torch.autograd.grad
    model, x = Mixed(), torch.randn(1, 1, 4, 8, requires_grad=True)
    cuda_operators(model, F.cross_entropy, *mixed_batch(torch.float32))
    assert before == (torch.cuda.get_rng_state, torch.cuda._lazy_init, torch.autograd.grad)
    assert all(type(weight) is nn.Parameter for weight in model.parameters())
    assert "ForCpu" in F.scaled_dot_product_attention(x, x, x).grad_fn.name()
