"""Programs that know nothing of memfit. `python -m tests.run.programs NAME ...` saves NAME.pt."""

import copy
import os
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from tests.autoscale.loops import LOOPS, dropping, energy, usual
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.worlds import World
from tests.parity import cross_entropy, descend, seed_everything


def named(name, model=None):
    """The report tells models apart by their classes."""
    return type(name, (nn.Sequential,), {})(*(model or net()))


def trained(model, loop=usual, steps=2):
    results = []
    for step in range(steps):
        results.append(World(model).state(None, loop(model, step)))
        descend(model)
    return results


def in_every_loop(name):
    return [trained(named(name, dropping()), loop) for loop in LOOPS]


def with_a_patched_forward(name):
    model = named(name)
    model.forward = partial(lambda forward, x: forward(x).tanh(), model.forward)
    return trained(model)


def calling_a_child(name):
    owner = nn.ModuleDict({"net": named(name), "loss": nn.CrossEntropyLoss(ignore_index=255)})
    return trained(owner, lambda _, step: owner.loss(owner.net(batch()[0]), batch()[1]).backward())


def calling_a_slice(name):
    return trained(named(name), lambda model, step: energy(model[:4](batch()[0])).backward(), 4)


def probing_and_rebuilding(name):
    probed = named(name)
    probed.stride = 16 / probed(torch.zeros(1, 3, 16, 16).double()).shape[2]
    model = named(name)
    model.load_state_dict(probed.state_dict())
    return trained(model)


def pickling_whole_modules(name):
    model = nn.Sequential(named(name))
    trained(model[0])
    usual(model := net(), 0)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = torch.zeros(()).expand(tensor.shape)
    return b"memfit" in pickle.dumps(model), [sorted(vars(each)) for each in model.modules()]


def with_an_average_and_a_sanity_check(name):
    model = named(name)
    average, scores = torch.optim.swa_utils.AveragedModel(model), []
    optimizer = torch.optim.AdamW(model.parameters(), eps=0.1)
    for step in range(3):
        with torch.inference_mode():
            logits = F.interpolate(average.eval()(batch()[0]), scale_factor=4)
            scores.append(logits.softmax(1).amax(1).mean().item())
        optimizer.zero_grad()
        usual(model, step)
        optimizer.step()
        average.update_parameters(model)
    return scores, average.state_dict()


def with_a_teacher_and_a_critic(name):
    models = nn.ModuleList([named(name), net().eval(), net(), net().requires_grad_(False)])
    student, teacher, critic, perceptual = models

    def loop(models, step):
        with torch.no_grad():
            wanted = teacher(inputs := batch(seed=step)[0])
        made = student(inputs)
        (energy(critic(wanted) - 1) + energy(critic(made.detach()))).backward()
        descend(critic)
        (energy(critic(made) - 1) + energy(perceptual(made) - wanted)).backward()

    return trained(models, loop)


