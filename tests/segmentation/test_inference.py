"""Validation, and the commands that use a trained run."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from memfit.tasks.segmentation.readers.cityscapes import CLASSES
from memfit.tasks.segmentation.windows import SlidingLogits
from tests.own_code import NET
from tests.runs import TINY, make_set, memfit, read_json, save, scene, train, weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    root = make_set(folder / "data", size=(27, 38))
    names = "data.class_names=[dark,grey,bright]", "data.bgr=true"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        train(root, folder / "run", "train.steps=60", "optim.lr=0.03", *names).succeeded()
    return folder / "run"


def evaluated(run, *overrides):
    memfit("eval", f"run_dir={run}", "output=scores.json", *overrides).succeeded()
    return read_json("scores.json")["metrics"]


@pytest.mark.parametrize("size", [(30, 41), (77, 50), (11, 13)])
@pytest.mark.parametrize(("window", "overlap"), [((8, 12), 1 / 3), ((9, 99), 0), ((99, 99), 0.5)])
def test_bands_of_sliding_windows_equal_the_whole_average(window, overlap, size):
    def infer(pixels):  # It depends on where the window lies.
        return torch.from_numpy(pixels - pixels.mean()).permute(2, 0, 1)

    image = np.random.default_rng(0).random((30, 41, 2))
    sums, counts = torch.zeros(2, 30, 41).double(), torch.zeros(30, 41)
    starts = (
        sorted({min(s, max(0, n - w)) for s in range(0, n, round(w * (1 - overlap)))})
        for n, w in zip((30, 41), window, strict=True)
    )
    for top, left in torch.cartesian_prod(*map(torch.tensor, starts)).tolist():
        place = slice(top, top + window[0]), slice(left, left + window[1])
        sums[:, *place] += infer(image[place])
        counts[place] += 1
    logits = SlidingLogits(image, window, overlap, infer)
    bands = [logits.resized_rows(y, min(y + 4, size[0]), size) for y in range(0, size[0], 4)]
    expected = F.interpolate((sums / counts)[None], size, mode="bilinear")[0]
    torch.testing.assert_close(torch.cat(bands, 1), expected)


@pytest.mark.slow
def test_eval_repeats_the_runs_score_and_its_options_stay_close(run):
    metrics = read_json(run / "summary.json")["metrics"]
    assert evaluated(run) == metrics
    assert metrics["miou"] > 0.85
    assert evaluated(run, "validation.window=64") == metrics
    for option in ("validation.window=16", "validation.flip=true", "validation.scales=[1,1.5]"):
        other = evaluated(run, option)
        assert other != metrics
        assert (other["pixels"], other["miou"]) == (
            2 * 27 * 38,
            pytest.approx(metrics["miou"], abs=0.1),
        )


@pytest.mark.slow
def test_eval_on_other_data(run):
    other = make_set("other", train=3, val=0, size=(20, 20))
    assert evaluated(run, f"input={other}")["pixels"] == 3 * 400
    assert evaluated(run, "eval.split=train")["pixels"] == 6 * 27 * 38
    memfit("eval", f"run_dir={run}", "eval.split=test").refused("no such split")
    memfit("eval", f"run_dir={run}", "optim.lr=1").refused("optim.lr cannot be set")
    memfit("eval", "run_dir=other").refused("holds no checkpoint")


def with_a_large_image():
    root = make_set(val=0, size=(64, 64))
    for folder, pixels in zip(("images", "masks"), scene(9, (1000, 1022)), strict=True):
        save(root / folder / "val" / "large.png", pixels)
    return root


@pytest.mark.slow
def test_an_image_beyond_the_budget_is_tiled_and_scored_as_a_whole():
    train(with_a_large_image(), "run", "memory.budget=60MB", "data.crop=64").succeeded()
    summary = read_json("run/summary.json")
    assert summary["metrics"]["pixels"] == 1000 * 1022
    assert summary["metrics"]["miou"] == pytest.approx(
        evaluated("run", "memory.budget=9GB")["miou"], abs=1e-5
    )


@pytest.mark.slow
def test_where_an_image_fits_no_plan_windows_are_offered_before_step_one():
    root, recipe = with_a_large_image(), ("memory.budget=30MB", "memory.bands=1")
    refusal = train(root, "run", *recipe).refused("1022x1000")
    assert not Path("run").exists()
    train(root, "run", *recipe, re.search(r"validation.window=\d+", refusal.text)[0]).succeeded()
    assert read_json("run/summary.json")["metrics"]["pixels"] == 1000 * 1022


@pytest.mark.slow
def test_a_scaled_run_is_scored_and_predicts_at_the_files_own_size():
    root = make_set(size=(48, 64))
    train(root, "run", "data.scale=0.5").succeeded()
    assert read_json("run/summary.json")["metrics"]["pixels"] == 2 * 48 * 64
    memfit("predict", "run_dir=run", f"input={root}/images/val/7.png").succeeded()
    assert Image.open("run/predictions/7.png").size == (64, 48)


def test_predict_writes_palette_masks_and_goes_on_past_a_bad_file(run):
    for name, size in (("a.b.jpg", (40, 21)), ("deep/b.png", (3, 5)), ("c.tif", (27, 38))):
        save(f"in/{name}", scene(1, size)[0])
    Path("in/bad.png").write_text("not a picture")
    arguments = "predict", f"run_dir={run}", "input=in", "output=in/out", "predict.overlays=true"
    for _ in range(2):
        memfit(*arguments).refused("bad.png", "3 of 4 files")
    masks = [Image.open(f"in/out/{name}.png") for name in ("a.b", "deep/b", "c")]
    assert [(mask.mode, mask.size) for mask in masks] == [
        ("P", (21, 40)),
        ("P", (5, 3)),
        ("P", (38, 27)),
    ]
    assert (np.array(masks[2]) == scene(1, (27, 38))[1]).mean() > 0.9
    assert Image.open("in/out/overlays/c.jpg").size == (38, 27)


def test_predict_overwrites_nobodys_files(run):
    save("in/a.png", scene(0)[0])
    memfit("predict", f"run_dir={run}", "input=in", "output=in").refused("a.png exists")
    save("in/a.jpg", scene(0)[0])
    memfit("predict", f"run_dir={run}", "input=in", "output=out").refused("would both become")


@pytest.mark.slow
def test_the_exported_model_gives_predicts_masks(run):
    runtime = pytest.importorskip("onnxruntime")
    image = scene(3, (44, 20))[0]
    memfit("export", f"run_dir={run}", "output=out").succeeded()
    memfit("predict", f"run_dir={run}", f"input={save('a.png', image)}", "output=out").succeeded()
    session = runtime.InferenceSession("out/model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"images": np.float32(image.transpose(2, 0, 1)[None] / 255)})
    assert np.array_equal(logits[0].argmax(0), Image.open("out/a.png"))
    assert "bright" in session.get_modelmeta().custom_metadata_map["class_names"]
    stored = importlib.import_module("safetensors.torch").load_file("out/model.safetensors")
    torch.testing.assert_close(stored, dict(weights(run, "best.pt")))


@pytest.mark.parametrize("source", ["", "best.pt", "model.safetensors"])
def test_fine_tuning_matches_classes_by_name(run, source):
    if source.endswith("safetensors"):
        pytest.importorskip("safetensors")
        memfit("export", f"run_dir={run}", f"output={run / source}").succeeded()
    names = "data.class_names=[Bright,new,dark,other]"
    result = train(make_set(), "tuned", f"weights={run / source}", names, "optim.lr=0").succeeded()
    old, new = weights(run), weights("tuned")
    assert torch.equal(new["classifier.weight"][[0, 2]], old["classifier.weight"][[2, 0]])
    assert torch.equal(new["encoder.0.0.weight"], old["encoder.0.0.weight"].flip(1))
    assert torch.equal(new["decoder.0.0.weight"], old["decoder.0.0.weight"])
    assert "2 classes matched by name; new: new, other" in result.text


def test_weights_of_another_model_are_refused(run):
    train(make_set(), "tuned", f"weights={run}", "model.width=5").refused("nothing in", "fits")
    torch.save({"model": torch.nn.ReLU()}, "code.pt")
    train("data", "tuned", "weights=code.pt").refused("code.pt", "state_dict()")


@pytest.mark.parametrize("model", [NET, ("model=segformer", "model.pretrained=false")])
def test_other_models_train_in_micro_batches_and_predict(model):
    if "model=segformer" in model:
        pytest.importorskip("segmentation_models_pytorch")
    recipe = "conf=seg_folder", f"data.root={make_set()}", *model, *TINY[2:], "train.steps=2"
    memfit("train", *recipe, "memory.micro_batch=2", "run_dir=run").succeeded()
    assert read_json("run/summary.json")["plan"]["notes"] == []
    memfit("predict", "run_dir=run", "input=data/images/val").succeeded()
    assert Image.open("run/predictions/6.png").size == (32, 24)


def make_cityscapes(kind="labelIds"):
    for number in range(6):
        image, ids = scene(number, (32, 64), classes=34)
        split, stem = "train" if number < 3 else "val", f"ulm_{number:06}_000019"
        train_ids = np.full(34, 255, np.uint8)
        train_ids[[label_id for _, label_id, _ in CLASSES]] = range(19)
        save(f"city/leftImg8bit/{split}/ulm/{stem}_leftImg8bit.png", image)
        mask = ids if kind == "labelIds" else train_ids[ids]
        save(f"city/gtFine/{split}/ulm/{stem}_gtFine_{kind}.png", mask)


CITYSCAPES = "conf=seg_cityscapes", "model=unet", *TINY, "loss.top_k=64", "train.steps=30"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_miou_is_that_of_the_official_cityscapes_evaluation(monkeypatch):
    official = pytest.importorskip("cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling")
    make_cityscapes()
    memfit("train", *CITYSCAPES, "data.root=city", "run_dir=run").succeeded()
    submission = "input=city/leftImg8bit/val", "output=out", "predict.ids=cityscapes"
    memfit("predict", "run_dir=run", *submission).succeeded()
    for name, value in dict(
        evalInstLevelScore=False, quiet=True, exportFile="./official.json"
    ).items():
        monkeypatch.setattr(official.args, name, value)
    files = (sorted(map(str, Path(folder).rglob("*.png"))) for folder in ("out", "city/gtFine/val"))
    expected = official.evaluateImgLists(*files, official.args)["averageScoreClasses"]
    assert 0 < expected == pytest.approx(read_json("run/summary.json")["metrics"]["miou"], abs=1e-9)


@pytest.mark.slow
def test_cityscapes_is_found_in_each_of_its_forms(monkeypatch):
    def pixels(*overrides):
        memfit("check", "conf=seg_cityscapes", "data.crop=64", "run_dir=c", *overrides).succeeded()
        return read_json("c/check.json")["class_pixels"]

    memfit("train", "conf=seg_cityscapes").refused("cityscapes-dataset.com", "data.generated=true")
    make_cityscapes("labelTrainIds")
    expected = pixels("data.root=city")
    make_cityscapes()
    assert pixels("data.root=city/leftImg8bit") == expected
    monkeypatch.setenv("CITYSCAPES_DATASET", "city")
    assert pixels() == expected
    assert len(expected) == 19
