"""A GPU starts on a step while the rest of it is recorded, and the step stays the same."""

import copy
import logging

import pytest
import torch
from torch import nn

from memfit import Autoscaler, wrap
from memfit.autoscale.driver.recording import Recording
from tests import simulated
from tests.parity import (
    assert_parity,
    assert_same,
    cross_entropy,
    descend,
    images,
    labels,
    placed,
    plain_step,
    state_of,
)


class Network(nn.Module):
    """`middle` is called between its halves."""

    def __init__(self, middle=lambda self, x: x):
        super().__init__()

        def half(channels):
            layers = [[nn.Conv2d(c, 6, 3, padding=1), nn.BatchNorm2d(6)] for c in (channels, 6, 6)]
            return nn.Sequential(*(each for pair in layers for each in (*pair, nn.ReLU())))

        torch.manual_seed(0)
        self.first, self.second, self.middle, self.step = half(3), half(6), middle, 0
        self.offset = nn.Buffer(torch.zeros(6, 1, 1))
        self.double()

    def forward(self, x):
        return self.second(self.middle(self, self.first(x + self.offset[:3])))


def batch(side=8):
    return images(6, 3, side, side), labels(6, (side, side), 6)


def squares(output, targets):
    """It counts no labels, for which the first stage would have to wait."""
    return nn.functional.mse_loss(output, targets)


@pytest.fixture
def starts(monkeypatch, caplog):
    """It collects the tape's length at each early start. None may fail."""
    lengths, resume = [], Recording._resume

    def noting(self, choice, tape, until):
        lengths.extend([] if tape.breaks else [len(tape.entries)])
        return resume(self, choice, tape, until)

    monkeypatch.setattr(Recording, "_resume", noting)
    caplog.set_level(logging.DEBUG, "memfit")
    yield lengths
    assert not [each for each in caplog.get_records("call") if "could not run" in each.message]


@pytest.mark.parametrize("wraps", [False, True])
def test_stages_run_before_the_forward_pass_is_recorded(wraps, gpu, starts):
    seen = []
    model = placed(Network(lambda self, x: seen.append(len(starts)) or x))
    twin, data = copy.deepcopy(model), (batch()[0], images(6, 6, 8, 8))
    auto = None if wraps else Autoscaler(model, squares, micro_batch=2)
    model = wrap(model, micro_batch=2) if wraps else model
    early = []
    for _ in range(3):
        expected = state_of(plain_step(twin, squares, *data), twin)
        starts.clear()
        loss = plain_step(model, squares, *data) if wraps else auto.backward(*data)
        early.append(seen[-1])
        assert_same(state_of(loss, model), expected)
        descend(model, twin)
    assert early[0] == 0 < early[1] == early[2]


def changes_a_number(self, x):
    return x * (1 + self.step / 2)


def goes_another_way_once(self, x):
    return x.tanh() if self.step == 2 else x


def writes_to_what_was_read(self, x):
    if self.step == 2:
        self.offset.data.add_(1)
    return x + self.offset


def reads_a_value(self, x):
    return x / x.detach().max().item()


def draws(self, x):
    return nn.functional.dropout(x, 0.3)


@pytest.mark.parametrize(
    "middle",
    [changes_a_number, goes_another_way_once, writes_to_what_was_read, reads_a_value, draws],
)
@pytest.mark.parametrize("options", [{"micro_batch": 2}, {"budget": "min"}, {"bands": 2}])
def test_what_follows_an_early_stage_counts(middle, options, gpu, starts):
    def between(step, model, loss_fn):
        model.step = step

    data = batch()[0], images(6, 6, 8, 8)
    assert_parity(Network(middle), squares, *data, 5, between, **options)
    assert bool(starts) != (middle is draws and "budget" in options)  # The draw needs all the room.


def test_steps_that_alternate_waste_no_work(gpu, starts):
    model = Network(lambda self, x: x.tanh() if self.step % 2 else x)

    def between(step, model, loss_fn):
        model.step = step
        starts[:] = starts if step > 2 else []

    assert_parity(model, cross_entropy, *batch(), 6, between, micro_batch=2)
    assert not starts


def test_a_stage_that_starts_too_soon_reads_no_old_number(gpu, caplog):
    model = placed(Network(lambda self, x: x))
    model.first.insert(0, Scaled())
    auto = Autoscaler(model, cross_entropy, micro_batch=2)
    twin, data = copy.deepcopy(model), batch()
    caplog.set_level(logging.DEBUG, "memfit")
    for factor in (1.5, 2.5):
        model.first[0].factor = twin.first[0].factor = factor
        expected = state_of(plain_step(twin, cross_entropy, *data), twin)
        assert_same(state_of(auto.backward(*data), model), expected)
        descend(model, twin)
        choice = auto._training.latest_entry.choice
        choice.head_start = {1: 3}
    assert "could not run" in caplog.text


class Scaled(nn.Module):
    def forward(self, x):
        return x * self.factor


@pytest.mark.parametrize("options", [{"micro_batch": 1}, {"budget": "min"}])
def test_the_budget_holds_beside_a_large_draw(options, sim, starts):
    model = Network(lambda self, x: x)
    model.second.insert(6, nn.Dropout(0.3))
    data = [images(6, channels, 64, 64).to(sim) for channels in (3, 6)]
    auto = Autoscaler(model.to(sim), squares, **options)
    for _ in range(3):
        simulated.reset_peak()
        auto.backward(*data)
        assert simulated.counter("peak") <= auto.plan.peak_bytes
        model.zero_grad()


def test_a_cpu_records_first(starts):
    assert_parity(Network(), cross_entropy, *batch(), 3, micro_batch=2)
    assert not starts