class Noisy(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad += torch.randn_like(weight)
        super().step()


def with_an_optimiser_that_draws(name):
    optimizer = Noisy((model := named(name)).parameters())
    return trained(model, lambda model, step: (usual(model, step), optimizer.step()))


def stepping_inside_a_call(name):
    class Trainer(nn.ModuleList):
        def forward(self, step):
            loss = usual(self[0], step)
            optimizer.step()
            return loss

    trainer = Trainer([named(name)])
    optimizer = torch.optim.Adam(trainer.parameters(), eps=0.1)
    return trained(trainer, lambda trainer, step: trainer(step), 3)


def predicting_in_threads(name):
    class Ensemble(nn.ModuleList):
        def forward(self, x):
            with ThreadPoolExecutor(2) as pool:
                return sum(pool.map(torch.no_grad()(lambda member: member(x)), self))

    with torch.no_grad():
        predicted = Ensemble([net(), net()]).eval()(batch()[0])
    return predicted, trained(named(name))


def exporting_after_validation(name):
    results, model, inputs = trained(named(name)), net().eval(), batch()[0]
    with torch.no_grad():
        outputs = [model(inputs)]
        exported = torch.export.export(model, (inputs,)).module()
        scripts = torch.jit.trace(model, inputs), torch.jit.script(model)
        return results, outputs + [each(inputs) for each in (exported, *scripts)]


def loading_in_workers(name):
    model, results = named(name), []
    for _ in range(2):
        with torch.no_grad():
            results.append(F.interpolate(model.eval()(batch()[0]), scale_factor=3).sum())
        for inputs, masks in DataLoader(TensorDataset(*batch(10)), 5, num_workers=1):
            cross_entropy(model.train()(inputs), masks).backward()
    return results, World(model).state(None, None)


IN_ONE_PROCESS = [
    *(in_every_loop, with_a_patched_forward, calling_a_child, calling_a_slice),
    *(probing_and_rebuilding, pickling_whole_modules, with_an_average_and_a_sanity_check),
    *(with_a_teacher_and_a_critic, with_an_optimiser_that_draws, stepping_inside_a_call),
    *(predicting_in_threads, exporting_after_validation, loading_in_workers),
]


def _compiled(name, way):
    """It also writes down how often compiled code has run."""
    runs, model = [], named(name, net(Apply(lambda x, layer: nn.Softmax(1)(x))))

    def backend(graph, examples):
        return lambda *args: (runs.append(1), graph(*args))[1]

    def loss(inputs, masks):
        return cross_entropy(model(inputs), masks)

    options = dict(backend=backend, fullgraph=True)
    if way == "function":
        loss = torch.compile(**options)(loss)
    elif way == "module":
        model = torch.compile(model, **options)
    else:
        model.compile(**options)
    results = trained(model, lambda _, step: loss(*batch(seed=step)).backward(), 4)
    torch.save(len(runs), f"{name}.runs")
    return results


def a_compiled_module(name):
    return _compiled(name, "module")


def a_compiled_function(name):
    return _compiled(name, "function")


def a_module_compiled_in_place(name):
    return _compiled(name, "in place")


def _rank(rank, name):
    store = f"file://{os.getcwd()}/store" if "RANK" not in os.environ else None
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    seed_everything(0)
    model = DistributedDataParallel(named(name))
    results = trained(model, lambda model, step: usual(model, step + 10 * rank), 3)
    torch.save(results, f"{name}-{rank}.pt")
    torch.distributed.destroy_process_group()


def spawning(name):
    torch.multiprocessing.spawn(_rank, (name,), 2)


def under_torchrun(name):
    _rank(int(os.environ["RANK"]), name)


def _samples():
    inputs, masks = batch(16)
    return TensorDataset(inputs, masks % 3)


_QUIET = dict(enable_progress_bar=False, enable_checkpointing=False, accelerator="cpu")


def under_lightning(name):
    from examples.wrap_lightning import train

    train(model := named(name), _samples(), precision="64-true", **_QUIET)
    return model.state_dict()


def under_accelerate(name):
    from examples.wrap_accelerate import train

    train(model := named(name), _samples(), cpu=True)
    return model.state_dict()


def under_monai(name):
    from examples.wrap_monai import trainer_for

    model = named(name, [nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.Conv3d(4, 2, 1)])
    volumes = torch.randn(8, 1, 8, 8, 8).double()
    trainer_for(model.double(), [{"image": x, "label": (x > 0).long()} for x in volumes]).run()
    return model.state_dict()


def under_the_hugging_face_trainer(name):
    from examples.wrap_transformers import train
    from tests.test_frameworks import segformer

    pictures, model = torch.randn(16, 3, 32, 32).double(), segformer().double()
    model.__class__.__name__ = name
    samples = [{"pixel_values": x, "labels": (x[0] > x[1]).long()} for x in pictures]
    trainer = train(model, samples, "out", max_steps=2, use_cpu=True, optim="sgd", learning_rate=1)
    return model.state_dict(), round(trainer.evaluate()["eval_loss"], 5)


def on_the_simulated_gpu(name):
    """It saves the device's own peak over all of it: steps, updates, averaging and validation."""
    from memfit.autoscale.device import accelerator
    from tests import simulated

    device, accelerator.calibrate = simulated.plug_in(), simulated.fixed_rates()
    layers = [layer for _ in range(4) for layer in net(nn.Tanh())[:3] + nn.Sequential(net()[-1])]
    model = named(name, [*layers, nn.Conv2d(3, 24, 1, stride=4)]).double().to(device)
    average, optimizer = copy.deepcopy(model).eval(), torch.optim.AdamW(model.parameters(), eps=1)
    inputs, masks = (tensor.to(device) for tensor in batch(16, side=64))
    scores = []
    for _ in range(2):
        with torch.no_grad():
            logits = F.interpolate(average(inputs), size=masks.shape[1:], mode="bilinear")
            scores += [
                cross_entropy(logits, masks).item(),
                (logits.argmax(1) == masks).sum().item(),
            ]
        cross_entropy(F.interpolate(model(inputs), size=masks.shape[1:]), masks).backward()
        optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
                ours.lerp_(theirs, 0.5)
    torch.save(simulated.counter("peak"), "peak")
    return scores, average.cpu().state_dict()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:]:
        seed_everything(0)
        if (result := globals()[name](name)) is not None:
            torch.save(result, f"{name}.pt")
