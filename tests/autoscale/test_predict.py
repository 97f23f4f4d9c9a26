import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from memfit import Autoscaler, BudgetError
from memfit.models import FCHarDNet70, UNet
from tests.autoscale.small import Apply, net
from tests.parity import assert_same, cross_entropy, images, state_of


def assert_predicts(model, inputs, **options):
    model(inputs)  # Running statistics that differ from their initial values.
    before = state_of(None, model)
    auto = Autoscaler(model, cross_entropy, **options)
    output = auto.predict(inputs)

    assert all(module.training for module in model.modules())
    assert_same(state_of(None, model), before)
    assert not output.requires_grad
    assert_same({"output": output}, {"output": model.eval()(inputs).detach()})
    model.train()
    return auto.predict_plan


def test_tighter_budgets_split_the_batch_and_then_the_image():
    model, inputs = UNet(2, width=4, depth=2).double(), images(3, 3, 128, 160)
    plain = assert_predicts(model, inputs)
    split = assert_predicts(model, inputs, budget=int(0.6 * plain.peak_bytes))
    tiled = assert_predicts(model, inputs, budget="min")
    assert (plain.micro_batch, plain.tile) == (3, None)
    assert (split.micro_batch < 3, split.tile) == (True, None)
    assert tiled.tile < (128, 160)


@pytest.mark.parametrize(
    ("build", "size", "reason"),
    [
        (lambda: FCHarDNet70(2), (128, 128), "aligns corners"),
        (lambda: UNet(2, width=4, depth=2, norm="group"), (96, 96), "native_group_norm"),
        (lambda: UNet(2, width=4, depth=2), (97, 96), "regular grid"),
        (lambda: net(Apply(lambda x, m: x * x.mean((2, 3), keepdim=True))), (64, 64), "mean"),
        (lambda: net(Apply(lambda x, m: x + torch.arange(64))), (64, 64), "add"),
        (lambda: net(Apply(lambda x, m: x + torch.arange(2).view(2, 1, 1, 1))), (64, 64), "add"),
        (lambda: net(nn.Conv2d(6, 6, 3, padding=1, padding_mode="circular")), (64, 64), "local"),
    ],
)
def test_no_tiles_where_they_would_change_the_output(build, size, reason):
    model, inputs = build().double(), images(2, 3, *size)
    assert assert_predicts(model, inputs, budget="min").tile is None
    with pytest.raises(BudgetError, match=f"tiles would not give .*{reason}"):
        Autoscaler(model, cross_entropy, budget=1000).predict(inputs)


def same_size(kernel, dilation):
    return nn.Conv2d(3, 3, kernel, padding=dilation * (kernel // 2), dilation=dilation)


DOWN = [
    lambda: nn.MaxPool2d(2),
    lambda: nn.MaxPool2d(3, 2, 1),
    lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    lambda: nn.Conv2d(3, 3, 7, 2, 3),
    lambda: nn.Conv2d(3, 3, 4, 2, 1),
    lambda: nn.Conv2d(3, 3, 1, 2),
]
UP = [
    lambda: nn.Upsample(scale_factor=2),
    lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    lambda: nn.Upsample(scale_factor=2, mode="bicubic"),
    lambda: nn.ConvTranspose2d(3, 3, 2, 2),
    lambda: nn.ConvTranspose2d(3, 3, 3, 2, 1, 1),
    lambda: nn.ConvTranspose2d(3, 3, 4, 2, 1),
]


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(DOWN), max_size=2),
    st.sampled_from([1, 3, 5]),
    st.integers(1, 2),
    st.lists(st.sampled_from(UP), max_size=2),
)
def test_the_halo_is_always_wide_enough(downs, kernel, dilation, ups):
    layers = [*(down() for down in downs), same_size(kernel, dilation), *(up() for up in ups)]
    if not (downs or ups or kernel > 1):
        layers.append(same_size(3, 1))
    model = nn.Sequential(*layers, nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 1, 1)).double()
    inputs = images(1, 3, 96, 160)
    plain = Autoscaler(model, cross_entropy).prepare_predict(inputs)
    smallest = Autoscaler(model, cross_entropy, budget="min").prepare_predict(inputs)
    budget = (3 * smallest.peak_bytes + plain.peak_bytes) // 4
    assert assert_predicts(model, inputs, budget=budget).tile


def test_a_model_whose_sizes_depend_on_values():
    model = net(Apply(lambda x, m: x - x[x > 0].mean()))
    assert assert_predicts(model, images(3, 3, 16, 16), budget="min").micro_batch == 1


def test_nested_outputs_and_frozen_layers_keep_their_shape_and_mode():
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = net()

        def forward(self, x):
            logits = self.body(x)
            return {"out": logits, "more": [logits.argmax(1), None]}

    model, inputs = Nested(), images(4, 3, 32, 32)
    model.body[1].eval()
    output = Autoscaler(model, cross_entropy, budget="min").predict(inputs)
    assert [model.body[1].training, model.body[3].training] == [False, True]
    torch.testing.assert_close(output, model.eval()(inputs), atol=1e-12, rtol=0)
