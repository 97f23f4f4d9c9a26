"""The step on a real GPU if there is one, and else on the simulated one."""

import copy
import gc

import pytest
import torch
from torch import nn

from memfit import Autoscaler, wrap
from memfit.autoscale.device.accelerator import accelerator_of
from memfit.autoscale.device.memory import synchronize
from memfit.autoscale.driver.self_check import staging_fault
from memfit.models import FCHarDNet70, UNet
from tests.autoscale.small import batch, net
from tests.parity import (
    assert_fully_split,
    assert_parity,
    assert_same,
    cross_entropy,
    images,
    labels,
    placed,
    plain_step,
    state_of,
)
from tests.simulated import counter, set_counters

pytestmark = pytest.mark.usefixtures("gpu")


def on_host(tensors):
    return [tensor.cpu().pin_memory() for tensor in tensors]


def test_the_trial_at_start_up_passes(gpu):
    assert staging_fault(gpu) is None


@pytest.mark.parametrize("options", [{"micro_batch": 2}, {"bands": 3}, {"budget": "min"}], ids=str)
def test_a_batch_that_stays_on_the_host(options):
    model, data = net(nn.Dropout(0.3)), batch(side=32)
    twin, auto = copy.deepcopy(model), Autoscaler(model, cross_entropy, **options)
    torch.manual_seed(0)
    expected = state_of(plain_step(twin, cross_entropy, *data), twin)
    torch.manual_seed(0)
    assert_same(state_of(auto.backward(*on_host(data)), model), expected)
    assert auto.plan.notes == ()
    prediction = auto.predict(on_host(data)[0])
    assert prediction.is_cpu
    assert_same({"output": prediction}, {"output": twin.eval()(data[0]).cpu()})


@pytest.mark.slow
def test_a_deep_network():
    data = images(5, 3, 64, 64), labels(5, (64, 64), 4)
    auto = assert_parity(FCHarDNet70(4).double(), cross_entropy, *data, micro_batch=2)
    assert_fully_split(auto.plan, 2)


@pytest.mark.usefixtures("sim")
@pytest.mark.parametrize("options", [{}, {"bands": 4}, {"bands": 4, "micro_batch": 2}], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_staged_step_waits_once(layout, options):
    inputs, masks = batch(6, side=32)
    data = on_host([inputs.contiguous(memory_format=layout), masks])
    auto = Autoscaler(net(), cross_entropy, budget="min", checkpointing=False, **options)
    auto.backward(*data)
    set_counters(waits=0)
    auto.backward(*data)
    assert (counter("waits"), auto.plan.offloaded_bytes > 0) == (1, True)


def by_to(maps, kept):
    return maps.to("cpu", non_blocking=True)


def by_copy(maps, kept):
    return kept.copy_(maps, non_blocking=True)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}], ids=str)
@pytest.mark.parametrize("send", [by_to, by_copy])
def test_a_hook_that_waits_for_its_copy_reads_the_right_values(send, options, gpu):
    def hook(module, inputs, output):
        maps = send(output.detach(), kept)
        synchronize(gpu)
        sums.append(maps.square().sum().item())

    model, data, sums = net(), batch(), []
    kept = torch.zeros(5, 6, 8, 12, dtype=torch.float64).pin_memory()
    model[1].register_forward_hook(hook)
    assert_parity(model, cross_entropy, *data, steps=2, **options)
    assert sums[1::2] == pytest.approx(sums[::2], rel=1e-9)


def test_a_wrapped_models_copy_is_over_when_the_loop_refills_its_buffer(gpu):
    """The loop waits after the forward pass, where the plain step makes its only copy."""

    class Fetching(nn.Sequential):
        def forward(self, x):
            return super().forward(x.to(gpu, non_blocking=True))

    states = []
    for options in ({}, {"micro_batch": 2, "checkpointing": True}):
        torch.manual_seed(0)
        model, (inputs, masks) = Fetching(net()), batch()
        model, (buffer,) = wrap(model, **options) if options else model, on_host([inputs])
        logits = model(buffer)
        synchronize(gpu)
        cross_entropy(logits, masks).backward()
        buffer.zero_()
        states.append(state_of(None, model))
    assert_same(states[1], states[0])


def test_the_gpu_as_the_default_device(gpu):
    data = batch(24, side=16)
    with torch.device(gpu):
        assert assert_parity(net(), cross_entropy, *data, budget="min").plan.offloaded_bytes


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_is_close_to_float32(precision):
    model, (inputs, targets) = net().float(), batch(side=32)
    twin = copy.deepcopy(model)
    expected = state_of(plain_step(twin, cross_entropy, inputs.float(), targets), twin)
    auto = Autoscaler(model, cross_entropy, micro_batch=2, precision=precision)
    assert_same(state_of(auto.backward(inputs.float(), targets), model), expected, tolerance=0.05)


def test_a_bf16_model():
    model, (inputs, targets) = net().bfloat16(), batch()
    auto = Autoscaler(model, cross_entropy, micro_batch=2)
    assert auto.backward(inputs.bfloat16(), targets).isfinite()
    assert not auto.skipped


@pytest.mark.parametrize("budget", [10**9, 2 * 10**9])
def test_a_caching_allocators_peak_stays_inside_the_budget(budget, gpu):
    if gpu.type == "sim":
        pytest.skip("only a real GPU's allocator leaves gaps")
    auto = Autoscaler(FCHarDNet70(19).to(gpu), cross_entropy, budget=budget)
    memory = accelerator_of(gpu).memory
    gc.collect()
    memory.empty_cache()
    memory.reset_peak()
    for _ in range(2):
        auto.backward(torch.randn(16, 3, 512, 512), torch.randint(19, (16, 512, 512)))
    assert memory.peak_reserved() + accelerator_of(gpu).context <= budget
    assert torch.get_device_module(gpu).get_per_process_memory_fraction() == 1


def test_a_real_shortage_leads_to_a_smaller_plan(gpu, caplog):
    side = 48 if gpu.type == "sim" else 256
    model = placed(UNet(3, width=8, depth=2).double())
    data = images(8, 3, side, side), labels(8, (side, side), 3)
    twin, auto = copy.deepcopy(model), Autoscaler(model, cross_entropy, budget="6GB")
    expected = state_of(plain_step(twin, cross_entropy, *data), twin)
    accelerator = accelerator_of(gpu)
    left = (auto.prepare(*data).peak_bytes - accelerator.context) // 2
    accelerator.memory.empty_cache()
    with accelerator.capped(accelerator.memory.reserved() + left):
        assert_same(state_of(auto.backward(*data), model), expected)
    assert "Out of memory" in caplog.text
