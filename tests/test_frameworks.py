"""Each framework ends with the same weights with memfit and without it."""

import copy
import os
import socket
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from memfit import Autoscaler, plan_of, wrap
from tests.autoscale.small import batch, net
from tests.forks import process_context
from tests.parity import assert_same, cross_entropy, images, plain_step, seed_everything
from tests.test_examples import example

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict(enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")


def data(dtype=torch.float64):
    inputs, masks = batch(16)
    return TensorDataset(inputs.to(dtype), masks % 3)


def dropping():
    return net(torch.nn.Dropout(0.2))


def with_and_without(run, build=dropping, tolerance=1e-9):
    """`run(model, name)` trains it. Returns the weights that it ends with."""
    states = []
    for name in ("plain", "wrapped"):
        seed_everything(0)
        model = build()
        before = copy.deepcopy(model.state_dict())
        run(wrap(model, micro_batch=3) if name == "wrapped" else model, name)
        states.append(model.state_dict())
    assert_same(states[1], states[0], tolerance)
    assert (
        max((before[key] - states[1][key]).abs().max() for key in before if "weight" in key)
        > 3 * tolerance
    )
    assert plan_of(model) is not None
    return states[1]


def in_float32():
    return dropping().float()


def lightning_run(folder, dtype=torch.float64, resumed=True, **options):
    train = example("wrap_lightning")["train"]
    options |= QUIET | dict(enable_checkpointing=False, num_sanity_val_steps=1)

    def run(model, name):
        trainer = train(model, data(dtype), **options)
        if resumed:
            trainer.save_checkpoint(file := folder / f"{name}.ckpt")
            train(model, data(dtype), epochs=2, resume=file, **options)

    return run


def test_lightning_and_its_resume(tmp_path):
    pytest.importorskip("lightning")
    with_and_without(lightning_run(tmp_path, precision="64-true"))
    assert b"memfit" not in (tmp_path / "wrapped.ckpt").read_bytes()


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_in_16_bits(precision, tmp_path):
    plugins = pytest.importorskip("lightning.pytorch.plugins")

    def run(model, name):
        scaler = torch.amp.GradScaler("cpu", 256) if precision == "16-mixed" else None
        plugin = plugins.MixedPrecision(precision, "cpu", scaler)
        lightning_run(tmp_path, torch.float32, False, plugins=[plugin])(model, name)

    with_and_without(run, in_float32, 1e-3)


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(True)
    module.state.GradientState._reset_state()


def accelerate_run(folder, dtype=torch.float64, **options):
    train = example("wrap_accelerate")["train"]

    def run(model, name):
        accelerator = train(model, data(dtype), cpu=True, **options)
        accelerator.save_state(folder / name)
        accelerator.wait_for_everyone()
        train(model, data(dtype), resume=folder / name, cpu=True, **options)

    return run


def test_accelerate_and_its_resume(accelerate, tmp_path):
    with_and_without(accelerate_run(tmp_path))


@pytest.fixture
def scalers(accelerate, monkeypatch):
    """Accelerate makes a GradScaler only for a GPU."""
    start, made = accelerate.Accelerator.__init__, []

    def with_a_scaler(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.scaler = torch.amp.GradScaler("cpu", 256, growth_interval=1)
        self.unscale_gradients = lambda: [
            self.scaler.unscale_(o.optimizer) for o in self._optimizers
        ]
        made.append(self.scaler)

    monkeypatch.setattr(accelerate.Accelerator, "__init__", with_a_scaler)
    return made


def test_accelerate_in_bf16_with_a_scaler(scalers, tmp_path):
    with_and_without(
        accelerate_run(tmp_path, torch.float32, mixed_precision="bf16"), in_float32, 2e-3
    )
    assert scalers[-1].get_scale() > 256


def test_accelerates_optimizer_is_left_as_it_is_and_moves_the_weights(accelerate):
    """L1, and L4."""
    model = net().float()
    optimizer, before = torch.optim.Adam(model.parameters()), model[0].weight.detach().clone()
    model, optimizer = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(
        model, optimizer
    )
    groups, (inputs, masks) = optimizer.param_groups, batch()
    Autoscaler(model, cross_entropy, optimizer=optimizer, micro_batch=2).backward(
        inputs.float(), masks
    )
    assert (optimizer.param_groups is groups, optimizer.state) == (True, {})
    optimizer.step()
    assert (model[0].weight != before).all()


def test_the_autoscaler_refuses_to_bypass_accelerates_accumulation(accelerate):
    """L3."""
    model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4).prepare(net())
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps=4.*memfit\.wrap"):
        Autoscaler(model, cross_entropy).backward(*batch())


def segformer():
    import transformers

    sizes = dict(depths=[1] * 4, hidden_sizes=[4, 8, 10, 16], decoder_hidden_size=8)
    return transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig(num_labels=2, **sizes)
    )


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_the_hugging_face_trainer_and_its_resume(bf16, accelerate, tmp_path, request):
    scalers = request.getfixturevalue("scalers") if bf16 else []
    pytest.importorskip("transformers")
    train, dtype = example("wrap_transformers")["train"], torch.float32 if bf16 else torch.float64
    pictures = images(16, 3, 32, 32).to(dtype)
    samples = [{"pixel_values": x, "labels": (x[0] > x[1]).long(), "unused": 1} for x in pictures]
    options = dict(use_cpu=True, bf16=bf16, optim="sgd", learning_rate=0.5, disable_tqdm=True)
    losses = []

    def run(model, name):
        train(model, samples, folder := tmp_path / name, max_steps=2, **options)
        losses.append(train(model, samples, folder, True, max_steps=4, **options).evaluate())

    with_and_without(run, lambda: segformer().to(dtype), 2e-3 if bf16 else 1e-9)
    assert not bf16 or scalers[-1].get_scale() > 256
    assert losses[1]["eval_loss"] == pytest.approx(
        losses[0]["eval_loss"], rel=0.02 if bf16 else 1e-6
    )


