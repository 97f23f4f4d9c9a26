"""Steps that are cut inside a sample."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler, BudgetError
from memfit.autoscale.device.hardware import CPU
from memfit.autoscale.schedule.search import Search
from memfit.models import FCHarDNet70, UNet
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.loss_building import build_loss
from memfit.tasks.segmentation.settings import LossSettings
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_operators import LAYERS
from tests.metering import Metering
from tests.parity import assert_parity, assert_same, cross_entropy, images, labels, placed

CHANNELS = 4
MODES = "zeros", "reflect", "replicate", "circular"


class Lambda(nn.Module):
    def __init__(self, function, *args, **kwargs):
        super().__init__()
        self.call = function, args, kwargs

    def forward(self, x):
        function, args, kwargs = self.call
        return function(x, *args, **kwargs)

    def extra_repr(self):
        return repr(self.call)


def of_rank(name, rank):
    return getattr(nn, f"{name}{rank}d")


def excited(x):
    return x * x.mean(list(range(2, x.ndim)), keepdim=True).sigmoid()


def layer_norm(x):
    return F.layer_norm(x.movedim(1, -1), [CHANNELS]).movedim(-1, 1)


def cropped(x, start, stop):
    return x[:, :, start : x.shape[2] - stop]


@st.composite
def layers(draw, rank):
    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    def flag():
        return draw(st.booleans())

    def convolution():
        geometry = per_axis(1, 5), per_axis(1, 3), per_axis(0, 3), per_axis(1, 3)
        mode, groups = draw(st.sampled_from(MODES)), draw(st.sampled_from([1, 2, CHANNELS]))
        return of_rank("Conv", rank)(CHANNELS, CHANNELS, *geometry, groups, flag(), mode)

    def transposed():
        stride = per_axis(1, 3)
        extra = tuple(draw(st.integers(0, step - 1)) for step in stride)
        geometry = per_axis(1, 4), stride, per_axis(0, 2), extra
        return of_rank("ConvTranspose", rank)(
            CHANNELS, CHANNELS, *geometry, 2, flag(), per_axis(1, 2)
        )

    def pool():
        kernel = per_axis(1, 4)
        geometry = kernel, per_axis(1, 3), tuple(draw(st.integers(0, k // 2)) for k in kernel)
        if flag():
            return of_rank("MaxPool", rank)(*geometry, per_axis(1, 2), ceil_mode=flag())
        divisor = [draw(st.sampled_from([None, 5]))] if rank > 1 else []
        return of_rank("AvgPool", rank)(*geometry, flag(), flag(), *divisor)

    def resize():
        smooth = ["linear", "bilinear", "trilinear"][rank - 1]
        mode = draw(st.sampled_from(["nearest", "nearest-exact", "area", smooth, smooth]))
        options = {"align_corners": flag()} if mode == smooth else {}
        if mode == "bilinear":
            mode = draw(st.sampled_from(["bilinear", "bicubic"]))
            options["antialias"] = mode == "bilinear" and flag()
        if flag():
            return Lambda(F.interpolate, per_axis(3, 30 // rank), mode=mode, **options)
        factor = draw(st.sampled_from([0.5, 0.7, 1.5, 2, 2.6]))
        return Lambda(F.interpolate, scale_factor=factor, mode=mode, **options)

    def padding():
        mode = draw(st.sampled_from(["constant", *MODES[1:]]))
        low, value = (-1, 0.5) if mode == "constant" else (0, None)
        return Lambda(F.pad, per_axis(low, 3) + per_axis(low, 3), mode, value)

    def normalisation():
        return draw(
            st.sampled_from(
                [
                    lambda: of_rank("BatchNorm", rank)(CHANNELS),
                    lambda: of_rank("InstanceNorm", rank)(CHANNELS, affine=True),
                    lambda: nn.GroupNorm(2, CHANNELS),
                    lambda: Lambda(layer_norm),
                    lambda: Lambda(excited),
                ]
            )
        )()

    def crop():
        return Lambda(cropped, draw(st.integers(0, 3)), draw(st.integers(0, 3)))

    kinds = convolution, convolution, transposed, pool, resize, padding, normalisation, crop
    torch.manual_seed(0)
    return nn.Sequential(draw(st.sampled_from(kinds))(), nn.Tanh())


PLANS = [
    {"checkpointing": False},
    {"checkpointing": True},
    {"budget": "min", "offload": False},
    {"budget": "min", "checkpointing": False},
    {"micro_batch": 2},
]


def weighted_squares(output, targets):
    weights = torch.arange(output[0].numel(), device=output.device).to(output.dtype)
    return (output.square() * weights.view(output.shape[1:]).cos()).mean()


@pytest.mark.slow
@pytest.mark.usefixtures("device")
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), rank=st.sampled_from([1, 2, 2, 3]), bands=st.integers(2, 13))
def test_random_geometry(data, rank, bands):
    middle = data.draw(st.lists(layers(rank), min_size=1, max_size=4))
    model = nn.Sequential(of_rank("Conv", rank)(2, CHANNELS, 1), *middle)
    model = placed(model.double())
    size = data.draw(st.integers(9, 31)), *[data.draw(st.integers(5, 8)) for _ in range(rank - 1)]
    inputs = images(data.draw(st.integers(1, 3)), 2, *size)
    try:
        output = copy.deepcopy(model)(inputs)
    except (RuntimeError, ValueError):
        assume(False)  # Torch refuses this geometry.
    assume(0 < output.numel() < 10**5 and output.isfinite().all())
    options = data.draw(st.sampled_from(PLANS))
    auto = assert_parity(model, weighted_squares, inputs, None, bands=bands, **options)
    assert auto.plan.bands == bands
    assert_same({"output": auto.predict(inputs)}, {"output": model.eval()(inputs)})


WITH_RULES = {
    **{mode: lambda m=mode: nn.Conv2d(6, 6, 5, padding=2, padding_mode=m) for mode in MODES},
    "strided and transposed": lambda: nn.Sequential(
        nn.Conv2d(6, 6, 3, 2, 1), nn.ConvTranspose2d(6, 6, 4, 2, 1)
    ),
    "pools and resizes": lambda: nn.Sequential(
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        nn.AvgPool2d(2),
        nn.Upsample(scale_factor=2),
    ),
    "a pyramid pool": lambda: Apply(
        lambda x, m: x + F.interpolate(F.adaptive_avg_pool2d(x, 3), x.shape[2:], mode="bilinear")
    ),
    "pixel shuffle": lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.Tanh(), nn.PixelShuffle(2)),
    "a crop": lambda: nn.Sequential(nn.ZeroPad2d(2), Lambda(lambda x: x[..., 1:-3, 3:-1])),
    "InstanceNorm": lambda: nn.InstanceNorm2d(6, affine=True),
    "GroupNorm": lambda: nn.GroupNorm(2, 6),
    "LayerNorm and Linear": lambda: Apply(
        lambda x, m: m.inner(x.movedim(1, -1)).movedim(-1, 1),
        inner=nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)),
    ),
    "squeeze-and-excite": lambda: Apply(
        lambda x, m: x * m.inner(F.adaptive_avg_pool2d(x, 1)).sigmoid(), inner=nn.Conv2d(6, 6, 1)
    ),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.2), nn.Dropout2d(0.2)),
}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", WITH_RULES)
@pytest.mark.usefixtures("device")
def test_no_map_exists_whole(name, size):
    plan = assert_parity(net(WITH_RULES[name]()), cross_entropy, *batch(size, 20), bands=3).plan
    assert (plan.bands, plan.notes) == (3, ())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(9, 7), (31, 20), (3, 5), (9, 1)], ids=str)
def test_an_antialiased_resize(size, layout):
    """Torch's own result is wrong at a width of one, where only its own kernel can repeat it."""
    resize = Lambda(F.interpolate, size, mode="bilinear", antialias=True)
    model = nn.Sequential(nn.Conv2d(2, CHANNELS, 1), resize).double().to(memory_format=layout)
    plan = assert_parity(model, weighted_squares, images(2, 2, 24, 12), None, bands=3).plan
    assert (plan.bands, bool(plan.notes)) == (3, size[1] == 1)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("device")
