"""The networks are the published ones, and take other people's weights."""

import numpy as np
import pytest
import torch
from torch import nn

from memfit.models import FCHarDNet70, HarDNetUNet, UNet
from memfit.models.hardnet_unet import HarDNetEncoder
from memfit.models.transfer import transfer
from memfit.training.pretrained import read_pretrained
from tests.parity import assert_fully_split, assert_parity, cross_entropy, images, labels

HEADS = {"classifier.weight", "classifier.bias"}


def parameters(module):
    return sum(weight.numel() for weight in module.parameters())


def test_fc_hardnet_has_the_published_size():
    assert parameters(FCHarDNet70(19)) == 4_119_257


@pytest.mark.parametrize(
    ("variant", "count"), [("39ds", 3_488_228), ("68", 17_565_348), ("85", 36_670_212)]
)
def test_an_encoder_with_an_imagenet_head_has_the_published_size(variant, count):
    with torch.device("meta"):
        encoder = HarDNetEncoder(variant)
    assert parameters(encoder) + (encoder.widths[-1] + 1) * 1000 == count


@pytest.mark.parametrize("model", [FCHarDNet70, UNet, lambda *n: HarDNetUNet(*n, "39ds")])
def test_logits_have_the_size_of_any_input(model):
    assert model(4, 5).eval()(torch.rand(1, 5, 67, 93)).shape == (1, 4, 67, 93)


@pytest.mark.slow
def test_the_hardnet_unet_is_split_and_exact():
    model, data = (
        HarDNetUNet(3, variant="39ds").double(),
        (images(3, 3, 64, 64), labels(3, (64, 64), 3)),
    )
    assert_fully_split(assert_parity(model, cross_entropy, *data, micro_batch=2).plan, 2)


def as_published(model, encoder_only):
    """With the authors' order of layers, other names, and a NumPy number beside the weights."""
    pairs = zip(model.encoder, model.transitions, strict=True)
    base = [model.stem, *(part for pair in pairs for part in pair)]
    rest = [*(stage[1] for stage in model.decoder), *(stage[0] for stage in model.decoder)]
    parts = [*base, nn.Linear(320, 1000)] if encoder_only else [*base, *rest, model.classifier]
    state = {f"module.base.{key}": t for key, t in nn.Sequential(*parts).state_dict().items()}
    content = state if encoder_only else {"model_state": state, "best_iou": np.float64(0.777)}
    torch.save(content, "published.pkl", _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("bgr", [True, False])
def test_a_published_checkpoint_loads_by_order_with_its_channel_order(bgr, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, model, x = FCHarDNet70(19), FCHarDNet70(19), torch.rand(2, 3, 64, 64)
    source(x)  # So that the running statistics are its own.
    as_published(source, encoder_only=False)
    report = transfer(model, read_pretrained(tmp_path / "published.pkl"), HEADS, "x" * 19, bgr)
    torch.testing.assert_close(model.eval()(x.flip(1) if bgr else x), source.eval()(x.flip(1)))
    assert "layer order and shape" in report[0]


def test_an_imagenet_encoder_leaves_the_decoder_fresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, model = FCHarDNet70(5), FCHarDNet70(5)
    as_published(source, encoder_only=True)
    report = transfer(model, read_pretrained(tmp_path / "published.pkl"), HEADS, "x" * 5, True)
    for (key, own), theirs in zip(model.named_parameters(), source.parameters(), strict=True):
        if own.ndim == 4:
            assert torch.equal(own, theirs) != key.startswith(("decoder", "classifier")), key
    assert report[1] == "not loaded: decoder.0, decoder.1, decoder.2, decoder.3, classifier"
