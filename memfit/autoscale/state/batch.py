"""Finds the samples in whatever holds a batch."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from memfit.autoscale.device import torch_private as private

_MOST_CHANNELS = 4


def tensors_in(tree: Any) -> list[Tensor]:
    found = []
    for leaf in private.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(_items(leaf))
    return found


def plain_mappings(batch: Any) -> Any:
    """The inputs with a dict in place of any other mapping, as `model(**inputs)` takes them."""
    return dict(batch) if isinstance(batch, Mapping) and type(batch) is not dict else batch


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _mapped(function, tree, lambda part: False)


def cut_from_their_graphs(batch: Any) -> tuple[Any, dict[Tensor, Tensor]]:
    """Replace each tensor that needs a gradient with a leaf, so that a step can be repeated."""
    stand_ins = {t: t.detach().requires_grad_() for t in tensors_in(batch) if t.requires_grad}
    if stand_ins:
        batch = map_tensors(lambda t: stand_ins.get(t, t), batch)
    return batch, {leaf: tensor for tensor, leaf in stand_ins.items()}


def _mapped(function: Callable[[Any], Any], tree: Any, is_whole: Callable[[Any], bool]) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or is_whole(leaf):
            return function(leaf)
        if not isinstance(leaf, Mapping) or not tensors_in(items := _items(leaf)):
            return leaf
        items = _mapped(function, items, is_whole)
        if not isinstance(leaf, MutableMapping):
            return items
        twin = copy.copy(leaf)
        twin.update(items)
        return twin

    return private.tree_map(convert, tree, is_leaf=is_whole)


def _items(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Of a mapping that torch does not look into. A config's values may fail to resolve."""
    try:
        return dict(mapping)
    except Exception:
        return {}


def _lists_images(part: Any) -> bool:
    """As torchvision's detectors take them, or any tensors that have no first axis in common."""
    if type(part) is not list or not part:
        return False
    if not all(isinstance(item, Tensor) and item.ndim for item in part):
        return False
    images = all(item.ndim == 3 and len(item) <= _MOST_CHANNELS for item in part)
    return images or len({len(item) for item in part}) > 1


def batch_size(inputs: Any) -> int:
    """The length of the first tensor, or of the first list of images."""
    if isinstance(inputs, Tensor):
        return max(1, len(inputs)) if inputs.ndim else 1
    leaves = private.tree_leaves(inputs, is_leaf=_lists_images)
    sized = (
        leaf for leaf in leaves if type(leaf) is list or (isinstance(leaf, Tensor) and leaf.ndim)
    )
    return max(1, next(map(len, sized), 1))


def map_batch(
    on_rows: Callable[[Tensor], Any], tree: Any, size: int, on_list: Callable[[Any], Any]
) -> Any:
    """Apply the first to each tensor with a row for each sample, and the second to each list with
    an item for each."""

    def lists_samples(part: Any) -> bool:
        if type(part) is not list or len(part) != size:
            return False
        stacked = all(isinstance(t, Tensor) and t.shape[:1] == (size,) for t in part)
        return not stacked or _lists_images(part)

    def convert(part: Any) -> Any:
        if type(part) is list:
            return on_list(part)
        return on_rows(part) if part.shape[:1] == (size,) else part

    return _mapped(convert, tree, lists_samples)


def samples(tree: Any, size: int, start: int, stop: int) -> Any:
    return map_batch(lambda rows: rows[start:stop], tree, size, lambda items: items[start:stop])


def sizes_of(inputs: Any) -> tuple[tuple[Any, ...], tuple[tuple[int, ...], ...]]:
    """What kinds of tensors it holds, and their shapes. A list of images counts as its largest."""
    kinds, shapes = [], []
    for leaf in private.tree_leaves(inputs, is_leaf=_lists_images):
        if tensors := tensors_in(leaf):
            kinds.append((len(tensors), tensors[0].dtype, tensors[0].device, tensors[0].ndim))
            shapes.append(tuple(map(max, zip(*(t.shape for t in tensors), strict=False))))
    return tuple(kinds), tuple(shapes)
