"""Keeps a moving average of the weights and the statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def _on_host(network: nn.Module) -> dict[str, Tensor]:
    return {key: tensor.to("cpu", copy=True) for key, tensor in network.state_dict().items()}


class WeightAverage:
    """It lies on the host, and takes nothing from a GPU's budget."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self._network, self._decay = network, decay
        self.weights, self._updates = _on_host(network), 0

    def update(self) -> None:
        """The decay rises from 0.1, or the random first weights would linger."""
        share = 1 - min(self._decay, (1 + self._updates) / (10 + self._updates))
        self._updates += 1
        for key, tensor in self._network.state_dict().items():
            if tensor.is_floating_point():
                self.weights[key].lerp_(tensor.cpu(), share)
            else:
                self.weights[key].copy_(tensor)

    @contextmanager
    def applied(self) -> Iterator[None]:
        trained = _on_host(self._network)
        self._network.load_state_dict(self.weights)
        try:
            yield
        finally:
            self._network.load_state_dict(trained)

    def state_dict(self) -> dict[str, Any]:
        """Whatever uses a checkpoint's `model` gets the average."""
        rest = {"trained": self._network.state_dict(), "updates": self._updates}
        return {"model": self.weights, "average": rest}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensor in state["model"].items():
            self.weights[key].copy_(tensor)
        self._network.load_state_dict(state["average"]["trained"])
        self._updates = state["average"]["updates"]
