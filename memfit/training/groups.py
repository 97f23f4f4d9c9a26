"""Decides which weights train, and with what share of the rate and of the decay."""

import re
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from memfit.config.training import OptimSettings
from memfit.errors import UserError, first_of

_BLOCK = re.compile(r"(?:.*\.)?(?:blocks?|layers?|stages?)\d*\.\d+(?=\.)")


@dataclass(frozen=True)
class Rule:
    match: str
    lr_mult: float = 1.0
    decay_mult: float = 1.0


def freeze(network: nn.Module, patterns: list[str]) -> None:
    """A frozen normalisation keeps its statistics too."""
    for pattern in patterns:
        for name in _matching("optim.frozen", pattern, network):
            network.get_parameter(name).requires_grad_(False)
        for name, module in network.named_modules():
            has_statistics = getattr(module, "running_mean", None) is not None
            if has_statistics and re.search(pattern, f"{name}.weight"):
                module.eval()
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UserError(f"optim.frozen={patterns} leaves nothing to train. Freeze less.")


def multipliers(
    network: nn.Module, rules: list[Rule], optim: OptimSettings
) -> dict[tuple[float, float], list[nn.Parameter]]:
    """Return the weights that train, by their factors for the rate and the decay."""
    rule_of: dict[str, Rule] = {}
    for rule in reversed(rules):  # The first that matches counts.
        rule_of |= dict.fromkeys(_matching("optim.groups", rule.match, network), rule)
    layer_decay, decays_vectors = optim.layer_decay, optim.decay_norms_and_biases
    below_top = _layers_below_the_top(network, optim.stages_by_number) if layer_decay != 1 else {}
    groups = defaultdict(list)
    for name, weight in network.named_parameters():
        rule = rule_of.get(name, Rule(""))
        rate = rule.lr_mult * layer_decay ** below_top.get(name, 0)
        decay = rule.decay_mult if decays_vectors or weight.ndim > 1 else 0
        if weight.requires_grad:
            groups[rate, decay].append(weight)
    return groups


def _matching(key: str, pattern: str, network: nn.Module) -> list[str]:
    names = [name for name, _ in network.named_parameters()]
    if found := [name for name in names if re.search(pattern, name)]:
        return found
    parts = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
    raise UserError(
        f"{key}: {pattern} is in no weight's name. They begin with {first_of(parts, 12)}. Choose "
        "among those, or leave it out."
    )


def _layers_below_the_top(network: nn.Module, by_number: bool) -> dict[str, int]:
    """Each numbered block of the encoder is a layer. What comes before the first is another."""
    names = [name for name, _ in network.named_parameters()]
    matches = {name: match[0] for name in names if (match := _BLOCK.match(name))}
    if not matches:
        raise UserError(
            "optim.layer_decay needs numbered blocks, such as encoder.layer.0, and this model has "
            "none. Give the rates in optim.groups."
        )
    encoder = next(iter(matches)).partition(".")[0].rstrip("0123456789")
    blocks = {name: block for name, block in matches.items() if name.startswith(encoder)}
    numbers = {block: number for number, block in enumerate(dict.fromkeys(blocks.values()), 1)}
    firsts = {_number(block): number for block, number in reversed(numbers.items())}
    depths, layer = {}, 0
    for name in names[: names.index(list(blocks)[-1]) + 1]:
        layer = numbers[blocks[name]] if name in blocks else layer
        # A stage's embedding comes just before its blocks, wherever it stands among the weights.
        before = firsts.get(_number(name), 0) - 1 if by_number and "embed" in name else 0
        depths[name] = len(numbers) + 1 - max(layer, before)
    return depths


def _number(name: str) -> str:
    return "".join(re.findall(r"\d+", name)[:1])
