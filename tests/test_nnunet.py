"""nnU-Net finds our trainer, and takes its own steps through it."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.parity import assert_same, images, labels

pytest.importorskip("nnunetv2")
pytestmark = pytest.mark.filterwarnings("ignore")

ARCHITECTURE = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet",
    "arch_kwargs": {
        "n_stages": 3,
        "features_per_stage": [4, 8, 8],
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [[3] * 3] * 3,
        "strides": [[1] * 3, [2] * 3, [2] * 3],
        "n_blocks_per_stage": [1] * 3,
        "n_conv_per_stage_decoder": [1] * 2,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
    },
    "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
}
CONFIGURATION = dict(
    data_identifier="data", batch_size=2, batch_dice=True, architecture=ARCHITECTURE
)
PLANS = dict(dataset_name="Dataset001_A", plans_name="plans", continue_training=False)
DATASET = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "a": 1, "b": 2}}


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    folder = subprocess.check_output([sys.executable, "-m", "memfit.nnunet"], text=True).strip()
    monkeypatch.setenv("nnUNet_extTrainer", folder)
    for name in ("preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path))
    (data := tmp_path / "Dataset001_A" / "data").mkdir(parents=True)
    (data / "case.b2nd").touch()

    def build(name):
        torch.manual_seed(0)
        plans = copy.deepcopy(PLANS | {"configurations": {"3d": CONFIGURATION}})
        built = recursive_find_trainer_class_by_name(name)(
            plans, "3d", 0, DATASET, torch.device("cpu")
        )
        built.initialize()
        built.network.double()
        return built

    return build


@pytest.mark.slow
def test_its_steps_and_validation_are_the_stock_trainers(trainer, monkeypatch, capsys):
    from nnunetv2.training.loss import dice

    monkeypatch.setenv("MEMFIT_BUDGET", "min")
    # Its Dice adds up in float32, whose rounding would depend on the plan.
    monkeypatch.setattr(dice, "torch", SimpleNamespace(**vars(torch) | {"float32": torch.float64}))
    masks = labels(2, (1, 32, 16, 16), 3) % 3
    batch = {"data": images(2, 1, 32, 16, 16), "target": [masks, masks[..., ::2, ::2, ::2]]}
    states = []
    for name in ("nnUNetTrainer", "nnUNetTrainerMemfit"):
        each = trainer(name)
        results = [each.train_step(batch) for _ in range(3)]
        with torch.no_grad():
            results.append(each.validation_step(batch))
        losses = torch.tensor([float(result["loss"]) for result in results], dtype=torch.float64)
        states.append({"losses": losses, **each.network.state_dict()})
    assert_same(states[1], states[0])
    assert "Plan: gradient accumulation 2 × 1" in capsys.readouterr().out


def test_a_budget_that_is_none_names_its_variable(trainer, monkeypatch):
    monkeypatch.setenv("MEMFIT_BUDGET", "plenty")
    with pytest.raises(ValueError, match="MEMFIT_BUDGET: 'plenty' is not a memory budget"):
        trainer("nnUNetTrainerMemfit")
