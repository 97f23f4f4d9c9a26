"""A map skips its detour through a wider type, and every value stays the same."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler
from memfit.autoscale.device.calibration import calibrate
from memfit.autoscale.device.hardware import GPU, MB
from memfit.autoscale.device.memory import memory_of
from memfit.autoscale.driver import compiler
from tests.parity import assert_same, cross_entropy, images, labels, placed, plain_step, state_of


class Decoder(nn.Module):
    def __init__(self, join):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.down = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, 2, 1)
        self.head, self.join = nn.Conv2d(8, 3, 3, padding=1), join

    def forward(self, x):
        skip = self.stem(x)
        return self.head(self.join(self.down(skip), skip))


def grown(x, mode="bilinear"):
    return F.interpolate(x, (8, 12), mode=mode)


def with_a_second_reader(low, skip):
    joined = torch.cat([grown(low.double()), skip], 1)
    return joined.float() + joined.sin().float()


def in_overlapping_slices(low, skip):
    wide = torch.cat([grown(low), skip], 1).double()
    return torch.cat([wide[:, :6], wide[:, 4:6]], 1).float()


JOINS = {
    "a narrow part": lambda low, skip: torch.cat([grown(low.double()), skip], 1).float(),
    "all widened": lambda low, skip: torch.cat([grown(low).double(), skip.double()], 1).float(),
    "one size": lambda low, skip: torch.cat([grown(low.double()), grown(skip.double())], 1).float(),
    "channels-last": lambda low, skip: torch.cat(
        [
            each.contiguous(memory_format=torch.channels_last).double()
            for each in (grown(low), skip)
        ],
        1,
    ).float(),
    "slices": lambda low, skip: torch.cat(
        [part.float() for part in (skip.double()[:, 2:], grown(low), skip.double()[:, :2])], 1
    ),
    "narrowed first": lambda low, skip: torch.cat([grown(low).half().float(), skip], 1),
    "a second reader": with_a_second_reader,
    "overlapping slices": in_overlapping_slices,
}


def staged(model, data, **options):
    model = copy.deepcopy(model)
    auto = Autoscaler(model, cross_entropy, micro_batch=2, **options)
    return state_of(auto.backward(*data), model), auto.explain(*data)


@pytest.mark.parametrize("name", JOINS)
def test_no_bit_changes(name, monkeypatch):
    model, data = Decoder(JOINS[name]), (images(4, 3, 8, 12).float(), labels(4, (8, 12), 3))
    ours, _ = staged(model, data)
    monkeypatch.setattr(compiler, "skip_wide_detours", lambda graph, hardware: 0.0)
    assert_same(ours, staged(model, data)[0], 0)
    assert_same(ours, state_of(plain_step(model, cross_entropy, *data), model), 1e-5)


@pytest.mark.parametrize("name", ["a narrow part", "all widened", "one size"])
def test_nothing_wide_is_joined(name):
    data = images(4, 3, 8, 12).float(), labels(4, (8, 12), 3)
    assert "float64[4*, 8, 8, 12]" not in staged(Decoder(JOINS[name]), data)[1]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_resizes_in_16_bits_and_adds_up_in_32(mode, precision, gpu, monkeypatch):
    model = placed(Decoder(lambda low, skip: torch.cat([grown(low.float(), mode), skip], 1)))
    data = images(4, 3, 8, 12).float(), labels(4, (8, 12), 3)
    ours, text = staged(model, data, precision=precision)
    resizes = [line.split()[1] for line in text.splitlines() if "= upsample" in line]
    assert [kind.startswith("float32") for kind in resizes] == [False, True]
    monkeypatch.setattr(compiler, "skip_wide_detours", lambda graph, hardware: 0.0)
    assert_same(ours, staged(model, data, precision=precision)[0], 1e-3)


@pytest.mark.parametrize("error", [0, 0.01])
def test_calibration_finds_a_kernel_that_rounds_otherwise(error, sim, monkeypatch):
    def resize(x, *args, plain=F.interpolate, **options):
        exact = plain(x.float(), *args, **options)
        return (exact * (1 + error * (x.dtype != torch.float32))).to(x.dtype)

    monkeypatch.setattr(F, "interpolate", resize)
    assert calibrate(memory_of(sim), torch.bfloat16, GPU, MB).resizes_round_once == (not error)
