"""Decides a step's samples and random numbers, which depend on the seed and the step alone."""

import random
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

_ORDER, _AUGMENTATION, _STEP = range(3)


def sample_generator(seed: int, epoch: int, index: int) -> np.random.Generator:
    """Return a sample's generator, and seed the global ones, which a user's `Dataset` may use."""
    _seed_host(_number(seed, _AUGMENTATION, epoch, index))
    return np.random.default_rng([seed, _AUGMENTATION, epoch, index])


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Seed dropout and the like, so that a checkpoint needs no generator's state."""
    number = _number(seed, _STEP, step)
    _seed_host(number)
    if device.type != "cpu":
        torch.manual_seed(number)  # It seeds every device, and so takes longer.


def _number(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(2)[1])


def _seed_host(number: int) -> None:
    torch.default_generator.manual_seed(number)
    random.seed(number)
    np.random.seed(number)  # noqa: NPY002


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)


@dataclass(frozen=True)
class Steps:
    """One epoch runs on into the next, so every batch is full."""

    samples: int
    batch_size: int
    seed: int
    share: range
    """These are the places in each batch that this process takes."""

    def keys(self, step: int) -> list[tuple[int, int]]:
        """Return the `(epoch, index)` of each sample."""
        places = (divmod(step * self.batch_size + place, self.samples) for place in self.share)
        return [(epoch, int(_order(self.seed, epoch, self.samples)[at])) for epoch, at in places]
