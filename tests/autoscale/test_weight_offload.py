"""Weights, gradients and optimiser state on the host, under loops that stay as they are."""

import copy
import gc
import io
import logging

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from memfit import Autoscaler, BudgetError, estimate, plan_of, unwrap, wrap
from memfit.autoscale.device.host_tensor import is_offloaded
from memfit.autoscale.runtime import stores
from tests import simulated
from tests.autoscale.large import (
    WIDTH,
    adamw,
    assert_same_weights,
    sentences,
    train,
    transformer,
    weight_bytes,
    word_loss,
)
from tests.parity import assert_same

WEIGHTS = weight_bytes(transformer())
BUDGET = WEIGHTS * 7 // 8


@pytest.fixture(autouse=True)
def _without_repeats(caplog):
    yield
    assert [r.message for r in caplog.get_records("call") if "Out of memory" in r.message] == []


def stepping(interface, model, optimizer, budget=BUDGET, **options):
    """Return the `backward` for `train`, and a function that gives the plan."""
    if interface == "wrap":
        wrap(model, budget=budget, **options)
        return None, lambda: plan_of(model)
    auto = Autoscaler(model, word_loss, budget=budget, optimizer=optimizer, **options)
    return auto.backward, lambda: auto.plan


INTERFACES = pytest.mark.parametrize("interface", ["Autoscaler", "wrap"])
OPTIMISERS = {
    "AdamW": adamw,
    "foreach": lambda model: adamw(model, foreach=True, amsgrad=True),
    "fused": lambda model: adamw(model, fused=True),
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01),
}


@pytest.mark.parametrize(
    ("interface", "kind"), [("wrap", "AdamW"), *(("Autoscaler", kind) for kind in OPTIMISERS)]
)
def test_several_steps_with_clipping_end_on_the_plain_weights(device, interface, kind):
    twin, model = transformer(), transformer().to(device)
    train(twin, OPTIMISERS[kind](twin))
    weights, optimizer = list(model.parameters()), OPTIMISERS[kind](model)
    backward, plan = stepping(interface, model, optimizer)
    train(model, optimizer, backward)
    assert_same_weights(model, twin)
    assert plan().peak_bytes <= BUDGET < plan().offloaded_weight_bytes <= WEIGHTS
    assert plan().host_bytes >= 3 * plan().offloaded_weight_bytes
    assert all(new is old for new, old in zip(model.parameters(), weights, strict=True))
    assert {(w.device, w.dtype, isinstance(w, nn.Parameter)) for w in weights} == {
        (device, torch.float64, True)
    }


@INTERFACES
@pytest.mark.parametrize("micro_batch", [None, 1])
def test_the_budget_holds_through_the_update_and_weights_cross_three_times(
    sim, interface, micro_batch
):
    model = transformer().to(sim)
    optimizer = adamw(model)
    backward, plan = stepping(interface, model, optimizer, micro_batch=micro_batch)
    train(model, optimizer, backward, range(1))
    simulated.reset_peak()
    simulated.set_counters(transferred=0)
    train(model, optimizer, backward, range(2))
    assert 0.8 * plan().peak_bytes < simulated.counter("peak") <= plan().peak_bytes <= BUDGET
    assert simulated.counter("transferred") / 2 <= 3.5 * WEIGHTS
    assert simulated.counter("transferred") / 2 == pytest.approx(plan().transferred_bytes, rel=0.02)


def test_only_as_many_leave_as_the_budget_needs(device):
    shares = []
    for times in (1, 3, 8):
        model = transformer().to(device)
        optimizer = adamw(model)
        backward, plan = stepping("Autoscaler", model, optimizer, times * WEIGHTS)
        train(model, optimizer, backward, range(2))
        shares.append(weight_bytes_on_the_host(model) / WEIGHTS)
        assert shares[-1] == plan().offloaded_weight_bytes / WEIGHTS
        del model, optimizer, backward, plan
        gc.collect()
    assert 1 > shares[0] > 0.6 > shares[1] > 0.25 > shares[2] == 0


def weight_bytes_on_the_host(model):
    return sum(weight.nbytes for weight in model.parameters() if is_offloaded(weight))


@INTERFACES
def test_a_model_larger_than_the_gpu_never_has_to_fit_it(sim, interface):
    twin, model = transformer(), transformer()
    train(twin, adamw(twin))
    with simulated.plugged_in(capacity=BUDGET):
        wrap(model, budget="auto").to(sim)
        optimizer = adamw(model)
        auto = Autoscaler(model, word_loss, optimizer=optimizer)
        train(model, optimizer, auto.backward if interface == "Autoscaler" else None)
    assert_same_weights(model, twin)


