"""What published recipes need: groups, frozen parts, an average, other losses and optimisers."""

import csv
import json
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler
from memfit.config.training import OptimSettings
from memfit.data.splitting import folds_of
from memfit.errors import UserError
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.loss_building import build_loss
from memfit.training.optimisation import build_optimizer
from tests.pages.documents import SPEC, make_pages
from tests.pose.animals import make_project
from tests.runs import (
    TINY,
    check,
    config,
    make_set,
    memfit,
    pasted,
    read_json,
    save,
    scene,
    task_for,
    train,
    weights,
    workload_of,
)

TWO_HEADS = f"model._target_={__name__}.TwoHeads", "model.stride=2"


class TwoHeads(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.head, self.aux = nn.Conv2d(4, num_classes, 1), nn.Conv2d(4, num_classes, 1)

    def forward(self, images):
        features = self.stem(images)
        return {"out": self.head(features), "aux": self.aux(features)}


def train_two_heads(run, *overrides):
    place = f"data.root={make_set()}", f"run_dir={run}", *TINY[2:], "train.steps=2"
    return memfit("train", "conf=seg_folder", *TWO_HEADS, *place, *overrides)


def rates(network, **settings):
    optimizer = build_optimizer(OptimSettings(lr=1, weight_decay=1, **settings), network, {})
    own = {w: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for w in g["params"]}
    return {name: own.get(weight) for name, weight in network.named_parameters()}


def test_the_first_group_that_matches_counts():
    groups = [dict(match="head", lr_mult=10), dict(match="stem|head", decay_mult=0.5)]
    found = rates(TwoHeads(2), groups=groups, decay_norms_and_biases=False, frozen=["aux"])
    assert (found["head.weight"], found["head.bias"]) == ((10, 1), (10, 0))
    assert (found["stem.0.weight"], found["stem.1.weight"]) == ((1, 0.5), (1, 0))
    assert found["aux.weight"] is None
    with pytest.raises(UserError, match=r"decoder is in no weight's name.*stem\.0"):
        rates(TwoHeads(2), groups=[dict(match="decoder")])


def test_layer_decay_is_timms():
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", depth=3)
    groups = pytest.importorskip("timm.optim").param_groups_layer_decay(model, layer_decay=0.5)
    theirs = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    theirs |= dict.fromkeys(
        model.norm.parameters(), 1
    )  # As BEiT has it. timm has it a layer lower.
    ours = rates(model, layer_decay=0.5)
    assert {name: rate for name, (rate, _) in ours.items()} == {
        name: theirs[weight] for name, weight in model.named_parameters()
    }


@pytest.mark.slow
def test_groups_and_frozen_parts_hold_through_training_and_validation():
    overrides = (
        "optim.frozen=[stem]",
        "optim.groups=[{match:aux,lr_mult:0}]",
        "loss.aux_weights=[1]",
    )
    train_two_heads("start", "optim.lr=0", *overrides).succeeded()
    train_two_heads("run", "train.val_every=1", "memory.budget=min", *overrides).succeeded()
    changed = {k for k, w in weights("run").items() if not torch.equal(w, weights("start")[k])}
    assert changed == {"head.weight", "head.bias"}
    assert not weights("run")["stem.1.running_mean"].any()


@pytest.mark.slow
def test_an_output_without_a_loss_draws_a_warning_with_its_remedy():
    text = train_two_heads("before", "optim.weight_decay=0").succeeded().text
    assert text.count("aux gets no loss") == 1
    text = train_two_heads("after", pasted(text, "loss.aux_weights")).succeeded().text
    assert "gets no loss" not in text
    assert not torch.equal(weights("before")["aux.bias"], weights("after")["aux.bias"])
    text = train_two_heads("wrong", "loss.aux_weights=[0.3,0.2]").refused("1 auxiliary").text
    assert pasted(text, "loss.aux_weights") == "loss.aux_weights=[0.3]"


def test_the_auxiliary_loss_is_torchvisions():
    task = task_for(*TWO_HEADS, "loss.aux_weights=[0.4]", "loss.name=cross_entropy")
    work = workload_of(task)
    images, masks = work.example(2, (15, 17))
    outputs = work.network(F.pad(images, (0, 1, 0, 1), "replicate"))
    main, aux = (
        F.interpolate(x, (16, 18), mode="bilinear")[..., :15, :17] for x in outputs.values()
    )
    expected = sum(
        w * F.cross_entropy(x, masks.long(), ignore_index=IGNORE)
        for w, x in ((1, main), (0.4, aux))
    )
    torch.testing.assert_close(work.loss_fn(work.model(images), masks), expected)


@pytest.mark.slow
def test_the_average_is_validated_stored_and_resumed():
    overrides = "optim.schedule=constant", "train.val_every=1"
    make_set()
    steps = []
    for count, rate in ((1, 0), (1, 0.01), (2, 0.01), (3, 0.01)):
        run = f"plain{len(steps)}"
        train("data", run, *overrides, f"train.steps={count}", f"optim.lr={rate}").succeeded()
        steps.append(weights(run))
    overrides += "optim.ema_decay=0.2", "optim.lr=0.01"
    train("data", "run", *overrides).succeeded()
    train("data", "run", *overrides, "train.steps=3", "resume=true").succeeded()
    key = next(iter(steps[0]))
    expected = steps[0][key]
    for decay, step in zip((0.1, 2 / 11, 0.2), steps[1:], strict=True):
        expected = decay * expected + (1 - decay) * step[key]
    torch.testing.assert_close(weights("run")[key], expected)
    trained = torch.load("run/last.pt", weights_only=True)["average"]["trained"]
    torch.testing.assert_close(trained, steps[3], rtol=0, atol=0)
    memfit("eval", "run_dir=run", "checkpoint=last").succeeded()
    assert read_json("run/eval.json")["metrics"] == read_json("run/summary.json")["metrics"]


def built(*overrides):
    return build_loss(config(*overrides).loss, [1, 1, 1, 1]).double()


def batch():
    masks = torch.randint(4, (4, 9, 7))
    return torch.randn(4, 4, 9, 7).double().requires_grad_(), masks.masked_fill(masks == 3, IGNORE)


def test_lovasz_is_smps():
    from segmentation_models_pytorch.losses import LovaszLoss

    logits, masks = batch()
    ours = built("loss.name=lovasz")(logits, masks)
    theirs = LovaszLoss("multiclass", ignore_index=IGNORE)(logits.float(), masks)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6, check_dtype=False)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, logits) for x in (ours, theirs)), rtol=1e-3, atol=1e-7
    )


