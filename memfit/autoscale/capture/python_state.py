"""The Python state that a trace freezes: attributes, containers, closures and globals."""

import copy
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memfit.autoscale.capture.reads import Reads, is_users_file

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_CachedFunction: Any = type(cache(print))
_DATA = (*_PLAIN, list, dict, set, Tensor, _CachedFunction)
_ABSENT: Any = object()
# Where the names that code reads are not known, the search stops this many objects away from a
# module, and does not look inside the items of longer containers: they may be a whole data set.
_BLIND_DEPTH = 3
_BLIND_ITEMS = 1000
_ARRAY_ITEMS = 1 << 20


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, _PLAIN) and bool(a == b)


@dataclass(slots=True)
class _Slot:
    label: str
    read: Callable[[], tuple[Any, ...]]
    write: Callable[[tuple[Any, ...]], None]
    saved: tuple[Any, ...]
    keys: tuple[str, ...] = ()
    excused: Callable[[], bool] = bool
    """Whether a change is harmless. It is still undone, as it may hold fake tensors."""

    def changed(self) -> bool:
        now = self.read()
        identical = len(now) == len(self.saved) and all(map(is_, now, self.saved))
        return not identical and not same(now, self.saved)

    def describe(self) -> str:
        pairs = zip(self.keys, self.saved, self.read(), strict=False)
        key = next((key for key, old, new in pairs if not same(old, new)), None)
        return self.label if key is None else f"{self.label}.{key}"


