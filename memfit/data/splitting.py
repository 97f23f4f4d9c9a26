"""Sets samples aside for validation."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from memfit.config.data import DataSettings
from memfit.errors import UserError

SPLITS = ("train", "val", "test")


def held_out(
    names: Sequence[str], keys: Sequence[str], digests: Sequence[str], data: DataSettings
) -> set[str]:
    """Return the names to validate on, which are none if the samples cannot be parted.

    Samples with the same key stay on one side, and so do those with the same digest. The choice
    depends on the keys and the seed alone, whatever the machine or the files' order.
    """
    if data.fold is not None:
        return folds_of(names, keys, digests, data.folds, data.split_seed)[data.fold]
    groups = _shuffled_groups(names, keys, digests, data.split_seed) if names else []
    chosen: set[str] = set()
    wanted = data.val_share * len(names)
    for group in groups:
        if len(chosen) + len(group) / 2 <= wanted and len(chosen) + len(group) < len(names):
            chosen.update(group)
    if not chosen and len(groups) > 1:
        smallest = min(groups, key=len)
        chosen.update(smallest)
    return chosen


def folds_of(
    names: Sequence[str], keys: Sequence[str], digests: Sequence[str], count: int, seed: int
) -> list[set[str]]:
    """Each name is in one, and their sizes are as near as the groups allow."""
    groups = _shuffled_groups(names, keys, digests, seed) if names else []
    if 0 < len(groups) < count:
        raise UserError(
            f"data.folds={count} needs as many groups of samples, and there are {len(groups)}. Add "
            "more, or make fewer folds."
        )
    folds: list[set[str]] = [set() for _ in range(count)]
    for group in sorted(groups, key=len, reverse=True):
        min(folds, key=len).update(group)
    return folds


def _shuffled_groups(
    names: Sequence[str], keys: Sequence[str], digests: Sequence[str], seed: int
) -> list[list[str]]:
    groups = defaultdict(list)
    for name, group in zip(names, _joined(keys, digests), strict=True):
        groups[group].append(name)

    def rank(key: str) -> bytes:
        return hashlib.sha256(f"{seed} {key}".encode(errors="backslashreplace")).digest()

    return [groups[key] for key in sorted(groups, key=rank)]


def _joined(keys: Sequence[str], digests: Sequence[str]) -> list[str]:
    """Return for each sample the least of the keys that equal digests connect with its own."""
    from scipy.sparse import coo_array, csgraph  # SciPy is slow to load.

    distinct = sorted(set(keys))
    number = {key: index for index, key in enumerate(distinct)}
    own = [number[key] for key in keys]
    first: dict[str, int] = {}
    twins = [first.setdefault(d, n) if d else n for n, d in zip(own, digests, strict=True)]
    links = coo_array(([1] * len(own), (own, twins)), shape=(len(distinct), len(distinct)))
    components = csgraph.connected_components(links, directed=False)[1]
    least = np.unique(components, return_index=True)[1]
    return [distinct[least[components[index]]] for index in own]


def digest_of_names(names: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(names)).encode()).hexdigest()[:16]


def group_of(name: str, pattern: str | None) -> str:
    if pattern is None:
        return name
    match = re.search(pattern, name)
    if match is None:
        raise UserError(f"data.group_by={pattern} finds nothing in {name}. Widen the pattern.")
    return match[1 if match.lastindex else 0]
