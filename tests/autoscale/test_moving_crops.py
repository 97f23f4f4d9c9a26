"""A crop whose offset changes from step to step stays exact, and is not compiled each time."""

import pytest
from torch import nn

from memfit.autoscale.driver import compiler
from tests.autoscale.small import net
from tests.parity import assert_fully_split, assert_parity, cross_entropy, images, labels

OFFSETS = 1, 2, 7, 1, 5, 0, 3, 8


class Cropping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.top = function, 0

    def forward(self, x):
        return self.function(x, self)


def crop(x, m):
    return x[:, :, m.top : m.top + 8, 8 - m.top : 16 - m.top]


def written_crop(x, m):
    x = x * 2
    x[:, :, m.top : m.top + 3] *= 3
    return x[:, :, 4:12, 4:12]


def two_crops(x, m):
    above, below = (x[:, :, top : top + 8, :8] for top in (m.top, 8 - m.top))
    return above * below.tanh()


def steps(monkeypatch, place, function, **options):
    """Check a step at each offset, and return the last plan and the programs made by each step."""
    cropping, programs, counts, program = Cropping(function), [], [], compiler.Program
    model = net(cropping) if place == "inner" else nn.Sequential(cropping, net())
    monkeypatch.setattr(compiler, "Program", lambda s: programs.append(s) or program(s))

    def move(step, model, loss_fn):
        counts.append(len(programs))
        for module in model.modules():
            module.top = OFFSETS[step]

    batch = images(4, 3, 16, 16), labels(4, (8, 8), 3)
    auto = assert_parity(model, cross_entropy, *batch, len(OFFSETS), move, **options)
    return auto.plan, [*counts[::2], len(programs)]


@pytest.mark.parametrize("place", ["input", "inner"])
@pytest.mark.parametrize("function", [crop, two_crops])
def test_two_offsets_give_the_program_for_all(monkeypatch, place, function):
    plan, programs = steps(monkeypatch, place, function, micro_batch=2)
    assert programs[2] == programs[-1] == 2
    assert_fully_split(plan, 2)


@pytest.mark.parametrize("place", ["input", "inner"])
def test_a_write_through_a_moving_slice_is_exact(monkeypatch, place):
    steps(monkeypatch, place, written_crop, micro_batch=2)


@pytest.mark.parametrize("place", ["input", "inner"])
@pytest.mark.parametrize("function", [crop, two_crops])
def test_a_program_in_bands_serves_only_its_own_offsets(monkeypatch, place, function):
    steps(monkeypatch, place, function, bands=2)
