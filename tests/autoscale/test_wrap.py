"""A wrapped module gives the plain one's step in any loop."""

import copy
import gc
import inspect
import io
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx import symbolic_trace
from torch.nn import functional as F
from torch.utils.data import DataLoader

from memfit import Autoscaler, BudgetError, plan_of, unwrap, wrap
from tests import simulated
from tests.autoscale.loops import (
    LOOPS,
    NEED_WHOLE_TENSORS,
    assert_same_loop,
    by_grad,
    dropping,
    energy,
    from_given_gradients,
    frozen,
    usual,
    validating_before_backward,
)
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.test_own_loss import Detector, scenes
from tests.autoscale.test_side_effects import LAYERS, SPLIT, in_blocks
from tests.autoscale.worlds import ROUTES, count_plans
from tests.forks import process_context
from tests.parity import assert_same, cross_entropy, descend, seed_everything, state_of


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("loop", [*LOOPS, frozen], ids=lambda loop: loop.__name__)
def test_a_loop(loop, route, device):
    if loop.__name__ == "in_forward_mode" and device.type == "sim":
        pytest.skip("forward mode needs tensors without memory, which the simulated GPU lacks")
    plan = assert_same_loop(dropping, loop, **ROUTES[route])
    assert route != "micro-batches" or plan.micro_batch == 2
    assert route != "micro-batches" or bool(plan.notes) == (loop in NEED_WHOLE_TENSORS)
    assert route != "bands" or plan.bands == 3


@pytest.mark.parametrize("name", [name for name in LAYERS if "watched" not in name])
@pytest.mark.usefixtures("device")
def test_a_layer_with_an_effect(name):
    assert assert_same_loop(lambda: in_blocks(LAYERS[name]()), micro_batch=2).micro_batch == 2


@dataclass
class Heads:
    main: torch.Tensor
    unused: torch.Tensor
    labels: torch.Tensor
    given: torch.Tensor


class TwoHeads(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.body, self.spare = net(middle), nn.Conv2d(3, 3, 1).double()

    def forward(self, pixels, *, gain, name="a"):
        logits = self.body(pixels) * gain
        return Heads(logits.permute(0, 2, 3, 1), self.spare(logits), logits.argmax(1), gain)


@pytest.mark.parametrize("name", ["a counter", "a mask"])
@pytest.mark.usefixtures("device")
def test_any_arguments_and_outputs(name):
    def loop(model, step):
        gain = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        heads = model(pixels=batch(seed=step)[0], gain=gain * 2, name="b")
        (heads.main.div_(2).square().mean() + heads.given).backward()
        return vars(heads), gain.grad

    assert assert_same_loop(lambda: TwoHeads(LAYERS[name]()), loop, micro_batch=2).micro_batch == 2


def recurrent(x, m):
    m.hidden = (x + m.hidden).tanh()
    return m.hidden


def test_a_state_on_the_module_carries_gradients_across_calls():
    def loop(model, step):
        sum(energy(model(batch(seed=frame)[0])) for frame in range(3)).backward()
        model[2].hidden = model[2].hidden.detach()

    assert_same_loop(lambda: net(Apply(recurrent, hidden=0)), loop, micro_batch=2)


def test_a_weight_that_the_forward_pass_creates():
    def growing(x, m):
        m.late = nn.Parameter(torch.ones_like(x[:1]))
        return x * m.late

    assert_same_loop(lambda: net(Apply(growing)), micro_batch=2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_module_may_write_to_its_input(mode):
    def loop(model, step):
        with mode():
            logits = model(inputs := batch(seed=step)[0].clone())
        if logits.requires_grad:
            energy(logits).backward()
        return inputs.clone(), logits

    assert_same_loop(lambda: nn.Sequential(nn.ReLU(inplace=True), net()), loop, bands=2)


def test_a_detector():
    def loop(model, step):
        sum(model(*scenes(step)[0]).values()).backward()

    assert "runs eagerly" in assert_same_loop(Detector, loop, micro_batch=2).notes[0]


@pytest.mark.parametrize("backward_too", [False, True])
def test_autocast_and_a_grad_scaler(backward_too, device):
    def gradient(dtype, **options):
        seed_everything(0)
        model, (inputs, masks) = net(nn.Tanh()).float(), batch()
        model, scaler = (
            wrap(model, **options) if options else model,
            torch.amp.GradScaler(device.type, 256),
        )
        for _ in range(2):
            model.zero_grad()
            with torch.autocast(device.type, dtype, enabled=bool(dtype)):
                logits = model(inputs.float())
            with torch.autocast(device.type, dtype, enabled=bool(dtype) and backward_too):
                scaler.scale(cross_entropy(logits.float(), masks)).backward()
        assert logits.dtype == (dtype or torch.float32)
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    exact = gradient(None)
    for dtype in (torch.bfloat16, torch.float16):
        rounding = (gradient(dtype) - exact).norm()
        assert (gradient(dtype, micro_batch=2) - exact).norm() < 2 * rounding < exact.norm()


def test_a_known_step_plans_nothing_and_computes_its_forward_pass_once(monkeypatch):
    plans, model = count_plans(monkeypatch), wrap(net(), micro_batch=3, checkpointing=False)
    usual(model, 0)
    plans.clear()
    with torch.profiler.profile() as profile:
        usual(model, 1)
    assert sum(event.name == "aten::_convolution" for event in profile.events()) == 3 * 2
    assert plans == []


@pytest.mark.slow
def test_the_budget_covers_the_loss_and_validation(sim):
    model = in_blocks(nn.Tanh(), nn.Tanh()).to(sim)
    inputs, masks = (tensor.to(sim) for tensor in batch(16, side=32))
    budget = Autoscaler(model, cross_entropy).prepare(inputs, masks).plain_peak_bytes * 0.45
    wrap(model, budget=budget)
    simulated.reset_peak()
    gc.disable()
    try:
        for _ in range(2):
            cross_entropy(model(inputs), masks).backward()
        plan = plan_of(model)
        with torch.no_grad():
            model.eval()(inputs.repeat(2, 1, 1, 1))
    finally:
        gc.enable()
    assert simulated.counter("peak") <= budget >= plan.peak_bytes
    assert (plan.micro_batch < 16, plan_of(model).micro_batch < 32) == (True, True)
    with pytest.raises(BudgetError, match="No plan fits"):
        cross_entropy(wrap(model.train(), budget="1MB")(inputs), masks).backward()


@pytest.mark.slow
def test_a_loss_for_each_sample_needs_the_logits_and_their_gradient_once(sim, gpu):
    def loop(model, step):
        logits = model(batch(16, side=32)[0])
        sum(logits[index][logits[index] > 0].mean() for index in range(16)).backward()

    def wide():
        return nn.Sequential(net(), nn.Conv2d(3, 40, 1).double())

    budget = 3 * (16 * 40 * 32 * 48 * 8)
    assert_same_loop(wide, loop, budget=budget)
    model = wrap(wide().to(sim), budget=budget)
    gc.collect()
    simulated.reset_peak()
    loop(model, 0), loop(model, 1)
    assert simulated.counter("peak") <= budget


@pytest.mark.usefixtures("device")
def test_a_forward_pass_that_is_dropped_holds_nothing():
    model, inputs = wrap(net(), micro_batch=2), batch()[0]
    usual(model, 0)
    storage, output = weakref.ref(inputs.untyped_storage()), model(inputs)
    del inputs, output
    assert int(model[1].num_batches_tracked) == 2
    gc.collect()
    is_freed = storage() is None
    assert is_freed


@pytest.mark.parametrize("loop", [usual, by_grad, from_given_gradients, validating_before_backward])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}])
def test_no_mode_outlasts_a_step(loop, options):
    model = wrap(net(), **options)
    for step in range(2):
        loop(model, step)
        assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
        assert not torch._C._is_view_replay_enabled()