def test_any_layer_is_exact(name):
    assert assert_parity(net(*LAYERS[name]()), cross_entropy, *batch(), bands=3).plan.bands == 3


@pytest.mark.parametrize("name", ["cross_entropy", "focal", "dice", "bootstrapped"])
@pytest.mark.usefixtures("device")
def test_our_losses(name):
    loss_fn = build_loss(LossSettings(name, class_weights=[1, 2, 3]), [1, 1, 1]).double()
    inputs, masks = batch(2, 22)
    plan = assert_parity(net(), loss_fn, inputs, masks.where(masks < 3, IGNORE), bands=5).plan
    assert plan.bands == 5
    assert ("topk" in plan.notes[0]) if name == "bootstrapped" else plan.notes == ()


@pytest.mark.usefixtures("device")
def test_what_has_no_rule_runs_whole_and_is_named():
    model = net(Apply(lambda x, m: x.cumsum(2)))
    plan = assert_parity(model, cross_entropy, *batch(1, 22), bands=4).plan
    assert "cumsum" in plan.notes[0]
    assert "up to 4 bands" in str(plan)


@pytest.mark.usefixtures("device")
def test_monais_volumes_with_deep_supervision():
    monai = pytest.importorskip("monai")
    strides, dice = [1, 2, (1, 2, 2)], monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    model = monai.networks.nets.DynUNet(
        3, 1, 3, [3] * 3, strides, strides[1:], [4] * 3, deep_supervision=True, res_block=True
    )

    def loss_fn(heads, masks):
        return sum(dice(head, masks) for head in heads.unbind(1))

    masks = labels(2, (1, 18, 8, 8), 3) % 3
    plan = assert_parity(model.double(), loss_fn, images(2, 1, 18, 8, 8), masks, bands=4).plan
    assert (plan.bands, plan.notes) == (4, ())


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_budget_below_one_sample_gets_bands_and_holds(norm, offload):
    model = UNet(3, width=4, depth=2, norm=norm).double()
    data = images(1, 3, 192, 96), labels(1, (192, 96), 3)
    whole = Autoscaler(model, cross_entropy, budget="min", bands=1).prepare(*data)
    budget = int(whole.peak_bytes * 0.9)
    with pytest.raises(BudgetError, match="held back by bands=1"):
        Autoscaler(model, cross_entropy, budget=budget, bands=1).prepare(*data)
    auto = assert_parity(model, cross_entropy, *data, budget=budget, offload=offload)
    with Metering(torch.device("cpu"), CPU) as meter:
        auto.backward(*data)
    assert auto.plan.bands > 1
    assert meter.peak <= auto.plan.peak_bytes <= budget