class PythonState:
    """A shallow snapshot of everything reachable from `roots`.

    With `reads`, only attributes that the code named are followed, however deep they lie.
    Without, all attributes are, to a limited depth.
    """

    def __init__(self, roots: Iterable[Any], reads: Reads | None = None) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.iterators: list[str] = []
        """Their position can be neither compared nor restored."""
        self._slots: list[_Slot] = []
        self._seen: dict[int, Any] = {}
        self._memos: set[int] = set()
        """The global dicts of installed libraries, whose growth is taken to be caching."""
        self._names = reads.names if reads else None
        roots = list(roots)
        self._search(roots, reads)
        if reads and reads.computed:
            self._seen, self._names = {}, None
            self._search(roots, reads)

    def _search(self, roots: list[Any], reads: Reads | None) -> None:
        self._visit([(root, type(root).__name__, 0) for root in roots])
        for namespace, names in reads.globals if reads else ():
            self.add_globals(namespace, names)

    def add_globals(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        found = self._watch_keys(namespace, names, str(namespace.get("__name__")), 1)
        if "-packages" in str(namespace.get("__file__")):
            self._memos.update(id(value) for value, _, _ in found if isinstance(value, dict))
        self._visit(found)

    def first_change(self) -> str | None:
        changed = (slot for slot in self._slots if slot.changed())
        return next((slot.describe() for slot in changed if not slot.excused()), None)

    def restore(self) -> None:
        for slot in reversed(self._slots):
            if slot.changed():
                slot.write(slot.saved)

    def _visit(self, found: Iterable[tuple[Any, str, int]]) -> None:
        queue = deque(found)
        while queue:
            item, label, depth = queue.popleft()
            if isinstance(item, _PLAIN) or item is _ABSENT or id(item) in self._seen:
                continue
            if type(item).__module__.startswith("memfit.autoscale"):
                continue
            if isinstance(item, nn.Module):
                depth = 0
            if self._names is None and depth > _BLIND_DEPTH:
                continue
            self._seen[id(item)] = item
            queue.extend(self._watch(item, label, depth))

    def _add(
        self, label: str, read: Any, write: Any, keys: tuple[str, ...] = ()
    ) -> tuple[Any, ...]:
        self._slots.append(_Slot(label, read, write, read(), keys))
        return self._slots[-1].saved

    def _watch(self, item: Any, label: str, depth: int) -> Iterator[tuple[Any, str, int]]:
        """Take the snapshot of one object, and yield those it refers to."""
        children: Collection[Any] = ()
        if isinstance(item, Tensor):
            self.tensors.append(item)
            self._add(
                label, partial(_describe_tensor, item), lambda old: item.requires_grad_(old[0])
            )
        elif isinstance(item, np.ndarray):
            if item.size <= _ARRAY_ITEMS and item.flags.writeable and not item.dtype.hasobject:
                self._add(label, lambda: (item.tobytes(),), partial(_refill_array, item))
        elif isinstance(item, random.Random | np.random.RandomState | np.random.Generator):
            self._watch_generator(item, label)
        elif isinstance(item, dict):
            children = self._add(
                label, lambda: (*item, *item.values()), partial(_refill_dict, item)
            )
            if id(item) in self._memos:
                self._slots[-1].excused = partial(_has_only_grown, item, dict(item))
        elif isinstance(item, _CachedFunction):
            self._add(label, lambda: (item.cache_info().misses,), lambda old: item.cache_clear())
            self._slots[-1].excused = lambda: True
        elif isinstance(item, list | set | deque):
            children = self._add(label, lambda: tuple(item), partial(_refill, item))
        elif isinstance(item, tuple | frozenset):
            children = item
        elif isinstance(item, CellType):
            children = self._add(label, partial(_read_cell, item), partial(_write_cell, item))
        elif isinstance(item, MethodType):
            children = (item.__self__, item.__func__)
        elif isinstance(item, partial):
            children = (item.func, item.args, item.keywords)
        elif isinstance(item, FunctionType):
            cells = zip(item.__closure__ or (), item.__code__.co_freevars, strict=True)
            yield from ((cell, name, depth) for cell, name in cells)
            children = (item.__defaults__, item.__kwdefaults__, vars(item))
        elif isinstance(item, Iterator):
            self.iterators.append(label)
        elif not isinstance(item, logging.Logger):
            yield from self._watch_attributes(item, depth + 1)
        if self._names is not None or len(children) <= _BLIND_ITEMS:
            yield from ((child, label, depth) for child in children)

    def _watch_attributes(self, item: Any, depth: int) -> Iterator[tuple[Any, str, int]]:
        if isinstance(item, type | ModuleType):
            if _is_users(item):
                yield from self._watch_namespace(item, depth)
            return
        label = type(item).__name__
        if isinstance(item, nn.Module):
            self.modules.append(item)
        attributes = getattr(item, "__dict__", None)
        if self._names is None and isinstance(attributes, dict):
            keys = tuple(attributes)
            read = lambda: (*attributes.values(), *attributes)  # noqa: E731
            write = lambda old: _refill_dict(attributes, (*old[len(keys) :], *old[: len(keys)]))  # noqa: E731
            self._add(label, read, write, keys)
            yield from ((value, f"{label}.{key}", depth) for key, value in attributes.items())
        elif self._names is not None and isinstance(attributes, dict):
            # An instance attribute may yet hide its class's, as a patched `forward` does.
            inherited = self._names.intersection(dir(type(item)))
            names = self._names.intersection(attributes) | {n for n in inherited if n[0] != "_"}
            yield from self._watch_keys(attributes, names, label, depth)
        for cls in type(item).__mro__:
            yield cls, label, depth
            if "__slots__" in vars(cls):
                yield from self._watch_slots(item, cls, depth)

    def _watch_namespace(self, item: Any, depth: int) -> Iterator[tuple[Any, str, int]]:
        if self._names is None:
            keys = tuple(k for k, v in vars(item).items() if k[:2] != "__" and isinstance(v, _DATA))
        else:
            keys = tuple(self._names.intersection(vars(item)))

        def write(old: tuple[Any, ...]) -> None:
            for key, value in zip(keys, old, strict=True):
                setattr(item, key, value)

        saved = self._add(item.__name__, lambda: tuple(map(vars(item).get, keys)), write, keys)
        yield from ((v, f"{item.__name__}.{k}", depth) for k, v in zip(keys, saved, strict=True))

    def _watch_slots(self, item: Any, cls: type, depth: int) -> Iterator[tuple[Any, str, int]]:
        keys = tuple(k for k, v in vars(cls).items() if isinstance(v, MemberDescriptorType))

        def write(old: tuple[Any, ...]) -> None:
            for key, value in zip(keys, old, strict=True):
                if value is not _ABSENT:
                    object.__setattr__(item, key, value)

        saved = self._add(
            cls.__name__, lambda: tuple(getattr(item, k, _ABSENT) for k in keys), write, keys
        )
        yield from ((value, cls.__name__, depth) for value in saved)

    def _watch_keys(
        self, mapping: Any, names: Collection[str], label: str, depth: int
    ) -> list[tuple[Any, str, int]]:
        keys = tuple(names)
        absent = (_ABSENT,) * len(keys)

        def write(old: tuple[Any, ...]) -> None:
            for key, value in zip(keys, old, strict=True):
                if value is not _ABSENT:
                    mapping[key] = value
                elif not isinstance(mapping.get(key), ModuleType):
                    mapping.pop(key, None)

        saved = self._add(label, lambda: tuple(map(mapping.get, keys, absent)), write, keys)
        return [(value, f"{label}.{key}", depth) for key, value in zip(keys, saved, strict=True)]

    def _watch_generator(self, item: Any, label: str) -> None:
        if isinstance(item, random.SystemRandom):
            self.iterators.append(label)
        elif isinstance(item, random.Random):
            self._add(label, item.getstate, item.setstate)
        else:
            holder = getattr(item, "bit_generator", item)
            state = copy.deepcopy(holder.__getstate__())
            self._add(
                label,
                lambda: (pickle.dumps(holder.__getstate__()),),
                lambda _: holder.__setstate__(state),
            )


def _is_users(item: type | ModuleType) -> bool:
    module = item if isinstance(item, ModuleType) else sys.modules.get(item.__module__)
    file = getattr(module, "__file__", None)
    return (
        is_users_file(file)
        if file
        else getattr(module, "__name__", "") not in sys.builtin_module_names
    )


def _describe_tensor(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.requires_grad, tensor.shape, tensor.dtype, tensor.device


def _has_only_grown(mapping: dict[Any, Any], old: dict[Any, Any]) -> bool:
    return all(same(mapping.get(key, _ABSENT), value) for key, value in old.items())


def _refill_array(array: np.ndarray, old: tuple[bytes]) -> None:
    array[...] = np.frombuffer(old[0], array.dtype).reshape(array.shape)


def _refill_dict(mapping: dict[Any, Any], old: tuple[Any, ...]) -> None:
    mapping.clear()
    half = len(old) // 2
    for key, value in zip(old[:half], old[half:], strict=True):
        mapping[key] = value


def _refill(container: Any, old: tuple[Any, ...]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(old)


def _read_cell(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _write_cell(cell: CellType, old: tuple[Any, ...]) -> None:
    if old:
        cell.cell_contents = old[0]