@pytest.mark.parametrize("bf16", [False, True])
def test_monais_trainer_and_its_resume(bf16, tmp_path, monkeypatch):
    pytest.importorskip("ignite")
    monai, trainer_for = pytest.importorskip("monai"), example("wrap_monai")["trainer_for"]
    dtype = torch.float32 if bf16 else torch.float64
    volumes = [monai.data.MetaTensor(x) for x in images(8, 1, 8, 8, 8).to(dtype)]
    samples = [{"image": x, "label": (x > x.mean()).long()} for x in volumes]

    def run(model, name):
        first, second = trainer_for(model, samples), trainer_for(model, samples, epochs=2)
        if bf16:  # MONAI's own autocast and scaler are CUDA's.
            first.amp, scaler = True, torch.amp.GradScaler("cpu", 256, growth_interval=1)
            monkeypatch.setattr(torch.cuda.amp, "GradScaler", lambda: scaler)
        with torch.autocast("cpu", enabled=bf16, cache_enabled=False):
            first.run()
        assert not bf16 or first.scaler.get_scale() > 256
        parts = [{"net": model, "optimizer": t.optimizer, "trainer": t} for t in (first, second)]
        torch.save({key: part.state_dict() for key, part in parts[0].items()}, tmp_path / name)
        monai.handlers.CheckpointLoader(tmp_path / name, parts[1]).attach(second)
        second.run()
        assert second.state.iteration == 4

    def build():
        return monai.networks.nets.UNet(3, 1, 2, (4, 8), (2,), norm="batch").to(dtype)

    with_and_without(run, build, 4e-4 if bf16 else 1e-9)


def join(rank, port):
    """As torchrun would start it."""
    place = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=rank, LOCAL_RANK=rank)
    place |= dict(WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, GROUP_RANK=0, TORCHELASTIC_RUN_ID="test")
    place |= dict(GLOO_SOCKET_IFNAME="lo") if sys.platform == "linux" else {}
    os.environ.update({key: str(value) for key, value in place.items()})
    torch.set_num_threads(1)


def on_two_processes(rank, folder):
    import lightning

    options = dict(devices=2, strategy="ddp", precision="64-true")
    states = [
        with_and_without(accelerate_run(folder)),
        with_and_without(lightning_run(folder, **options)),
    ]

    seed_everything(0)  # L2: an Autoscaler inside the module that Lightning replicates.
    code = example("lightning_module")
    module, (inputs, masks) = code["Segmenter"]("auto").double(), batch(8, side=16)
    twin, masks = copy.deepcopy(module.model), masks % 2
    loader = DataLoader(TensorDataset(inputs[4 * rank :][:4], masks[4 * rank :][:4]), batch_size=4)
    options |= QUIET | dict(logger=False, enable_checkpointing=False, use_distributed_sampler=False)
    lightning.Trainer(max_epochs=1, **options).fit(module, loader)
    plain_step(twin, cross_entropy, inputs, masks)
    torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
    torch.optim.SGD(twin.parameters(), lr=0.05).step()
    assert_same(module.model.state_dict(), twin.state_dict())
    return [state["0.weight"].tolist() for state in states]


@pytest.mark.slow
def test_lightning_and_accelerate_on_two_processes(accelerate, tmp_path):
    pytest.importorskip("lightning")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, context = server.getsockname()[1], process_context("accelerate", "lightning")
    with (
        ProcessPoolExecutor(1, context, join, (0, port)) as first,
        ProcessPoolExecutor(1, context, join, (1, port)) as second,
    ):
        futures = [
            pool.submit(on_two_processes, *job)
            for pool, job in ((first, (0, tmp_path)), (second, (1, tmp_path)))
        ]
        assert futures[0].result(300) == futures[1].result(300)
