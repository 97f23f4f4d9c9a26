"""What follows a prediction gives the plain results, without its large tensors."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler, unwrap, wrap
from memfit.autoscale.capture.shadow import Shadow
from memfit.autoscale.device.budget import Budget
from memfit.autoscale.driver.calls import Call
from memfit.autoscale.driver.tails import CallsWithTails, end_tail
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.batch import map_tensors
from memfit.autoscale.state.resident import Resident
from tests import simulated
from tests.autoscale.small import batch, net
from tests.autoscale.worlds import count_plans
from tests.parity import cross_entropy, placed

CLASSES = 40


@pytest.fixture(autouse=True)
def _no_tail_is_left():
    yield
    end_tail()
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0


def within(budget):
    """Return a function that calls a module as `memfit run` does."""
    calls = CallsWithTails(Budget.parse(budget), Options(None, "auto", True), Resident(None))
    return lambda module, x: calls.make(Call(module, ((x,), {}), module, module, id(module)))


def network():
    return placed(nn.Sequential(*net(), nn.Conv2d(3, CLASSES, 1)).double().eval())


def large_logits(call, model, inputs):
    return call(model, inputs)


def resized_logits(call, model, inputs):
    return F.interpolate(call(model, inputs[..., ::4, ::4]), inputs.shape[2:], mode="bilinear")


def layer_by_layer(call, model, inputs):
    maps = call(model, inputs)
    return call(model[-1], maps[:, :3]) + maps


def scoring(logits, masks, model, inputs):
    loss, labels = cross_entropy(logits, masks).item(), logits.argmax(1)
    known = masks != 255
    return loss, torch.bincount(CLASSES * masks[known] + labels[known], minlength=CLASSES**2)


def summing_in_place(logits, masks, model, inputs):
    total = first = logits.new_zeros(())
    table = placed(torch.zeros(len(masks), dtype=torch.float64))
    total += logits.sigmoid().mean()
    table[1:] = logits.flatten(1).amax(1)[1:]
    return total, total is first, table


def changing_it_in_place(logits, masks, model, inputs):
    view = logits[:, :2]
    logits.mul_(2)[:, 0] += 1
    return view.sum((2, 3)), logits.amax((1, 2, 3))


def changing_what_it_came_from(logits, masks, model, inputs):
    masked = logits * (weights := torch.ones_like(masks))[:, None]
    inputs.zero_(), weights.zero_(), model[0].weight.zero_()
    return masked.mean(), (logits * weights[:, None]).mean()


def reading_nothing(logits, masks, model, inputs):
    return logits.logsumexp(1).mean()


def reading_each_sample(logits, masks, model, inputs):
    return [torch.from_numpy(sample.argmax(0).cpu().numpy()) for sample in logits]


def keeping_it_whole(logits, masks, model, inputs):
    return logits


def drawing(logits, masks, model, inputs):
    torch.manual_seed(0)
    return (logits * torch.rand_like(logits)).mean(), torch.rand(2)


def reading_it_elsewhere(logits, masks, model, inputs):
    with ThreadPoolExecutor(1) as pool:
        mean = pool.submit(lambda: logits.mean().item()).result()
    return mean, pickle.loads(pickle.dumps((logits + 1).cpu())), copy.deepcopy(logits)


SMALL = [
    scoring,
    summing_in_place,
    changing_it_in_place,
    changing_what_it_came_from,
    reading_nothing,
]
TAILS = [*SMALL, reading_each_sample, keeping_it_whole, drawing, reading_it_elsewhere]
HEADS = [large_logits, resized_logits, layer_by_layer]


def validation(call, head, tail, mode, side):
    torch.manual_seed(0)
    model, results = network(), []
    for step in range(2):
        inputs, masks = batch(8, side, seed=step)
        with mode():
            logits = head(call, model, inputs)
            was_deferred = isinstance(logits, Shadow)
            results.append(tail(logits, masks, model, inputs))
            if tail not in SMALL:
                results = map_tensors(torch.Tensor.cpu, results)
                del logits
    return results, was_deferred


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.usefixtures("device")
def test_the_results_are_the_plain_ones(head, tail, mode):
    expected, _ = validation(nn.Module.__call__, head, tail, mode, 32)
    results, was_deferred = validation(within("6MB"), head, tail, mode, 32)
    torch.testing.assert_close(results, expected, rtol=1e-9, atol=1e-9)
    assert was_deferred


@pytest.mark.slow
@pytest.mark.parametrize("tail", SMALL)
@pytest.mark.parametrize("head", HEADS)
def test_the_budget_holds_although_the_loop_holds_larger_logits(head, tail, sim, gpu):
    simulated.reset_peak()
    validation(within("10MB"), head, tail, torch.no_grad, 64)
    end_tail()
    assert simulated.counter("peak") <= 10e6 < 8 * CLASSES * 64 * 96 * 8


def test_an_unread_result_is_computed_at_the_next_call_and_plans_are_kept(monkeypatch):
    call, model, inputs, plans = within("6MB"), network(), batch(8, 32)[0], count_plans(monkeypatch)
    with torch.no_grad():
        means = [call(model, inputs).mean() for _ in range(4)]
    assert [type(mean) for mean in means] == [torch.Tensor] * 3 + [Shadow]
    assert len(plans) == 1


def test_reading_sample_by_sample_runs_the_model_once():
    with torch.no_grad(), torch.profiler.profile() as profile:
        reading_each_sample(within("6MB")(network(), batch(8, 32)[0]), None, None, None)
    assert sum(event.name == "aten::_convolution" for event in profile.events()) <= 4 * 8


def test_small_results_are_ordinary_tensors_at_once():
    with torch.no_grad():
        resized = F.interpolate(within("1GB")(network(), batch()[0]), scale_factor=2)
    assert type(resized) is torch.Tensor


def test_a_deferred_result_can_meet_a_gradient():
    model, inputs, gradients = network(), batch(8, 32)[0], []
    for call in (nn.Module.__call__, within("6MB")):
        with torch.no_grad():
            logits = call(model, inputs)
        gain = torch.ones((), dtype=torch.float64, requires_grad=True)
        gradients += torch.autograd.grad((logits * gain).square().mean(), gain)
    torch.testing.assert_close(*gradients)


def predicted_in_the_least_memory():
    model = wrap(nn.Conv2d(3, 3, 1), budget="min")
    with torch.no_grad():
        model(torch.randn(2, 3, 8, 8)).numpy()
    return model


def test_a_prediction_may_leave_nothing_to_compute():
    images = torch.randn(2, 3)
    assert torch.equal(Autoscaler(nn.Identity(), budget="min").predict(images), images)


@pytest.mark.parametrize("ending", ["none", "unwrap", "autoscaler", "deletion"])
def test_a_models_budget_covers_later_resizes_only_while_it_is_in_use(ending):
    model = predicted_in_the_least_memory()
    if ending == "unwrap":
        unwrap(model)
    elif ending == "autoscaler":
        Autoscaler(nn.Conv2d(3, 3, 1)).predict(torch.randn(2, 3, 8, 8))
    elif ending == "deletion":
        del model
        gc.collect()
    is_plain = type(F.interpolate(torch.randn(1, 1, 8, 8), 200)) is torch.Tensor
    assert is_plain == (ending != "none")