@INTERFACES
def test_accumulation_hooks_and_the_smallest_plan(device, interface):
    models, seen = (transformer(4), transformer(4).to(device)), ([], [])
    for model, own in zip(models, seen, strict=True):
        weight, optimizer = model.blocks[1].qkv.weight, adamw(model)
        weight.register_hook(lambda gradient: 2 * gradient)
        weight.register_post_accumulate_grad_hook(
            lambda w, own=own: own.append(float(w.grad.norm()))
        )
        backward = stepping(interface, model, optimizer, "min")[0] if own is seen[1] else None
        train(model, optimizer, backward, accumulated=2)
    assert is_offloaded(weight)
    assert seen[1] == pytest.approx(seen[0], rel=1e-9)
    assert_same_weights(*models)


def test_a_gradscaler_skips_the_same_steps(device):
    models, scales = (transformer(), wrap(transformer().to(device), budget=BUDGET)), []
    for model in models:
        own, optimizer = model.head.weight.device, adamw(model)
        scaler = torch.amp.GradScaler(own.type, growth_interval=2)
        for step in range(4):
            words, wanted = (each.to(own) for each in sentences(step))
            scaler.scale(word_loss(model(words), wanted)).backward()
            if step == 1:
                model.blocks[0].qkv.weight.grad[0, 0] = torch.inf
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
            scales.append(scaler.get_scale())
    assert scales == [65536, 32768, 32768, 65536] * 2
    assert is_offloaded(models[1].blocks[0].qkv.weight)
    assert_same_weights(*models)


@INTERFACES
def test_weight_averages_from_before_and_after_the_first_step(device, interface):
    def averages(model, with_memfit):
        early, optimizer = copy.deepcopy(model), adamw(model)
        backward = stepping(interface, model, optimizer)[0] if with_memfit else None
        train(model, optimizer, backward, range(1))
        late = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))

        def update():
            late.update_parameters(model)
            for key, value in early.state_dict().items():
                value *= 0.5
                value += 0.5 * model.state_dict()[key]

        train(model, optimizer, backward, range(1, 4), after=update)
        return early, late

    for ours, plain in zip(
        averages(transformer().to(device), True), averages(transformer(), False), strict=True
    ):
        assert_same_weights(ours, plain)


@INTERFACES
def test_a_checkpoint_is_ordinary_and_resumes_within_the_budget(device, interface):
    twin, model = transformer(), transformer().to(device)
    train(twin, adamw(twin), steps=range(4))
    optimizer = adamw(model)
    backward, _ = stepping(interface, model, optimizer)
    train(model, optimizer, backward, range(2))
    states = model.state_dict(), optimizer.state_dict()
    tensors = [t for t in torch.utils._pytree.tree_leaves(states) if isinstance(t, torch.Tensor)]
    assert {type(tensor) for tensor in tensors} == {torch.Tensor}
    torch.save([*states, list(model.parameters())], file := io.BytesIO())
    assert b"memfit" not in file.getvalue()
    del states, tensors
    train(model, optimizer, backward, range(7, 8))

    simulated.reset_peak() if device.type == "sim" else None
    of_model, of_optimizer, _ = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    model.load_state_dict(of_model)
    optimizer.state.clear()
    optimizer.load_state_dict(of_optimizer)
    assert_same_weights(train(model, optimizer, backward, range(2, 4)), twin)
    assert device.type != "sim" or simulated.counter("peak") <= BUDGET


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(WIDTH, 4, False).double()
        self.up = nn.Linear(4, base.out_features, False).double()

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def with_lora():
    model = transformer().requires_grad_(False)
    for block in model.blocks:
        block.qkv = LowRank(block.qkv)
    return model


@INTERFACES
def test_frozen_weights_under_lora(device, interface):
    twin, model = with_lora(), with_lora().to(device)
    train(twin, adamw(twin))
    backward, plan = stepping(interface, model, optimizer := adamw(model))
    assert_same_weights(train(model, optimizer, backward), twin)
    assert plan().transferred_bytes < 2.5 * plan().offloaded_weight_bytes < 2.5 * WEIGHTS