@pytest.mark.parametrize(("threshold", "least"), [(0.3, 2), (0.01, 20), (0.01, 1000)])
def test_ohem_keeps_the_doubtful_pixels_and_at_least_so_many(threshold, least):
    logits, masks = batch()
    losses = F.cross_entropy(logits, masks, ignore_index=IGNORE, reduction="none")[masks != IGNORE]
    count = max(int(((-losses).exp() < threshold).sum()), 4 * least)
    loss = built(
        "loss.name=ohem", f"loss.ohem_threshold={threshold}", f"loss.ohem_min_kept={least}"
    )
    torch.testing.assert_close(loss(logits, masks), losses.sort(descending=True)[0][:count].mean())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lovasz", "ohem"])
def test_the_new_losses_are_split_exactly_and_bear_an_ignored_batch(name):
    memfit("verify", "conf=seg_folder", *TINY, f"loss.name={name}").succeeded()
    model, loss = nn.Conv2d(3, 4, 1).double(), built(f"loss.name={name}")
    masks = torch.full((2, 8, 8), IGNORE)
    assert (
        Autoscaler(model, loss, budget="min").backward(torch.randn(2, 3, 8, 8).double(), masks) == 0
    )
    assert not model.weight.grad.any()


@pytest.mark.parametrize(
    "target", ["torch.nn.CrossEntropyLoss", "torch.nn.functional.cross_entropy"]
)
def test_your_own_loss_gets_its_arguments_and_the_ignored_value(target):
    logits, masks = batch()
    loss = built(f"loss._target_={target}", "loss.args.label_smoothing=0.1")
    expected = F.cross_entropy(logits, masks, ignore_index=IGNORE, label_smoothing=0.1)
    assert loss(logits, masks.short()) == expected


@pytest.mark.slow
def test_your_own_optimiser():
    own = "optim._target_=torch.optim.SGD", "optim.args.momentum=0.5"
    train(make_set(), "own", *own).succeeded()
    train("data", "ours", "optim.name=sgd", "optim.momentum=0.5").succeeded()
    torch.testing.assert_close(weights("own"), weights("ours"), rtol=0, atol=0)
    train("data", "run", "optim._target_=torch.optim.LBFGS", "optim.weight_decay=0").refused(
        "LBFGS"
    )


