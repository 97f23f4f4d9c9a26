"""What only a GPU can show."""

import copy
import gc

import pytest
import torch
from torch import nn

from memfit import Autoscaler
from memfit.autoscale.device.hardware import GPU
from memfit.autoscale.driver.self_check import staging_fault
from memfit.models import FCHarDNet70, UNet
from tests.autoscale.small import batch, net
from tests.autoscale.test_operators import LAYERS, skip_without_shapes
from tests.autoscale.test_recovery import untraceable
from tests.parity import (
    assert_fully_split,
    assert_parity,
    assert_same,
    cross_entropy,
    images,
    labels,
    plain_step,
    state_of,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def on_gpu(tensors):
    return [tensor.cuda() for tensor in tensors]


def test_the_trial_at_start_up_passes():
    assert staging_fault(torch.device("cuda", 0)) is None


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    skip_without_shapes(name)
    model = net(*LAYERS[name]()).cuda()
    auto = assert_parity(model, cross_entropy, *on_gpu(batch()), steps=2, micro_batch=2)
    assert_fully_split(auto.plan, 2)


@pytest.mark.parametrize("layer", [lambda: nn.Dropout(0.3), untraceable])
def test_offload(layer):
    model, data = net(layer()).cuda(), on_gpu(batch(24, side=32))
    assert assert_parity(model, cross_entropy, *data, steps=2, budget="min").plan.offloaded_bytes


def test_a_batch_that_stays_on_the_host():
    model, data = FCHarDNet70(4).double().cuda(), (images(5, 3, 128, 128), labels(5, (128, 128), 4))
    twin, auto = copy.deepcopy(model), Autoscaler(model, cross_entropy, micro_batch=2)
    expected = state_of(plain_step(twin, cross_entropy, *on_gpu(data)), twin)
    assert_same(state_of(auto.backward(*data), model), expected)
    assert_fully_split(auto.plan, 2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_is_close_to_float32(precision):
    model, (inputs, targets) = net().float().cuda(), batch(side=32)
    twin = copy.deepcopy(model)
    expected = state_of(plain_step(twin, cross_entropy, *on_gpu([inputs.float(), targets])), twin)
    auto = Autoscaler(model, cross_entropy, micro_batch=2, precision=precision)
    assert_same(state_of(auto.backward(inputs.float(), targets), model), expected, tolerance=0.05)


def test_a_bf16_model():
    model, (inputs, targets) = net().bfloat16().cuda(), batch()
    auto = Autoscaler(model, cross_entropy, micro_batch=2)
    assert auto.backward(inputs.bfloat16(), targets).isfinite()
    assert not auto.skipped


@pytest.mark.parametrize("budget", [10**9, 2 * 10**9])
def test_the_reserved_peak_stays_inside_the_budget(budget):
    model = FCHarDNet70(19).cuda()
    auto = Autoscaler(model, cross_entropy, budget=budget)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        auto.backward(torch.randn(16, 3, 512, 512), labels(16, (512, 512), 19))
    assert torch.cuda.max_memory_reserved() + GPU.context_bytes <= budget
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_a_real_shortage_leads_to_a_smaller_plan(caplog):
    model, data = (
        UNet(3, width=16).double().cuda(),
        (images(8, 3, 256, 256), labels(8, (256, 256), 3)),
    )
    twin, auto = copy.deepcopy(model), Autoscaler(model, cross_entropy, budget="6GB")
    expected = state_of(plain_step(twin, cross_entropy, *on_gpu(data)), twin)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
    try:
        assert_same(state_of(auto.backward(*data), model), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in caplog.text
