"""From labelled pages to XML and to kraken's files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from memfit.models.kraken_files import read_coreml
from memfit.models.vgsl import DEFAULT_SPEC, Spec, VGSLNetwork
from memfit.tasks.pages.readers import read_documents
from tests.pages.documents import SPEC, baselines, make_pages
from tests.parity import assert_parity
from tests.runs import memfit, read_json, task_for, weights, workload_of

RECIPE = "train", "conf=seg_pages", "data.root=pages", "device=cpu", "train.val_every=1000"


def test_the_network_has_krakens_size():
    network = VGSLNetwork(Spec.parse(DEFAULT_SPEC), 5, 3)
    assert sum(weight.numel() for weight in network.parameters()) == 1_261_280 + 65 * 5
    assert network(torch.rand(1, 3, 37, 22)).shape[2:] == Spec.parse(DEFAULT_SPEC).output_size(
        (37, 22)
    )


@pytest.mark.parametrize(("batch", "options"), [(1, {"budget": "min"}), (3, {"micro_batch": 2})])
def test_the_step_is_staged_and_exact(batch, options):
    task = task_for(conf="seg_pages")
    work = workload_of(task)
    data = (tensor.double() for tensor in work.example(batch, (45, 30)))
    plan = assert_parity(
        work.model.double(), work.loss_fn, *data, checkpointing=True, **options
    ).plan
    assert plan.recomputed
    assert plan.notes == ()


def test_it_learns_and_writes_both_formats_in_the_images_own_coordinates():
    make_pages(8)
    learning = "train.steps=250", "optim.lr=0.01", "pages.padding=[4,8]", "pages.line_width=6"
    memfit(*RECIPE, SPEC, *learning, "run_dir=run").succeeded()
    assert read_json("run/summary.json")["metrics"]["f_measure"] > 0.7
    Path("new").mkdir()
    shutil.copy(make_pages(10, root="more") / "p9.png", "new/a & <b>.png")
    for kind in ("page", "alto"):
        memfit(
            "predict", "run_dir=run", "input=new", "output=new", f"predict.format={kind}"
        ).succeeded()
        (document,) = read_documents("", "new", [], [])
        assert document.image.name == document.image_name == "a & <b>.png"
        assert [region.type for region in document.layout.regions] == ["marginé"]
        ends = [line.points[[0, -1]] for line in document.layout.lines]
        assert np.abs(np.subtract(ends, baselines(9)[1])).max() < 10
    assert Path("new/overlays/a & <b>.jpg").exists()
    memfit("predict", "run_dir=run", "input=pages", "output=pages").refused("did not write it")


@pytest.mark.slow
def test_another_model_trains_on_batches_of_pages():
    make_pages()
    overrides = "model=unet_small", "data.scale=0.04", "train.batch_size=3", "memory.micro_batch=2"
    memfit(*RECIPE, *overrides, "augment.rotation=5", "train.steps=2", "run_dir=run").succeeded()
    assert read_json("run/summary.json")["plan"]["notes"] == []


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.spec=[1,48,0,1 Cr3,3,32 Mp2,2 S1(1x0)1,3 Lbx100]"], "recognition network"),
        (["model.spec=[1,120,0,1 Cr3,3,32 Lbys32]"], "recognition network"),
        (["model.spec=[1,64,0,1 Cr3,3,32 Mp64,1]"], "no map of the page"),
        ([SPEC, "pages.region_types=[]", "pages.line_width=0.1"], "targets are empty"),
        ([SPEC, "pages.region_types=[]", "pages.line_types=[nothing]"], "targets are empty"),
        (["data.crop=256"], "no effect on the pages task"),
    ],
)
def test_what_could_not_learn_is_refused(overrides, words):
    make_pages()
    memfit(*RECIPE, *overrides, "run_dir=run").refused(words)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["run", "model.mlmodel", "model.safetensors"])
def test_fine_tuning_with_changed_classes(source):
    pytest.importorskip("coremltools")
    make_pages()
    memfit(*RECIPE, SPEC, "pages.line_position=top", "train.steps=1", "run_dir=run").succeeded()
    memfit("export", "run_dir=run", "output=.").succeeded()
    tuning = *RECIPE, f"weights={source}", "pages.merge_lines=other", "train.steps=1", "optim.lr=0"
    memfit(*tuning, "run_dir=fail").refused("Only in the data: line:other", "pages.resize=union")
    expected = {
        "union": ["line:default", "region:marginé", "line:other"],
        "new": ["region:marginé", "line:other"],
    }
    for way, names in expected.items():
        memfit(*tuning, f"pages.resize={way}", f"run_dir={way}").succeeded()
        metadata = read_json(f"{way}/data.json")
        assert (metadata["class_names"][2:], metadata["line_position"]) == (names, "top")
        assert torch.equal(weights(way)["7.weight"][-2], weights("run")["7.weight"][3])


def test_a_kraken_file_gives_the_same_maps():
    pytest.importorskip("coremltools")
    make_pages()
    memfit(
        *RECIPE, SPEC.replace("Lby4", "Do0.1,2 Mp2,2 Lfy4"), "train.steps=1", "run_dir=run"
    ).succeeded()
    memfit("export", "run_dir=run", "output=model.mlmodel").succeeded()
    given, page, maps = read_coreml(Path("model.mlmodel")), torch.rand(1, 3, 40, 30), []
    for state in (given.tensors, weights("run")):
        network = VGSLNetwork(Spec.parse(given.metadata["spec"]), 4, 3).eval()
        network.load_state_dict(state)
        maps.append(network(page))
    torch.testing.assert_close(*maps)
