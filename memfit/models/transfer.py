"""Starts a network from weights that were made for another task, or by other code."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from memfit.errors import UserError, first_of
from memfit.models.hardnet import FCHarDNet70
from memfit.models.hardnet_unet import HarDNetUNet

Tensors = dict[str, Tensor]

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""Torch puts these into the keys of any block that it compiles, checkpoints or distributes."""
_NEGLIGIBLE = 1e-20
"""Decay leaves such weights. Their products are denormal, which slows a CPU several times."""
_LEAST_SHARE_BY_ORDER = 0.9


@dataclass(frozen=True)
class Pretrained:
    source: str
    tensors: Tensors
    class_names: list[str] | None = None
    bgr: bool | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """This is what else is known of the model."""


@torch.no_grad()
def transfer(
    network: nn.Module, given: Pretrained, heads: Collection[str], names: Sequence[str], bgr: bool
) -> list[str]:
    """Load what fits, and return a report of it, line by line.

    Args:
        heads: The network's tensors that have a row for each of the classes in `names`.
        bgr: Whether the network will get its channels in reverse.
    """
    own: Tensors = network.state_dict()
    found = _by_name(own, given.tensors)
    by_order = _by_order(own, given.tensors) if _has_the_same_order(network, given) else {}
    ordered = len(by_order) > 2 * len(found)
    found = by_order if ordered else found
    rows = _rows(names, given.class_names)
    loaded = []
    for key, tensor in found.items():
        if tensor.is_floating_point():
            tensor = tensor.masked_fill(tensor.abs() < _NEGLIGIBLE, 0)
        if key in heads and rows is not None and tensor.shape[1:] == own[key].shape[1:]:
            own[key][list(rows)] = tensor[list(rows.values())].to(own[key])
        elif tensor.shape == own[key].shape:
            own[key].copy_(tensor)
        else:
            continue
        loaded.append(key)
    counted = [key for key, tensor in own.items() if tensor.ndim]
    fresh = [key for key in counted if key not in loaded]
    if not any(own[key].ndim > 1 for key in loaded if key not in heads):
        raise UserError(
            f"weights: nothing in {given.source} fits a {type(network).__name__}. Its names begin "
            f"with {first_of(given.tensors, 2)}, and the network's with {first_of(own, 2)}. Choose "
            "the model and the model.* keys that they were trained with."
        )

    how = "layer order and shape" if ordered else "name"
    lines = [f"{len(counted) - len(fresh)} of {len(counted)} tensors from {given.source}, by {how}"]
    if fresh:
        layers = list(dict.fromkeys(".".join(key.split(".")[:-1][:2]) for key in fresh))
        lines.append(f"not loaded: {first_of(layers, 12)}")
    if rows is not None:
        new = [name for row, name in enumerate(names) if row not in rows]
        lines.append(f"{len(rows)} classes matched by name; new: {', '.join(new) or 'none'}")
    # FC-HarDNet's authors trained on OpenCV's channel order.
    was_bgr = ordered and isinstance(network, FCHarDNet70) if given.bgr is None else given.bgr
    first = next(key for key, tensor in own.items() if tensor.ndim >= 4)
    if (given.bgr is not None or ordered) and was_bgr != bgr and first in loaded:
        own[first].copy_(own[first].flip(1))
        lines.append(f"they were made for {'BGR' if was_bgr else 'RGB'}, so {first} is reversed")
    return lines


def _rows(names: Sequence[str], earlier: list[str] | None) -> dict[int, int] | None:
    if earlier is None:
        return None
    rows = {name.casefold(): row for row, name in enumerate(earlier)}
    return {row: rows[n.casefold()] for row, n in enumerate(names) if n.casefold() in rows}


def _by_name(own: Tensors, given: Tensors) -> Tensors:
    candidates = [given]
    while any(_unwrapped(key).startswith("model.") for key in given):
        given = {_unwrapped(key).removeprefix("model."): tensor for key, tensor in given.items()}
        candidates.append(given)
    prefixes = ("", "encoder.", "encoder.model.", "backbone.")
    keys = {_unwrapped(key): key for key in own} | {key: key for key in own}
    matches = (
        {
            keys[name]: tensor
            for key, tensor in tensors.items()
            if (name := prefix + key if prefix + key in own else prefix + _unwrapped(key)) in keys
        }
        for tensors in candidates
        for prefix in prefixes
    )
    return max(matches, key=len)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _has_the_same_order(network: nn.Module, given: Pretrained) -> bool:
    """Layers of one shape can be told apart only in a known layout: that of HarDNet's authors."""
    is_theirs = any(re.search(r"(^|\.)base\.\d+\.", _unwrapped(key)) for key in given.tensors)
    return is_theirs and isinstance(network, FCHarDNet70 | HarDNetUNet)


def _by_order(own: Tensors, given: Tensors) -> Tensors:
    """Each convolution, with its normalisation, takes the next one of the same shapes."""
    own_units, given_units = _units(own), _units(given)
    waiting = defaultdict(list)
    for unit in given_units:
        waiting[tuple(given[key].shape for key in unit)].append(unit)
    pairs = []
    for unit in own_units:
        if twins := waiting[tuple(own[key].shape for key in unit)]:
            pairs.append((unit, twins.pop(0)))
    # A few shapes agree between any two networks. A head may be missing on either side.
    if len(pairs) < max(2, _LEAST_SHARE_BY_ORDER * (min(len(own_units), len(given_units)) - 1)):
        return {}
    return {key: given[twin] for units in pairs for key, twin in zip(*units, strict=True)}


def _units(tensors: Tensors) -> list[list[str]]:
    units: list[list[str]] = []
    for key, tensor in tensors.items():
        if tensor.ndim > 1:
            units.append([key])
        elif tensor.ndim and units:
            units[-1].append(key)
    return units