def test_validation_streams_and_leaves_trained_weights_where_they_are(device):
    twin, model = transformer(), wrap(transformer().to(device), budget=BUDGET)
    words = sentences(5)[0]
    for steps in (range(0), range(2)):  # A framework validates before the first step too.
        train(twin, adamw(twin), steps=steps), train(model, adamw(model), steps=steps)
        before = weight_bytes_on_the_host(model)
        with torch.inference_mode():
            model(words.to(device))
            simulated.reset_peak() if device.type == "sim" else None
            assert_same({0: model(words.to(device)).cpu()}, {0: twin(words)})
        assert plan_of(model).peak_bytes <= BUDGET
        assert device.type != "sim" or simulated.counter("peak") <= BUDGET
    assert weight_bytes_on_the_host(model) == before


def test_the_plain_model_still_works_and_unwrap_brings_its_weights_back(device):
    twin, model = transformer(), transformer().to(device)
    train(twin, adamw(twin), steps=range(4))
    backward, _ = stepping("Autoscaler", model, optimizer := adamw(model))
    train(model, optimizer, backward, range(2))
    train(model, optimizer, None, range(2, 3))
    train(unwrap(model), optimizer, None, range(3, 4))
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert not any(is_offloaded(t) for state in optimizer.state.values() for t in state.values())
    assert_same_weights(model, twin)


def test_conversions_and_writes_through_data(device):
    twin, model = transformer(), wrap(transformer().to(device), budget=BUDGET)
    for each in (twin, model):
        optimizer = adamw(each)
        train(each, optimizer, steps=range(1))
        weight = each.blocks[3].qkv.weight
        kept, weight.data = weight.data, torch.zeros_like(weight)
        train(each, optimizer, steps=range(1, 2))
        weight.data = kept
        weight.data[0].mul_(2)
        train(each, optimizer, steps=range(2, 3))
    assert_same_weights(model, twin)
    assert_same_weights(model.float().cpu().double(), twin.float().double())
    assert {(w.dtype, w.device.type) for w in model.parameters()} == {(torch.float64, "cpu")}


def test_two_backward_passes_through_one_forward_pass(device):
    models = transformer(), wrap(transformer().to(device), budget=BUDGET)
    for model in models:

        def backward(words, wanted, model=model):
            logits = model(words)
            word_loss(logits, wanted).backward(retain_graph=True)
            word_loss(logits, words).backward()

        train(model, adamw(model), backward)
    assert_same_weights(*models)


def test_under_autocast_the_cast_weights_are_not_kept(sim):
    gradients = []
    for budget in (BUDGET // 2, "1GB"):
        model = transformer().float().to(sim)
        auto = Autoscaler(model, word_loss, budget=budget, precision="bf16")
        auto.prepare(*sentences(0))
        simulated.reset_peak()
        auto.backward(*sentences(0))
        assert budget == "1GB" or simulated.counter("peak") <= budget
        gradients.append(torch.cat([weight.grad.cpu().flatten() for weight in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_a_weight_with_an_alias_stays_where_it_is():
    model = transformer()
    alias, optimizer = model.blocks[0].qkv.weight.data, adamw(model)
    train(model, optimizer, stepping("Autoscaler", model, optimizer, WEIGHTS)[0])
    assert is_offloaded(model.blocks[1].qkv.weight)
    assert alias.equal(model.blocks[0].qkv.weight)


def test_a_host_that_is_too_small_is_named_before_the_first_step(sim, monkeypatch, caplog):
    monkeypatch.setattr(stores, "host_memory", lambda: (2 * WEIGHTS, 4 * WEIGHTS))
    model = transformer().to(sim)
    auto = Autoscaler(model, word_loss, budget=BUDGET, optimizer=adamw(model))
    with caplog.at_level(logging.ERROR), pytest.raises(BudgetError, match="in host memory, where"):
        auto.backward(*sentences(0))
    assert {(type(w), w.grad) for w in model.parameters()} == {(nn.Parameter, None)}


def test_several_processes_are_refused_with_the_reason(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(BudgetError, match="offloaded only in a single process"):
        Autoscaler(transformer(), word_loss, budget=BUDGET).backward(*sentences(0))


def test_without_offload_nothing_moves():
    with pytest.raises(BudgetError, match="offload=False"):
        Autoscaler(transformer(), word_loss, budget=BUDGET, offload=False).backward(*sentences(0))


def test_an_estimate_counts_the_host_and_changes_nothing():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    options = dict(loss_fn=nn.MSELoss(), budget="min", optimizer=adamw(model))
    plan = estimate(model, *torch.ones(2, 2, 1024), **options)
    assert plan.host_bytes == pytest.approx(4 * weight_bytes(model), rel=0.05)
    assert plan.plain_peak_bytes - plan.peak_bytes > 4 * weight_bytes(model)
    assert weight_bytes_on_the_host(model) == 0