def test_a_branch_that_the_loss_leaves_out_does_not_keep_the_step_open():
    model = wrap(TwoHeads(nn.Tanh()), micro_batch=2)
    heads = model(batch()[0], gain=2)
    energy(heads.main).backward()
    assert torch._C._len_torch_dispatch_stack() == 0
    assert type(heads.unused) is torch.Tensor


def test_a_module_that_is_sent_to_a_process_keeps_its_budget():
    with ProcessPoolExecutor(1, process_context()) as pool, pytest.raises(BudgetError):
        pool.submit(usual, wrap(net(), budget="1kB"), 0).result()


def test_an_output_that_is_kept_does_not_keep_other_training_recorded():
    output, other = wrap(net(), micro_batch=2)(batch()[0]), nn.Linear(2, 2)
    for _ in range(20):
        other(torch.ones(2)).sum().backward()
    assert torch._C._len_torch_dispatch_stack() == 0
    assert type(output) is torch.Tensor


def test_the_default_dtype_may_change_before_the_backward_pass():
    def loop(model, step):
        loss = energy(model(batch(seed=step)[0]) * (early := torch.rand(5, 3, 8, 12)))
        torch.set_default_dtype(torch.float64)
        try:
            (loss + (late := torch.rand(5, 3, 8, 12)).sum()).backward()
        finally:
            torch.set_default_dtype(torch.float32)
        return early, late

    assert assert_same_loop(net, loop, micro_batch=2).micro_batch == 2


def test_a_forked_worker_does_not_record():
    model = wrap(net(), micro_batch=2)
    loss = energy(model(batch()[0]))
    loader = DataLoader(range(1), collate_fn=kind_of_a_new_batch, num_workers=1)
    assert list(loader) == ["Tensor"]
    loss.backward()


def kind_of_a_new_batch(samples):
    return type(torch.zeros(5, 3, 8, 8) + 1).__name__


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, saved_and_loaded])
@pytest.mark.usefixtures("device")
def test_it_stays_the_same_module_and_a_copy_has_its_own_weights(twin_of):
    plain = net()
    model = wrap(copy.deepcopy(plain), micro_batch=2)
    assert (type(model), list(model.state_dict())) == (type(plain), list(plain.state_dict()))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert plan_of(model) is None
    usual(model, 0), usual(plain, 0)
    twin = twin_of(model)
    for each in (model, twin, plain):
        each.zero_grad()
    assert_same(state_of(usual(twin, 1), twin), state_of(usual(plain, 1), plain))
    assert (plan_of(twin).micro_batch, model[0].weight.grad) == (2, None)


