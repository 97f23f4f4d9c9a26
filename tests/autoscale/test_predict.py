import pytest
import torch
from torch import nn

from memfit import Autoscaler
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
    banded = assert_predicts(model, inputs, budget="min")
    assert (plain.micro_batch, plain.bands, plain.tile) == (3, 1, None)
    assert (split.micro_batch < 3, split.bands) == (True, 1)
    assert banded.tile == (128 // banded.bands, 160) < (128, 160)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [lambda: FCHarDNet70(2), lambda: UNet(2, width=8, depth=2, norm="group")]
)
def test_networks_that_align_corners_or_pool_globally_predict_in_bands(build):
    model, inputs = build().double(), images(1, 3, 321, 192)
    whole = assert_predicts(model, inputs, budget="min", bands=1)
    plan = assert_predicts(model, inputs, budget=int(0.85 * whole.peak_bytes))
    assert (plan.bands > 1, plan.notes) == (True, ())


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
