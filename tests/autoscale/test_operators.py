"""Each splitting rule, and each way in which a layer can mislead a trace."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from memfit import Autoscaler
from memfit.autoscale.device.hardware import CPU
from memfit.models.vgsl import AxisLSTM
from tests.autoscale.small import Apply, batch, net
from tests.metering import Metering
from tests.parity import assert_fully_split, assert_parity, cross_entropy, images


def write_to_slices(x, m):
    x[:, :2] *= 3
    x[:, 4] = x[:, 5].detach() + 1
    x[..., 0] = 0
    return x


def write_under_a_view(x, m):
    view = x.flatten(2).transpose(1, 2)
    x.mul_(2)
    view.relu_()
    return x + view.transpose(1, 2).reshape(x.shape)


def fill_a_new_tensor(x, m):
    out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    out[:, 1:] = x[:, :-1]
    return out + torch.empty_like(x).fill_(2) + x.new_ones(x.shape)


def running_average(x, m):
    m.state.mul_(0.5).add_(x.detach().mean((0, 2, 3)).view(6, 1, 1))
    return x * m.state.clone()


def clamp_the_weight(x, m):
    with torch.no_grad():
        m.state.copy_(m.weight)
    m.state.data.clamp_(max=1)
    return x + m.state


def attention(x, m):
    heads = x.flatten(2).view(len(x), 2, 3, -1).transpose(2, 3).contiguous()
    count = heads.shape[2]
    bias = torch.linspace(0, 1, count, dtype=x.dtype, device=x.device).expand(count, count)
    out = F.scaled_dot_product_attention(heads, heads * 2, heads + 1, bias)
    return out.transpose(2, 3).reshape(x.shape)


def drop_path(x, m):
    return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.7)


def tokens(x, m):
    return m.block(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def squeeze_and_excite(x, m):
    return x * m.block(F.adaptive_avg_pool2d(x, 1).squeeze()).sigmoid()[..., None, None]


def resized(mode, **options):
    return lambda x, m: F.interpolate(
        F.interpolate(x, (13, 7), mode=mode, **options), x.shape[2:], mode=mode, **options
    )


def warp(x, m):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0]


FUNCTIONS = {
    "in-place LeakyReLU": lambda x, m: F.leaky_relu(x, 0.2, inplace=True),
    "in-place activations": lambda x, m: F.elu(
        F.silu(F.hardswish(x, True) + 1, True) - 1, inplace=True
    ),
    "activations": lambda x, m: (
        F.gelu(x) + F.mish(x) + F.softplus(x) + F.relu6(x) + F.logsigmoid(x)
    ),
    "in-place comparison": lambda x, m: x * x.detach().clone().gt_(0),
    "writes to slices": write_to_slices,
    "a slice of every sample": lambda x, m: torch.ops.aten.slice(x, 0, 0, len(x)),
    "a write under a view": write_under_a_view,
    "filling a new tensor": fill_a_new_tensor,
    "a running average": running_average,
    "writes to a buffer": clamp_the_weight,
    "reading the batch size": lambda x, m: x / len(x) + x.shape[0],
    "the sample's position": lambda x, m: x * torch.arange(len(x)).to(x).view(-1, 1, 1, 1),
    "a mean over the batch": lambda x, m: x - x.mean(0) + x.sum((0, 1), keepdim=True) / 30,
    "extremes over the batch": lambda x, m: x / x.abs().max() + x.amin((0, 2), keepdim=True),
    "norms over the batch": lambda x, m: x / x.norm() + x / x.norm(1, dim=0) + x.logsumexp(0),
    "per-sample reductions": lambda x, m: (
        x * x.std(1, keepdim=True) + x.max(1, True)[0] + x.var((2, 3), keepdim=True)
    ),
    "the batch axis moved": lambda x, m: (x.permute(1, 2, 0, 3).softmax(0) * 2).permute(2, 0, 1, 3),
    "the batch axis merged": lambda x, m: x.reshape(-1, x[0, 0].numel()).cumsum(1).view(x.shape),
    "chunks and stacks": lambda x, m: (
        torch.stack(x.chunk(2, 1)[::-1], 0).transpose(0, 1).flatten(1, 2)
    ),
    "unbind": lambda x, m: torch.stack(x.unbind(1)[::-1], 1),
    "flips and rolls": lambda x, m: x.flip(1, 3) + x.roll((1, 2), (2, 3)),
    "sorting": lambda x, m: x.sort(2)[0] + x.topk(2, 1)[0].repeat(1, 3, 1, 1),
    "index_select": lambda x, m: x.index_select(1, x.new_tensor([5, 4, 3, 3, 1, 0]).long()),
    "padding": lambda x, m: sum(
        F.pad(x, (1, 0, 0, 1), mode)[..., 1:, :-1] for mode in ("constant", "reflect", "replicate")
    ),
    "pooling": lambda x, m: (
        F.max_pool2d(x, 3, 1, 1) + F.avg_pool2d(x, 3, 1, 1) + F.adaptive_max_pool2d(x, 1)
    ),
    "adaptive pooling": lambda x, m: F.interpolate(F.adaptive_avg_pool2d(x, 3), x.shape[2:]),
    "unpooling": lambda x, m: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "pixel shuffle": lambda x, m: F.pixel_shuffle(F.pixel_unshuffle(x, 2).flip(1), 2),
    "folding": lambda x, m: F.fold(F.unfold(x, 3, padding=1).tanh(), x.shape[2:], 3, padding=1),
    "nearest": resized("nearest"),
    "bilinear": resized("bilinear", align_corners=True),
    "bicubic": resized("bicubic"),
    "grid_sample": warp,
    "matrix products": lambda x, m: (
        (x @ x.transpose(2, 3)).tanh() @ x
        + torch.einsum("bchw,bdhw->bcd", x, x).mean(2)[..., None, None]
    ),
    "attention": attention,
    "a custom autograd function": lambda x, m: Twice.apply(x),
    "dropout": lambda x, m: F.dropout(x, 0.3) + F.dropout2d(x, 0.3),
    "CUDA's dropout": lambda x, m: torch.native_dropout(x, 0.3, True)[0],
    "drop path": drop_path,
    "noise": lambda x, m: x + torch.randn_like(x) + torch.rand(x.shape, device=x.device),
    "an unused draw": lambda x, m: (torch.rand(3), F.dropout(x))[1],
}


def shared_twice(layer):
    return [layer, nn.Tanh(), layer]


def frozen(layer):
    return layer.requires_grad_(False)


LAYERS = {name: lambda f=function: [Apply(f)] for name, function in FUNCTIONS.items()} | {
    "spectral norm": lambda: [spectral_norm(nn.Conv2d(6, 6, 1))],
    "weight norm": lambda: [weight_norm(nn.Conv2d(6, 6, 1))],
    "cumulative BatchNorm": lambda: [nn.Tanh(), nn.BatchNorm2d(6, momentum=None)],
    "BatchNorm without affine": lambda: [nn.Tanh(), nn.BatchNorm2d(6, affine=False)],
    "BatchNorm without buffers": lambda: [nn.Tanh(), nn.BatchNorm2d(6, track_running_stats=False)],
    "BatchNorm in eval mode": lambda: [nn.Tanh(), nn.BatchNorm2d(6).eval()],
    "frozen BatchNorm": lambda: [nn.Tanh(), frozen(nn.BatchNorm2d(6))],
    "shared BatchNorm": lambda: shared_twice(nn.BatchNorm2d(6)),
    "LSTMs along both axes": lambda: [AxisLSTM(6, 3, True, False), AxisLSTM(6, 6, False, True)],
    "SyncBatchNorm in one process": lambda: [nn.Tanh(), nn.SyncBatchNorm(6)],
    "1-D BatchNorm": lambda: [
        nn.Flatten(2),
        nn.Conv1d(6, 6, 1),
        nn.BatchNorm1d(6),
        nn.Unflatten(2, (8, -1)),
    ],
    "3-D BatchNorm": lambda: [
        nn.Unflatten(3, (2, -1)),
        nn.Conv3d(6, 6, 3, 1, 1),
        nn.BatchNorm3d(6),
        nn.Flatten(3),
    ],
    "BatchNorm after global pooling": lambda: [
        Apply(squeeze_and_excite, block=nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)))
    ],
    "InstanceNorm": lambda: [nn.InstanceNorm2d(6, affine=True), nn.LeakyReLU(inplace=True)],
    "GroupNorm": lambda: [nn.GroupNorm(2, 6), nn.PReLU(6)],
    "LayerNorm and Linear": lambda: [
        Apply(tokens, block=nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.ReLU(inplace=True)))
    ],
    "tied weights": lambda: shared_twice(nn.Conv2d(6, 6, 1)),
    "frozen weights": lambda: [frozen(nn.Conv2d(6, 6, 1))],
    "transposed and grouped": lambda: [
        nn.ConvTranspose2d(6, 6, 2, 2),
        nn.Conv2d(6, 6, 3, 2, 2, 2, groups=6),
    ],
}


def skip_without_shapes(name):
    """Where torch cannot say what shapes an operator gives, the step must be exact, unsplit."""
    if name in ("weight norm", "_fft_r2c") and torch.__version__ < "2.11":
        layers = LAYERS[name]() if name in LAYERS else [Apply(ACROSS_SAMPLES[name])]
        plan = assert_parity(net(*layers), cross_entropy, *batch(), steps=2, micro_batch=2).plan
        if "needs real values" in "".join(plan.notes):
            pytest.skip(f"it is exact, but torch {torch.__version__} cannot trace it")


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "options", [{"micro_batch": 2}, {"micro_batch": 1, "budget": "min"}], ids=["kept", "min"]
)
@pytest.mark.usefixtures("device")
def test_is_split_and_exact(name, options):
    skip_without_shapes(name)
    # A batch as large as the channel count would hide a rule that follows the wrong axis.
    size = 5 if options["micro_batch"] == 2 else 6
    auto = assert_parity(net(*LAYERS[name]()), cross_entropy, *batch(size), steps=3, **options)
    assert_fully_split(auto.plan, options["micro_batch"])


ACROSS_SAMPLES = {
    "flip": lambda x, m: x + x.flip(0),
    "roll": lambda x, m: x * x.roll(1, 0),
    "_softmax": lambda x, m: x.softmax(0),
    "cumsum": lambda x, m: x.cumsum(0),
    "var": lambda x, m: x / x.var(0).add(1),
    "select": lambda x, m: x - x[0],
    "cat": lambda x, m: torch.cat([x, x * 2])[3:8],
    "index": lambda x, m: x + x[torch.randperm(len(x))],
    "reshape": lambda x, m: x.transpose(0, 1).reshape(x.shape),
    "mm": lambda x, m: x * (x.flatten(1) @ x.flatten(1).T).tanh().sum(1).view(-1, 1, 1, 1),
    "constant_pad_nd": lambda x, m: F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1)),
    "_fft_r2c": lambda x, m: torch.fft.irfft2(torch.fft.rfft2(x) ** 2),
}


@pytest.mark.parametrize("name", ACROSS_SAMPLES)
@pytest.mark.usefixtures("device")
def test_runs_whole_and_is_named(name):
    skip_without_shapes(name)
    model = net(Apply(ACROSS_SAMPLES[name]))
    plan = assert_parity(model, cross_entropy, *batch(), steps=2, micro_batch=2).plan
    assert f" {name} ({__file__}:" in plan.notes[0]


@pytest.mark.usefixtures("device")
def test_instance_norm_with_running_statistics():
    model = net(nn.InstanceNorm2d(6, affine=True, track_running_stats=True))
    plan = assert_parity(model, cross_entropy, *batch(), steps=3, micro_batch=2).plan
    assert plan.micro_batch == 2
    assert (model[2].running_var != 1).all()


def test_a_large_mean_costs_the_variance_no_digits():
    """In float32, E[x²] - E[x]² would be off by more than the variance itself."""
    inputs = (images(6, 2, 16, 16) + 1e4).float()
    model = nn.BatchNorm2d(2, momentum=1.0)
    Autoscaler(model, lambda output, _: output.square().mean(), micro_batch=4).backward(
        inputs, None
    )
    torch.testing.assert_close(
        model.running_var.double(), inputs.double().var((0, 2, 3)), rtol=1e-3, atol=0
    )


@pytest.mark.usefixtures("device")
def test_slices_of_the_batch_itself():
    model = nn.Sequential(Apply(lambda x, m: x), nn.Conv2d(6, 3, 1)).double()
    model[0].forward = lambda x: x[:, 1:7]
    inputs, targets = torch.randn(5, 8, 4, 4).double(), torch.randn(5, 2, 3, 4, 4).double()
    auto = assert_parity(
        model, lambda x, y: (x - y[:, 1]).square().mean(), inputs, targets, budget="min"
    )
    assert_fully_split(auto.plan, 1)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.usefixtures("device")
def test_a_deep_lstm_with_learnt_states_is_exact_in_chunks_of_rows(batch_first, monkeypatch):
    def recurrent(x, m):
        rows = x.permute(0, 2, 3, 1).flatten(0, 1)
        start = m.start.expand(2, len(rows), 6).contiguous()
        y, (_, c) = m.lstm(rows if batch_first else rows.transpose(0, 1), (start, start.tanh()))
        y = (y if batch_first else y.transpose(0, 1)) + c[1, :, None]
        return y.unflatten(0, (len(x), -1)).permute(0, 3, 1, 2)

    monkeypatch.setattr("memfit.autoscale.schedule.scheduler.widen_chunks", lambda *args: None)
    monkeypatch.setattr("memfit.autoscale.capture.recurrent._CHUNK_BYTES", 40_000)
    parts = dict(
        lstm=nn.LSTM(6, 6, 2, batch_first=batch_first), start=nn.Parameter(torch.rand(2, 1, 6))
    )
    auto = assert_parity(
        net(Apply(recurrent, **parts)), cross_entropy, *batch(), steps=2, micro_batch=2
    )
    assert_fully_split(auto.plan, 2)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.usefixtures("device")
def test_dropout_after_an_lstm_draws_the_plain_steps_mask(batch_first):
    def recurrent(x, m):
        rows = x.permute(0, 2, 3, 1).flatten(0, 1)
        y = F.dropout(m.lstm(rows if batch_first else rows.transpose(0, 1))[0])
        return (y if batch_first else y.transpose(0, 1)).reshape(x.shape)

    model = net(Apply(recurrent, lstm=nn.LSTM(6, 6, batch_first=batch_first)))
    assert_fully_split(assert_parity(model, cross_entropy, *batch(), micro_batch=2).plan, 2)


@pytest.mark.parametrize("options", [{"micro_batch": 2}, {"budget": "min", "checkpointing": False}])
@pytest.mark.usefixtures("device")
def test_a_piece_that_is_cut_along_an_inner_axis_is_laid_out_as_the_kernel_assumes(options):
    """LayerNorm's backward kernel ignores its statistics' strides."""

    def sequence_first(x, m):
        tokens = m.norm(x.flatten(2).permute(2, 0, 1).contiguous().flip(1))
        return tokens.permute(1, 2, 0).reshape(x.shape) * x

    model = net(Apply(sequence_first, norm=nn.LayerNorm(6)), nn.BatchNorm2d(6))
    assert_parity(model, cross_entropy, *batch(), **options)


@pytest.mark.slow
def test_an_lstm_takes_as_many_rows_at_once_as_the_budget_allows(monkeypatch):
    def rows_at_once(budget):
        auto = Autoscaler(model, F.mse_loss, budget=budget, checkpointing=True)
        plan, rows = auto.prepare(inputs, inputs), []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if func is torch.lstm and type(args[0]) is torch.Tensor:  # It is no shadow.
                    rows.append(len(args[0]))
                return func(*args, **(kwargs or {}))

        with Watch(), Metering(torch.device("cpu"), CPU) as meter:
            auto.backward(inputs, inputs)
        assert meter.peak < plan.peak_bytes <= plan.budget_bytes
        return max(rows), plan.peak_bytes

    monkeypatch.setattr("memfit.autoscale.capture.recurrent._CHUNK_BYTES", 2 * 10**6)
    model, inputs = AxisLSTM(8, 4, True, False).double(), images(1, 8, 200, 50)
    (fewest, least), (most, needed) = rows_at_once("min"), rows_at_once("1GB")
    assert fewest < rows_at_once((least + needed) // 2)[0] < most == 200


@pytest.mark.parametrize("options", [{"micro_batch": 2}, {"budget": "min", "checkpointing": False}])
@pytest.mark.usefixtures("device")
def test_pieces_keep_the_dtype_that_their_kernel_gave_them(options):
    """Torch's shape function says 16 bits for LayerNorm's float32 statistics."""
    model = net(*LAYERS["LayerNorm and Linear"]()).float()
    inputs, targets = batch(side=32)
    gradients = []
    for each in ({}, options):
        model.zero_grad()
        Autoscaler(model, cross_entropy, precision="fp16", **each).backward(inputs.float(), targets)
        gradients.append(model[2].block[0].weight.grad)
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()
