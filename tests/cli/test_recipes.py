"""A recipe stays sound when its length changes, and another program's config gets a pointer."""

from pathlib import Path

import pytest
import yaml

from memfit.config.training import OptimSettings
from tests.runs import TINY, config, make_set, memfit


@pytest.mark.slow
@pytest.mark.parametrize(("more", "reaches"), [([], True), (["optim.warmup_steps=1500"], False)])
def test_a_warm_up_shrinks_with_the_run_unless_it_is_set_too(more, reaches):
    Path("a.yaml").write_text("defaults: [seg_folder]\noptim: {warmup_steps: 1500}")
    keys = "conf=a.yaml", f"data.root={make_set()}", *TINY, "run_dir=run", *more
    memfit("train", *keys, "train.steps=20").succeeded()
    optim = OptimSettings(**yaml.safe_load(Path("run/config.yaml").read_text())["optim"])
    assert (max(optim.rate(done, 20) for done in range(20)) == optim.lr) == reaches
    memfit("train", *keys, "train.steps=21", "resume=true").succeeded()


def test_resuming_nothing_does_not_train_the_demo():
    memfit("train", "run_dir=typo", "resume=true").refused("typo", "no run to resume")
    assert not Path("typo").exists()


def test_the_cityscapes_recipe_smooths_what_it_shrinks():
    assert config(conf="seg_cityscapes").augment.antialias


@pytest.mark.parametrize(
    ("name", "text", "recipe"),
    [
        ("hardnet.yml", "model: {arch: hardnet}\ntraining: {batch_size: 16}", "seg_cityscapes"),
        ("paddle.yml", "iters: 1000\ntrain_dataset: {type: Dataset}", "seg_folder"),
        ("mmseg.py", "_base_ = []", "seg_segformer"),
        ("nnUNetPlans.json", '{"plans_name": "a", "configurations": {}}', "seg_volumes"),
    ],
)
def test_another_programs_config_points_to_ours_and_to_memfit_run(name, text, recipe):
    Path(name).write_text(text)
    memfit("train", f"conf={name}").refused(recipe, "memfit run")
