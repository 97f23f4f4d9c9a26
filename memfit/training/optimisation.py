"""Builds the optimiser that the `optim.*` keys describe."""

import inspect
from typing import Any

import torch
from torch import nn

from memfit.config.training import OptimSettings
from memfit.errors import require
from memfit.importing import call_target, import_target, takes
from memfit.training.groups import Rule, freeze, multipliers


def build_optimizer(
    optim: OptimSettings, network: nn.Module, rates: dict[str, float]
) -> torch.optim.Optimizer:
    """It also freezes what is to be frozen. `rates` are the model's own shares of the rate."""
    if optim.frozen:
        freeze(network, optim.frozen)
    rules = [Rule(**entry | {"match": str(entry["match"])}) for entry in optim.groups]
    rules += [Rule(*pair) for pair in rates.items()]
    groups = multipliers(network, rules, optim)
    weights = [
        dict(params=own, lr=optim.lr * rate, lr_mult=rate, weight_decay=optim.weight_decay * decay)
        for (rate, decay), own in groups.items()
    ]
    if optim._target_:
        return _own(optim, optim._target_, weights)
    if optim.name == "sgd":
        return torch.optim.SGD(
            weights, optim.lr, optim.momentum, 0, optim.weight_decay, optim.nesterov
        )
    adam = torch.optim.AdamW if optim.name == "adamw" else torch.optim.Adam
    first, second = optim.betas
    return adam(weights, optim.lr, (first, second), optim.eps, optim.weight_decay, optim.amsgrad)


def _own(optim: OptimSettings, target: str, weights: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind = import_target("optim", target)
    for key in ("lr", "weight_decay"):
        require(key not in optim.args, "optim.args", optim.args, f"without {key}: set optim.{key}")
    decays = takes(kind, "weight_decay") or not optim.weight_decay
    require(decays, "optim.weight_decay", optim.weight_decay, f"0, as {target} has no decay")
    offered = dict(params=weights, lr=optim.lr, weight_decay=optim.weight_decay)
    optimizer = call_target("optim", kind, optim.args, offered)
    expected = "an optimiser whose step needs no closure"
    require(isinstance(optimizer, torch.optim.Optimizer), "optim._target_", target, expected)
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    require(not closure or closure.default is None, "optim._target_", target, expected)
    assert isinstance(optimizer, torch.optim.Optimizer)
    return optimizer
