"""Backbones of timm and transformers go in by name, train exactly, and export."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf

from memfit import load
from memfit.models.settings import PretrainedSettings
from memfit.training.optimisation import build_optimizer
from tests.parity import assert_parity
from tests.pose.animals import make_project
from tests.runs import config, make_set, memfit, read_json, scene, weights

pytestmark = pytest.mark.slow

SMALL = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16)
OF_TRANSFORMERS = {
    "dinov2": (dict(SMALL, image_size=56, patch_size=14), [16, 16]),
    "vit": (dict(SMALL, image_size=32, patch_size=8), [8, 8]),
    "clip": (dict(vision_config=dict(SMALL, patch_size=32), text_config=SMALL), [32, 32]),
    "resnet": (dict(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1]), [4, 4, 8]),
    "swin": (dict(embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4), [4, 8]),
}
OF_TIMM = {
    "test_resnet": ({}, [2, 4, 8, 16, 32]),
    "timm/test_vit": (dict(patch_size=10, depth=3), [8, 8, 8]),
    "swin_tiny_patch4_window7_224": (dict(embed_dim=12, depths=[2, 1, 1, 1]), [4, 8, 16, 32]),
}
BRIEF = "train.steps=2", "train.batch_size=2", "run_dir=run", "device=cpu"


def saved(kind):
    network = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **OF_TRANSFORMERS[kind][0]))
    network.save_pretrained(kind)
    hf.ViTImageProcessor(image_mean=[0.1, 0.2, 0.3], image_std=[0.5] * 3).save_pretrained(kind)
    return getattr(network, "vision_model", network)


def keys_for(name):
    if name in OF_TRANSFORMERS:
        saved(name)
        return [f"model.backbone={name}"]
    args = (f"model.args.{key}={json.dumps(value)}" for key, value in OF_TIMM[name][0].items())
    return [f"model.backbone={name}", "model.pretrained=false", *args]


@pytest.mark.parametrize("name", [*OF_TRANSFORMERS, *OF_TIMM])
def test_any_backbone_trains_and_exports(name):
    recipe = "conf=seg_pretrained", f"data.root={make_set()}", "train.precision=fp32"
    memfit("train", *recipe, *keys_for(name), *BRIEF).succeeded()
    said = memfit("export", "run_dir=run").succeeded().text
    session = onnxruntime.InferenceSession("run/model.onnx")
    size = (64, 64) if "only" in said else (96, 160)
    assert "only" not in said or "swin" in name
    image = scene(1, size)[0]
    (logits,) = session.run(None, {"images": image.transpose(2, 0, 1)[None] / np.float32(255)})
    model = load("run")
    assert (logits[0].argmax(0) == model(image)).mean() > 0.999
    levels = model.labeller.segmenter.model.network.backbone.levels
    assert [stride for stride, _ in levels] == (OF_TRANSFORMERS | OF_TIMM)[name][1]


def test_the_weights_the_normalisation_and_the_rates_are_the_backbones():
    theirs = saved("dinov2").state_dict()
    recipe = "conf=seg_pretrained", f"data.root={make_set()}", "model.backbone=dinov2"
    text = memfit("train", *recipe, "model.backbone_lr_mult=0", *BRIEF).succeeded().text
    assert f"pretrained, from {Path('dinov2').absolute()}" in text
    ours = weights("run")
    assert all(torch.equal(ours[f"backbone.body.net.{key}"], theirs[key]) for key in theirs)
    assert read_json("run/data.json")["normalisation"]["mean"] == pytest.approx([0.1, 0.2, 0.3])

    whole = config("model.backbone=dinov2", conf="seg_pretrained")
    network = whole.model.build(3, 3)
    groups = build_optimizer(whole.optim, network, whole.model.rates()).param_groups
    slow = {weight for group in groups if group["lr_mult"] < 1 for weight in group["params"]}
    assert slow == set(network.backbone.parameters())


@pytest.mark.parametrize("name", ["dinov2", "timm/test_vit", "test_resnet"])
def test_the_step_is_exact_for_any_channels(name):
    model = config(*keys_for(name), conf="seg_pretrained").model.build(3, 5).double()
    batch = torch.randn(3, 5, 64, 96).double(), torch.randn(3, 3, 32, 48).double()
    plan = assert_parity(model, torch.nn.MSELoss(), *batch, micro_batch=1, checkpointing=True).plan
    assert plan.notes == ()


def test_windows_return_to_their_places():
    settings = config(*keys_for("swin_tiny_patch4_window7_224"), conf="seg_pretrained").model
    backbone, images = settings.build(2, 3).backbone.eval(), torch.rand(2, 3, 448, 480)
    alone = backbone(images[1:, :, 224:, :224])[0]
    torch.testing.assert_close(backbone(images)[0][1:, :, 56:, :56], alone)


@pytest.mark.parametrize("recipe", ["single", "topdown", "bottomup"])
def test_the_pose_recipes_take_a_backbone(recipe):
    data = f"data.root={make_project(count=1 if recipe == 'single' else 2)}"
    keys = "model=pretrained", *keys_for("dinov2")
    memfit("train", f"conf=pose_{recipe}", data, *keys, *BRIEF).succeeded()
    assert "onnxruntime agrees" in memfit("export", "run_dir=run").succeeded().text


def test_a_backbone_that_cannot_serve_is_refused():
    hf.ViTMAEModel(hf.ViTMAEConfig(**SMALL, mask_ratio=0.0)).save_pretrained("mae")
    hf.BertModel(hf.BertConfig(**SMALL)).save_pretrained("bert")
    for name in ("mae", "bert", "no_such_net"):
        with pytest.raises(ValueError, match=f"model.backbone=.*{name} cannot be built"):
            PretrainedSettings(backbone=name).build(2, 3, download=True)
    saved("dinov2")
    with pytest.raises(ValueError, match=r"has no weights for encoder\.layer\.2"):
        PretrainedSettings(backbone="dinov2", args={"num_hidden_layers": 3}).build(2, 3, True)
