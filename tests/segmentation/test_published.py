"""The recipes taken from mmsegmentation, and transformers' models by name."""

import shutil
from pathlib import Path

import pytest
import torch

from memfit.errors import UserError
from memfit.training.optimisation import build_optimizer
from tests.runs import config, make_set, memfit, pasted, read_json, task_for, workload_of

SMALL = {
    "seg_segformer": [
        "model.args={depths:[1,1,1,1],decoder_hidden_size:16}",
        "validation.window=64",
    ],
    "seg_deeplab": ["model.arch=deeplabv3_mobilenet_v3_large"],
    "seg_upernet": [
        "model.args.backbone_config.embed_dim=12",
        "model.args.backbone_config.depths=[2,1,1,1]",
        "model.args.hidden_size=16",
        "data.short_side=64",
    ],
}


@pytest.fixture
def camvid(shared_data):
    """Every fiftieth sample, which still shows every class."""
    for name in ("train", "trainannot", "val", "valannot"):
        Path("camvid", name).mkdir(parents=True)
        for file in sorted((shared_data / "camvid" / name).iterdir())[::50]:
            shutil.copy(file, Path("camvid", name))
    return "camvid"


@pytest.mark.slow
@pytest.mark.parametrize("conf", SMALL)
def test_it_trains_on_camvid_and_verifies(conf, camvid):
    small = (
        f"conf={conf}",
        *SMALL[conf],
        "model.pretrained=false",
        "train.batch_size=2",
        "data.crop=64",
    )
    memfit("verify", *small, "data.num_classes=3").succeeded()
    data = f"data.root={camvid}", "data.ignore_index=11"
    scale = [] if conf == "seg_upernet" else ["data.scale=0.17"]
    text = memfit("train", *small, *data, *scale, "train.steps=2", "run_dir=run").succeeded().text
    assert "gets no loss" not in text
    summary = read_json("run/summary.json")
    assert (summary["skipped_steps"], len(summary["metrics"]["iou"])) == (0, 11)


def test_upernets_loss_is_transformers_own():
    task = task_for(*SMALL["seg_upernet"], conf="seg_upernet")
    work = workload_of(task)
    images, masks = torch.randn(2, 3, 64, 64), torch.randint(2, (2, 64, 64))
    torch.manual_seed(0)
    ours = work.loss_fn(work.model(images), masks)
    torch.manual_seed(0)
    torch.testing.assert_close(ours, work.network.forward(images, labels=masks).loss)


def test_segformers_groups_are_mmsegmentations():
    whole = config(conf="seg_segformer")
    network = whole.model.build(19, 3)
    groups = build_optimizer(whole.optim, network, {}).param_groups
    own = {w: (g["lr_mult"], g["weight_decay"]) for g in groups for w in g["params"]}
    for name, weight in network.named_parameters():
        is_norm = isinstance(network.get_submodule(name.rpartition(".")[0]), torch.nn.LayerNorm)
        assert own[weight] == (10 if name.startswith("decode_head") else 1, 0 if is_norm else 0.01)
    assert sum(weight.numel() for weight in own) == pytest.approx(3.72e6, rel=0.01)


def saved(name, kind, **settings):
    import transformers

    model = getattr(transformers, kind)(getattr(transformers, kind).config_class(**settings))
    model.save_pretrained(name)
    return model


@pytest.mark.slow
def test_a_model_by_name_brings_its_weights_and_gets_a_new_head():
    given = saved(
        "mit", "SegformerForImageClassification", depths=[1] * 4, hidden_sizes=[8, 8, 10, 16]
    )
    place = f"data.root={make_set()}", "run_dir=run", "data.crop=32", "train.batch_size=2"
    memfit(
        "train",
        "conf=seg_folder",
        "model=hf",
        "model.repo=mit",
        *place,
        "train.steps=1",
        "optim.lr=0",
    ).succeeded()
    stored = torch.load("run/last.pt", weights_only=True)["model"]
    for key, weight in given.segformer.state_dict().items():
        assert torch.equal(stored[f"segformer.{key}"], weight)
    memfit("predict", "run_dir=run", "input=data/images/val").succeeded()
    with pytest.raises(UserError, match="other sizes") as refusal:
        config("model.repo=mit", conf="seg_segformer").model.build(3, 3, True)
    config(
        "model.repo=mit", pasted(str(refusal.value), "model.arch"), conf="seg_segformer"
    ).model.build(3, 3, True)


def test_a_backbone_by_name_goes_into_upernet():
    given = saved("swin", "SwinForImageClassification", embed_dim=12, depths=[2, 1, 1, 1])
    model = config(*SMALL["seg_upernet"], "model.repo=swin", conf="seg_upernet").model.build(
        3, 3, True
    )
    sums = {float(weight.sum()) for weight in model.backbone.state_dict().values()}
    assert {float(w.sum()) for w in given.swin.state_dict().values() if w.ndim > 1} <= sums
    assert all(module.training for module in model.modules())
