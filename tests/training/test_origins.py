"""A tensor loads only where it belongs, and brings the normalisation that it was trained with."""

import json
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
import transformers as hf

from memfit.models.transfer import Pretrained, transfer
from memfit.models.vgsl import Spec, VGSLNetwork
from memfit.training.optimisation import build_optimizer
from memfit.training.pretrained import read_pretrained
from tests.pose.animals import make_project
from tests.runs import config, make_set, memfit, read_json, task_for, train, weights

pytestmark = pytest.mark.slow
NARROW = dict(hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4)


def train_hf(*overrides):
    keys = f"data.root={make_set()}", "train.steps=1", "train.batch_size=2", "optim.lr=0"
    return memfit("train", "conf=seg_folder", "model=hf", *keys, "run_dir=run", *overrides)


def test_layers_of_an_unknown_layout_are_not_matched_by_their_order():
    theirs = hf.ResNetModel(hf.ResNetConfig()).state_dict()
    ours = config("model=smp", "model.encoder=resnet50").model.build(2, 3)
    with pytest.raises(ValueError, match="nothing in theirs fits"):
        transfer(ours, Pretrained("theirs", theirs), [], ["a", "b"], False)


def test_a_repository_gives_its_normalisation_and_not_its_classifier():
    torch.manual_seed(1)
    theirs = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=3, **NARROW))
    theirs.save_pretrained("repo")
    hf.SegformerImageProcessor(image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained("repo")
    assert "pretrained, from repo" in train_hf("model.repo=repo").succeeded().text
    own = read_json("run/data.json")["normalisation"]
    assert (own["mean"], own["std"]) == (pytest.approx([0.5] * 3), pytest.approx([0.25] * 3))
    before, after = theirs.state_dict(), weights("run")
    changed = {
        key for key in before if key.endswith("weight") and not before[key].equal(after[key])
    }
    assert changed == {"decode_head.classifier.weight"}


def test_a_backbone_of_another_family_is_refused():
    hf.Dinov2Model(hf.Dinov2Config(hidden_size=12, num_hidden_layers=1)).save_pretrained("repo")
    train_hf("model.repo=repo", "model.arch=upernet").refused("dinov2", "resnet")


def test_pose_gets_its_encoders_normalisation_or_the_users():
    def mean(*overrides):
        task = task_for(f"data.root={make_project()}", *overrides, conf="pose_single")
        return task.normalised(task.check().metadata, None).preprocessing.mean

    assert mean("model=smp", "model.encoder=tu-resnet18") == [0.485, 0.456, 0.406]
    assert mean("model=smp", "model.encoder=tu-inception_v4") == [0.5] * 3
    assert mean("model=smp", "model.pretrained=false") == mean() == [0] * 3
    assert mean("data.mean=[0.1,0.2,0.3]") == [0.1, 0.2, 0.3]


def test_a_patch_of_14_trains():
    keys = "model=smp", "model.arch=dpt", "model.encoder=tu-vit_small_patch14_dinov2"
    keys += "model.pretrained=false", f"data.root={make_set()}", "train.batch_size=2"
    memfit("train", "conf=seg_folder", *keys, "train.steps=1", "run_dir=run").succeeded()


def test_an_export_has_the_masks_values_and_lists_nothing_that_it_applies():
    assert "Weights: random" in train(make_set(classes=4), "run", "data.ignore_index=0").text
    memfit("export", "run_dir=run", "output=a.onnx").succeeded()
    notes = {each.key: json.loads(each.value) for each in onnx.load("a.onnx").metadata_props}
    assert notes["class_values"] == [1, 2, 3]
    assert not {"mean", "std"} & notes.keys()


def test_krakens_map_numbers_may_have_gaps():
    spec = "[1,96,0,3 Cr{C}3,3,4 O{O}2l5]"
    state = VGSLNetwork(Spec.parse(spec), 5, 3).state_dict()
    names = {"0.0": "C.co", "1": "O.co"}
    tensors = {
        f"m.{names[k.rpartition('.')[0]]}.{k.rpartition('.')[2]}": t for k, t in state.items()
    }
    mapping = {"baselines": {"default": 3}, "regions": {"text": 4}}
    notes = {"kraken_meta": json.dumps({"m": {"vgsl": spec, "class_mapping": mapping}})}
    safetensors.torch.save_file(tensors, "a.safetensors", notes)
    given = read_pretrained(Path("a.safetensors"))
    assert given.class_names[2:] == ["line:default", "region:text"]
    assert torch.equal(given.tensors["1.bias"], state["1.bias"][[0, 1, 3, 4]])


def test_each_stages_embedding_has_the_rate_of_its_depth():
    whole = config("model=segformer", "model.pretrained=false", "optim.layer_decay=0.5")
    network = whole.model.build(2, 3)
    groups = build_optimizer(whole.optim, network, {}).param_groups
    rates = {id(weight): group["lr_mult"] for group in groups for weight in group["params"]}
    embeddings = (getattr(network.encoder, f"patch_embed{n}").proj.weight for n in (1, 2, 3, 4))
    assert [rates[id(weight)] for weight in embeddings] == [0.5**9, 0.5**7, 0.5**5, 0.5**3]
