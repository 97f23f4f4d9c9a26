"""Other people's models, unmodified, with dropout left on."""

import pytest
import torch
from torch import nn

from tests.autoscale.test_cuda_graphs import cuda_operators, needs_fake_cuda
from tests.parity import assert_fully_split, assert_parity, cross_entropy, images, labels

smp = pytest.importorskip("segmentation_models_pytorch")
segmentation = pytest.importorskip("torchvision.models.segmentation")
monai = pytest.importorskip("monai")
nets = monai.networks.nets


def from_smp(architecture, encoder, **options):
    return lambda: smp.create_model(architecture, encoder, None, classes=3, **options)


def from_torchvision(name, **options):
    return lambda: getattr(segmentation, name)(weights_backbone=None, num_classes=3, **options)


FLAT, VOLUME = (32, 32), (8, 8, 8)
MODELS = {
    "smp Unet, ResNet-18": (from_smp("unet", "resnet18", decoder_attention_type="scse"), FLAT),
    "smp DeepLabV3+, MobileNetV2": (from_smp("deeplabv3plus", "mobilenet_v2"), FLAT),
    "smp FPN, EfficientNet": (from_smp("fpn", "efficientnet-b0"), FLAT),
    "smp PSPNet, ConvNeXt": (from_smp("pspnet", "tu-convnext_atto"), FLAT),
    "smp SegFormer": (from_smp("segformer", "mit_b0"), FLAT),
    "torchvision DeepLabV3": (
        from_torchvision("deeplabv3_mobilenet_v3_large", aux_loss=True),
        FLAT,
    ),
    "torchvision LR-ASPP": (from_torchvision("lraspp_mobilenet_v3_large"), FLAT),
    "MONAI UNet, 2-D": (
        lambda: nets.UNet(2, 3, 3, (4, 8, 16), (2, 2), num_res_units=2, dropout=0.1),
        FLAT,
    ),
    "MONAI BasicUNet, 3-D": (lambda: nets.BasicUNet(3, 3, 3, (2, 2, 4, 4, 4, 2)), (16, 16, 32)),
    "MONAI SegResNet, 3-D": (
        lambda: nets.SegResNet(3, 8, 3, 3, 0.2, blocks_down=(1, 1), blocks_up=(1,)),
        VOLUME,
    ),
    "MONAI AttentionUnet, 3-D": (lambda: nets.AttentionUnet(3, 3, 3, (4, 8), (2,)), VOLUME),
}


def on_every_head(output, masks):
    heads = output.values() if isinstance(output, dict) else [output]
    return sum(0.4**index * cross_entropy(logits, masks) for index, logits in enumerate(heads))


@pytest.mark.parametrize("name", MODELS)
def test_stock_model(name):
    build, size = MODELS[name]
    inputs, targets = images(5, 3, *size), labels(5, size, 3)
    auto = assert_parity(build().double(), on_every_head, inputs, targets, micro_batch=2)
    assert_fully_split(auto.plan, 2)


@pytest.mark.slow
@needs_fake_cuda
@pytest.mark.parametrize("name", MODELS)
def test_stock_model_as_a_card_would_run_it(name):
    build, size = MODELS[name]
    data = images(5, 3, *size), labels(5, size, 3)
    assert "convolution" in cuda_operators(build(), on_every_head, *data, precision="bf16")


@pytest.mark.slow
def test_an_auxiliary_head_that_the_loss_ignores_gets_no_gradient():
    model = MODELS["torchvision DeepLabV3"][0]().double()
    inputs, targets = images(3, 3, *FLAT), labels(3, FLAT, 3)
    assert_parity(
        model, lambda out, y: cross_entropy(out["out"], y), inputs, targets, micro_batch=2
    )


def test_a_transformer_with_the_batch_second():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True).double()
    inputs = images(5, 7, 8)
    assert assert_parity(layer, nn.MSELoss(), inputs, inputs.flip(1), micro_batch=2).plan.exact


def test_monai_meta_tensors():
    model = nets.UNet(2, 3, 3, (4, 8), (2,)).double()
    inputs, targets = images(4, 3, *FLAT), labels(4, FLAT, 3).clamp(max=2)[:, None]
    batch = (monai.data.MetaTensor(tensor) for tensor in (inputs, targets))
    loss_fn = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    assert assert_parity(model, loss_fn, *batch, micro_batch=2).plan.micro_batch == 2


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_a_compiled_model(budget):
    model = torch.compile(nets.UNet(2, 3, 3, (4, 8), (2,), norm="batch").double(), backend="eager")
    inputs, targets = images(4, 3, *FLAT), labels(4, FLAT, 3)
    plan = assert_parity(model, cross_entropy, inputs, targets, steps=2, budget=budget).plan
    assert_fully_split(plan, 1 if budget == "min" else 4)