def test_the_peak_counts_the_kernels_of_convolutions_that_run_in_bands(monkeypatch):
    def peak(kernel_bytes, **options):
        hardware = replace(CPU, banded_convolution_bytes=kernel_bytes)
        monkeypatch.setattr("memfit.autoscale.state.step.CPU", hardware)
        auto = Autoscaler(net(), cross_entropy, checkpointing=False, offload=False, **options)
        return auto.prepare(*batch(2, 32)).peak_bytes

    assert peak(10**6, micro_batch=1) == peak(0, micro_batch=1)
    runs = 3 + 3 + 2  # Forward, for the weights, and for the inputs other than the images.
    extra = peak(10**6, bands=4) - peak(0, bands=4)
    assert extra == pytest.approx(runs * 10**6 * CPU.allocator.factor)


def test_a_search_that_narrowly_misses_is_restarted_before_the_smallest_plan_is_tried(monkeypatch):
    model = UNet(3, width=4, depth=2).double()
    data = images(1, 3, 192, 96), labels(1, (192, 96), 3)
    budget = int(Autoscaler(model, cross_entropy, budget="min", bands=1).prepare(*data).peak_bytes)
    fit = Search.fit

    def missing_at_first(search, limit, first_round=0):
        fit(search, limit if first_round else 1.15 * limit, first_round)
        return search.schedule.peak <= limit

    monkeypatch.setattr(Search, "fit", missing_at_first)
    monkeypatch.setattr(Search, "shrink", lambda search: pytest.fail("it fell back"))
    auto = assert_parity(model, cross_entropy, *data, budget=int(0.9 * budget), offload=False)
    assert auto.plan.bands > 1
    assert auto.plan.peak_bytes <= 0.9 * budget


@pytest.mark.slow
def test_with_offload_the_peak_does_not_follow_the_height():
    def plan(height):
        data = torch.empty(1, 3, height, 256), torch.zeros(1, height, 256, dtype=torch.int64)
        return Autoscaler(UNet(3, width=8, depth=2), cross_entropy, budget="30MB").prepare(*data)

    assert plan(8192).plain_peak_bytes > 50 * plan(8192).peak_bytes
    assert plan(8192).bands > 4 * plan(512).bands


@pytest.mark.slow
def test_a_deep_network_in_float32_and_under_autocast():
    def gradient(dtype=torch.float32, **options):
        torch.manual_seed(0)
        model = FCHarDNet70(3).to(dtype).eval()
        inputs, masks = images(1, 3, 160, 96).to(dtype), labels(1, (160, 96), 3)
        Autoscaler(model, cross_entropy, **options).backward(inputs, masks)
        return torch.cat([weight.grad.flatten().double() for weight in model.parameters()])

    def error(**options):
        return (gradient(**options) - exact).norm() / exact.norm()

    exact = gradient(torch.float64)
    assert error(bands=7) < 1e-4
    assert error(bands=7, precision="bf16") < 2 * error(precision="bf16") < 0.2


@pytest.mark.parametrize("bands", [0, 2.0, True])
def test_a_number_of_bands_that_is_none_is_refused(bands):
    with pytest.raises(ValueError, match="bands must be a whole number from 1 up"):
        Autoscaler(net(), cross_entropy, bands=bands)


@pytest.mark.parametrize("stride", [1, 2])
def test_thin_bands_of_a_volume_are_not_unfolded(stride):
    """torch's own choice for so few rows would take 27 times their memory."""
    layers = nn.Conv3d(4, 8, 3, 1, 1), nn.Conv3d(8, 8, 3, stride, 1, groups=2)
    model, volumes = nn.Sequential(*layers), torch.randn(1, 4, 16, 12, 12)
    expected = torch.autograd.grad(model(volumes).square().mean(), list(model.parameters()))
    auto = Autoscaler(model, lambda output, _: output.square().mean(), bands=4)
    auto.backward(volumes, torch.zeros(1))
    model.zero_grad()
    with torch.profiler.profile() as profile:
        auto.backward(volumes, torch.zeros(1))
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
    names = {event.key for event in profile.key_averages()}
    assert "aten::mkldnn_convolution" in names
    assert not [name for name in names if "slow_conv3d" in name]
