"""Frameworks, unedited programs and the command line, with weights that exceed the budget."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from memfit import plan_of, wrap
from tests import simulated
from tests.autoscale.large import (
    adamw,
    assert_same_weights,
    sentences,
    transformer,
    weight_bytes,
    word_loss,
)
from tests.parity import assert_same
from tests.run.commands import with_and_without
from tests.runs import make_set, memfit, read_json, train, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BUDGET, CPU = weight_bytes(transformer()) * 7 // 8, torch.device("cpu")


def with_lightning(network, device, **options):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return word_loss(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return adamw(self)

    class Accelerator(lightning.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    strategy = lightning.strategies.SingleDeviceStrategy(device, Accelerator())
    quiet = dict(enable_progress_bar=False, enable_model_summary=False, logger=False)
    options = dict(precision="64-true", gradient_clip_val=0.1, enable_checkpointing=False)
    (module := Module()).network = network
    loader = DataLoader(TensorDataset(*sentences(0, 8)), 4)
    for epochs, resume in ((1, None), (2, "saved.ckpt")):
        trainer = lightning.Trainer(strategy=strategy, max_epochs=epochs, **quiet, **options)
        trainer.fit(module, loader, loader, ckpt_path=resume)
        trainer.save_checkpoint("saved.ckpt")


def with_the_trainer(network, device):
    transformers, accelerate = map(pytest.importorskip, ("transformers", "accelerate"))

    def on_our_device(arguments):
        arguments._setup_devices  # noqa: B018
        accelerate.PartialState().device = device
        return device

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **more):
            return word_loss(model(inputs["words"]), inputs["labels"])

    samples = [dict(words=a, labels=b) for a, b in zip(*sentences(0, 16), strict=True)]
    options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, max_grad_norm=0.1)
    options |= dict(learning_rate=1e-2, adam_epsilon=1e-4, save_steps=2, report_to=[], use_cpu=True)
    patch = pytest.MonkeyPatch()
    patch.setattr(transformers.TrainingArguments, "device", property(on_our_device))
    try:
        for epochs in (1, 2):
            arguments = transformers.TrainingArguments(
                "saved", num_train_epochs=epochs, remove_unused_columns=False, **options
            )
            Trainer(network, arguments, train_dataset=samples).train(epochs > 1)
    finally:
        patch.undo()
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("fit", [with_lightning, with_the_trainer])
def test_a_framework_trains_and_resumes_within_the_budget(device, fit, tmp_path, monkeypatch):
    twin, model = transformer(), transformer()
    for each in (twin, model):  # safetensors refuses tied weights.
        each.embedding.weight = torch.nn.Parameter(each.head.weight.detach().clone())
    fit(twin, CPU)
    monkeypatch.chdir(tmp_path)
    fit(wrap(model, budget=BUDGET), device)
    assert_same_weights(model, twin)
    assert not twin.head.weight.equal(transformer().head.weight)
    assert plan_of(model).offloaded_weight_bytes > BUDGET / 2
    assert device.type != "sim" or 0 < simulated.counter("peak") <= BUDGET


UNEDITED = """
import copy, torch
from memfit.autoscale.device import accelerator
from tests import simulated
from tests.autoscale.large import *
accelerator.calibrate = simulated.fixed_rates({ranks})
device = simulated.plug_in() if {on_gpu} else "cpu"
model = transformer().to(device)
average, optimizer = copy.deepcopy(model), adamw(model)

def after():
    for key, value in average.state_dict().items():
        value.lerp_(model.state_dict()[key], 0.5)
    with torch.no_grad():
        losses.append(float(word_loss(average(words), words)))

losses, words = [], sentences(9)[0].to(device)
train(model, optimizer, after=after)
ends = dict(enumerate(w.detach().cpu() for w in [*model.parameters(), *average.parameters()]))
torch.save(ends | dict(losses=torch.tensor(losses, dtype=torch.float64)), "ends.pt")
torch.save(simulated.counter("peak") if {on_gpu} else 0, "peak.pt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the simulated GPU is built for Linux")
@pytest.mark.parametrize(("on_gpu", "ranks"), [(False, ()), (True, ()), (True, (2, 3))])
def test_an_unedited_program_with_a_weight_average(on_gpu, ranks):
    """Each layout that a GPU prefers is tried first, and no trial counts as the program's step."""
    if on_gpu and (obstacle := simulated.obstacle()):
        pytest.skip(obstacle)
    report = with_and_without(["-c", UNEDITED.format(on_gpu=on_gpu, ranks=ranks)], str(BUDGET))
    assert (report["steps"], report["predictions"]) == (3, 3)
    assert_same(torch.load("ours/ends.pt"), torch.load("plain/ends.pt"))
    assert torch.load("ours/peak.pt") <= BUDGET
    assert report["peak_bytes"] <= BUDGET < report["plain_peak_bytes"] / 4


def test_the_command_line_trains_resumes_and_validates(sim):
    recipe = "model=unet", "model.width=32", "train.precision=fp64", "optim.ema_decay=0.5"
    recipe += "optim.name=adamw", "optim.eps=1e-4", "optim.clip_norm=0.1", "optim.schedule=constant"
    train(make_set(), "plain", *recipe, "train.steps=3").succeeded()
    budget = sum(tensor.nbytes for tensor in weights("plain").values()) * 5 // 2
    small = "device=sim", f"memory.budget={budget}"
    assert "weights on the host" in train("data", "run", *recipe, *small).succeeded().text
    memfit("train", "run_dir=run", "resume=true", "train.steps=3", *small).succeeded()
    assert_same(weights("run"), weights("plain"), 1e-7)
    assert 0 < read_json("run/summary.json")["peak_bytes"] <= budget