@pytest.mark.slow
def test_compiling_exporting_and_autoscaling_go_on_working():
    plain, (inputs, masks) = net(), batch()
    expected = state_of(usual(twin := copy.deepcopy(plain), 0), twin)
    model = wrap(copy.deepcopy(plain), micro_batch=2)
    assert_same(state_of(usual(torch.compile(model, backend="eager"), 0), model), expected)
    model = wrap(copy.deepcopy(plain), micro_batch=2)
    loss = Autoscaler(model, cross_entropy, micro_batch=3).backward(inputs, masks)
    assert_same(state_of(loss, model), expected)
    exported = torch.export.export(model.eval(), (inputs,), strict=False).module()
    torch.testing.assert_close(exported(inputs), twin.eval()(inputs))


def test_torchs_own_refusals_stay():
    model, inputs = wrap(net(), micro_batch=2), batch()[0]
    loss = energy(model(inputs))
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    (loss := model(inputs).sum()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    probabilities = wrap(Apply(lambda x, m: F.softmax(x, 1)), micro_batch=2)(torch.rand(4, 6, 2, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        probabilities.mul_(2).sum().backward()


def test_unwrapping_and_pickling_leave_nothing_of_memfit():
    model = wrap(net(), budget="1kB")
    assert b"memfit" not in pickle.dumps(model)
    with pytest.raises(BudgetError):
        usual(pickle.loads(pickle.dumps(model)), 0)
    assert unwrap(model) is model
    assert [vars(module).keys() for module in model.modules()] == [
        vars(module).keys() for module in net().modules()
    ]
    usual(model, 0)
    with pytest.raises(ValueError, match="has not been given to memfit"):
        plan_of(model)


def test_a_module_that_the_first_release_pickled_keeps_its_budget():
    model = torch.load(Path(__file__).with_name("wrapped_format_1.pt"), weights_only=False)
    plain = net()
    plain.load_state_dict(model.state_dict())
    for step in range(2):
        assert_same(state_of(usual(model, step), model), state_of(usual(plain, step), plain))
    assert (plan_of(model).micro_batch, plan_of(model).budget_bytes) == (2, 10**9)
    assert b"memfit" not in pickle.dumps(model)


def test_a_replica_runs_its_own_layers_and_the_plan_says_so():
    model, other, inputs = wrap(net()), net(), batch()[0]
    replica = model._replicate_for_data_parallel()
    replica._modules = dict(other._modules)
    assert torch.equal(replica(inputs), other(inputs))
    assert "nn.DataParallel" in plan_of(model).notes[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_can_be_scripted_and_traced():
    model, inputs = wrap(net().eval(), micro_batch=2), batch()[0]
    expected = unwrap(copy.deepcopy(model))(inputs)
    trace = partial(torch.jit.trace, example_inputs=inputs)
    for export in (torch.jit.script, trace, symbolic_trace):
        torch.testing.assert_close(export(model)(inputs), expected)


def test_threads_that_predict_keep_their_own_arguments():
    model, inputs = wrap(TwoHeads(nn.Tanh()).eval(), bands=3), batch()[0]
    plain = unwrap(copy.deepcopy(model))

    @torch.no_grad()
    def error(gain):
        return (model(inputs, gain=gain).main - plain(inputs, gain=gain).main).abs().max()

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(error, range(24))) < 1e-9


def test_two_wrapped_models_take_turns():
    """This is a GAN's step, in which the critic is updated while the generator's graph waits."""

    def loop(models, step):
        seed_everything(step)
        maker, critic = models
        real, fake = batch(seed=step)[0], maker(batch(seed=step + 5)[0])
        (energy(critic(real) - 1) + energy(critic(fake.detach()))).backward()
        descend(critic)
        energy(critic(fake) - 1).backward()
        return state_of(None, models)

    plain = nn.ModuleList([dropping(), net()])
    ours = nn.ModuleList(wrap(model, micro_batch=2) for model in copy.deepcopy(plain))
    for step in range(3):
        assert_same(loop(ours, step), loop(plain, step))
        descend(ours, plain)
    assert [plan_of(model).micro_batch for model in ours] == [2, 2]


@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(LOOPS), min_size=2, max_size=4),
    st.sampled_from([name for name in SPLIT if "watched" not in name]),
    st.sampled_from(list(ROUTES)),
)
def test_any_mixture_of_loops_and_layers(loops, layer, route):
    def loop(model, step):
        return [each(model, step) for each in loops]

    def build():
        return net(nn.Dropout(0.2), SPLIT[layer]())

    try:
        loop(build(), 0)
    except (RuntimeError, TypeError):  # Torch itself refuses some mixtures.
        reject()
    assert_same_loop(build, loop, 2, **ROUTES[route])