def test_a_crop_is_drawn_again_while_one_class_fills_it():
    mask = np.zeros((32, 64), np.uint8)
    mask[:, 32:] = 1
    save("data/images/0.png", scene(0, (32, 64))[0])
    save("data/masks/0.png", mask)
    shares = []
    for limit in (1, 0.9):
        task = task_for("data.root=data", "data.crop=16", f"augment.max_class_share={limit}")
        crops = task.samples(task.check())
        shares.append(np.mean([0.05 < crops.augmented(n, 0)[1].mean() < 0.95 for n in range(60)]))
    assert shares[0] < 0.5
    assert shares[1] > 0.9


@pytest.mark.slow
def test_a_short_side_scales_each_image_by_itself():
    for number, size in enumerate([(24, 32), (96, 64), (10, 200)]):
        for folder, pixels in zip(("images", "masks"), scene(number, size), strict=True):
            save(f"data/{folder}/{number}.png", pixels)
    data = config("data.short_side=48").data
    assert [data.scale_of(size) for size in [(24, 32), (96, 64), (10, 200)]] == [2, 0.75, 0.96]
    train("data", "run", "data.short_side=48").succeeded()


def test_folds_keep_groups_and_copies_together():
    names = [f"p{n // 3}_{n}" for n in range(30)]
    digests = ["same" if n in (0, 29) else "" for n in range(30)]
    folds = folds_of(names, [name[:2] for name in names], digests, 4, 0)
    assert sorted(name for fold in folds for name in fold) == sorted(names)
    assert sorted(map(len, folds)) == [6, 6, 9, 9]
    assert all(len(fold & {"p0_0", "p0_1", "p9_29", "p9_27"}) in (0, 4) for fold in folds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conf", "make", "count"),
    [("seg_folder", make_set, 8), ("pose_single", make_project, 12), ("seg_pages", make_pages, 4)],
)
def test_each_sample_is_validated_once(conf, make, count):
    root, more = make(), [SPEC] * (conf == "seg_pages")
    folds = [check(root, "data.folds=3", f"data.fold={n}", *more, conf=conf) for n in range(3)]
    names = [name for fold in folds for name in fold["held_out"]]
    assert len(names) == len(set(names)) == count


@pytest.mark.slow
def test_a_sweep_over_folds_reports_their_mean():
    place = f"data.root={make_set()}", "run_dir=sweep", *TINY, "train.steps=1", "data.folds=3"
    text = memfit("train", "-m", "conf=seg_folder", *place, "data.fold=0,1,2").succeeded().text
    scores = [read_json(f"sweep/{n}/summary.json")["best"]["score"] for n in range(3)]
    (row,) = csv.DictReader(Path("sweep/folds.csv").read_text().splitlines())
    assert float(row["mean"]) == pytest.approx(statistics.mean(scores))
    assert float(row["deviation"]) == pytest.approx(statistics.stdev(scores))
    assert f"{statistics.mean(scores):.4f}" in text
    memfit("eval", "run_dir=sweep/1").succeeded()
    assert read_json("sweep/1/eval.json")["metrics"]["miou"] == scores[1]


@pytest.mark.slow
def test_mlflow_gets_one_run_through_a_resume(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    import mlflow

    train(make_set(), "run", "logger=mlflow").succeeded()
    train("data", "run", "logger=mlflow", "train.steps=3", "resume=true").succeeded()
    (run,) = mlflow.search_runs(experiment_names=["memfit"], output_format="list")
    losses = mlflow.MlflowClient().get_metric_history(run.info.run_id, "train/loss")
    assert sorted(metric.step for metric in losses) == [1, 2, 3]
    assert run.data.metrics["val/miou"] == read_json("run/summary.json")["metrics"]["miou"]
    assert (run.data.params["train.batch_size"], run.info.status) == ("4", "FINISHED")
    train("data", "lost", "logger=mlflow", "optim.lr=1e30", "train.steps=30").refused("diverged")
    runs = mlflow.search_runs(experiment_names=["memfit"], output_format="list")
    assert sorted(run.info.status for run in runs) == ["FAILED", "FINISHED"]


def test_wandb_offline(monkeypatch):
    for name, value in dict(MODE="offline", ERROR_REPORTING="false", CONSOLE="off").items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("wandb_home").absolute()))
    import wandb

    try:
        assert "Warning: logger" not in train(make_set(), "run", "logger=[wandb]").succeeded().text
    finally:
        wandb.teardown()
    (file,) = Path("run/wandb").glob("offline-*/*.wandb")
    miou = read_json("run/summary.json")["metrics"]["miou"]
    assert b"val/miou" in file.read_bytes()
    assert json.dumps(miou)[:10].encode() in file.read_bytes()
    assert list(Path("run").glob("events.out.*"))
