"""Finds the samples in whatever holds a batch."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from memfit.autoscale.device import torch_private as private

_MOST_CHANNELS = 4


def tensors_in(tree: Any) -> list[Tensor]:
    found = []
    for leaf in private.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif items := _items(leaf):
            found += tensors_in(items)
    return found


def plain_mappings(batch: Any) -> Any:
    """Return the inputs with a dict in place of any other mapping, for `model(**inputs)`."""
    return dict(batch) if isinstance(batch, Mapping) and type(batch) is not dict else batch


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _mapped(function, tree, lambda part: False)


def _mapped(function: Callable[[Any], Any], tree: Any, is_whole: Callable[[Any], bool]) -> Any:
    """A container is copied only if something in it changes, since the user's code may fill it."""
    if isinstance(tree, Tensor) or is_whole(tree):
        return function(tree)
    parts, structure = private.tree_flatten(tree, is_leaf=lambda part: part is not tree)
    items = _items(tree) if structure.is_leaf() else {}
    parts = list(items.values()) if structure.is_leaf() else parts
    new = [_mapped(function, part, is_whole) for part in parts]
    if all(map(operator.is_, new, parts)):
        return tree
    if not items:
        return private.tree_unflatten(new, structure)
    changed = dict(zip(items, new, strict=True))
    if is_dataclass(tree):
        return replace(tree, **changed)  # type: ignore[type-var]
    if not isinstance(tree, MutableMapping):
        return changed
    (copied := copy.copy(tree)).update(changed)
    return copied


def _items(holder: Any) -> dict[Any, Any]:
    """Return what a dataclass holds, or a mapping that torch does not look into."""
    if is_dataclass(holder) and not isinstance(holder, type):
        return {item.name: getattr(holder, item.name) for item in fields(holder) if item.init}
    try:
        return dict(holder) if isinstance(holder, Mapping) else {}
    except Exception:  # A config's values may fail to resolve.
        return {}


def _lists_images(part: Any) -> bool:
    """Say whether it lists images, as for a detector, or tensors that differ in length."""
    if type(part) is not list or not part:
        return False
    if not all(isinstance(item, Tensor) and item.ndim for item in part):
        return False
    images = all(item.ndim == 3 and len(item) <= _MOST_CHANNELS for item in part)
    return images or len({len(item) for item in part}) > 1


def _parts(batch: Any) -> Iterator[Any]:
    """Yield its tensors, with each list of images as one."""
    for leaf in private.tree_leaves(batch, is_leaf=_lists_images):
        if type(leaf) is list or (isinstance(leaf, Tensor) and not leaf.is_nested):
            yield leaf
        elif items := _items(leaf):
            yield from _parts(items)


def batch_size(inputs: Any) -> int:
    """Return the length of what looks most like images. The recorder may find that it is not."""

    def likeness(part: Any) -> tuple[int, int]:
        if isinstance(part, Tensor):
            return part.ndim, part.numel()
        return part[0].ndim + 1, sum(map(Tensor.numel, part))

    sized = (part for part in _parts(inputs) if type(part) is list or part.ndim)
    return max(1, len(max(sized, key=likeness, default=())))


def per_sample(batch: Any, size: int) -> list[Tensor]:
    """Return the tensors that have an entry for each sample."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_batch(note, batch, size, lambda items: items)
    return found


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
        return on_rows(part) if not part.is_nested and part.shape[:1] == (size,) else part

    return _mapped(convert, tree, lists_samples)


def samples(tree: Any, size: int, start: int, stop: int) -> Any:
    return map_batch(lambda rows: rows[start:stop], tree, size, lambda items: items[start:stop])


def sizes_of(inputs: Any) -> tuple[tuple[Any, ...], tuple[tuple[int, ...], ...]]:
    """Return its tensors' kinds and shapes. A list of images counts as its largest."""
    kinds, shapes = [], []
    for tensors in map(tensors_in, _parts(inputs)):
        kinds.append((len(tensors), tensors[0].dtype, tensors[0].device, tensors[0].ndim))
        shapes.append(tuple(map(max, zip(*(t.shape for t in tensors), strict=False))))
    return tuple(kinds), tuple(shapes)
