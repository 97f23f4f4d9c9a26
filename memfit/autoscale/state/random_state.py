"""The states of random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def state_of(device: torch.device) -> Tensor:
    """Return the state of torch's own generator for that device."""
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    """The device's generator goes on from `state`, and afterwards from where it was."""
    before = state_of(device)
    _set_state(state, device)
    try:
        yield
    finally:
        _set_state(before, device)


class RandomState:
    """Python's, NumPy's and torch's generators for the host and for `device`, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state()
        self._on_device = None if device.type in ("cpu", "meta") else state_of(device)
        self._python = random.getstate()
        self._numpy = np.random.get_state()  # noqa: NPY002

    def restore(self, device: torch.device | None = None) -> None:
        """`device` is given if the snapshot is another process's."""
        torch.set_rng_state(self._host)
        if self._on_device is not None:
            _set_state(self._on_device, device or self._device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002
