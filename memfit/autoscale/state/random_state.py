"""Snapshots of the global random generators."""

import random

import numpy as np
import torch


class TorchRandomState:
    """Torch's generators for the host and for `device`, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.states = [torch.get_rng_state()]
        if device.type not in ("cpu", "meta"):
            self.states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self, device: torch.device | None = None) -> None:
        """`device` is given if the snapshot is another process's."""
        device = device or self._device
        torch.set_rng_state(self.states[0])
        for state in self.states[1:]:
            torch.get_device_module(device).set_rng_state(state, device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchRandomState) and all(
            map(torch.equal, self.states, other.states)
        )


class RandomState:
    """Torch's, Python's and NumPy's global generators, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._torch = TorchRandomState(device)
        self._python = random.getstate()
        self._numpy = np.random.get_state()  # noqa: NPY002

    def restore(self, device: torch.device | None = None) -> None:
        self._torch.restore(device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002

    def python_or_numpy_moved(self) -> bool:
        same_numpy = all(map(np.array_equal, self._numpy, np.random.get_state()))  # noqa: NPY002
        return not same_numpy or self._python != random.getstate()
