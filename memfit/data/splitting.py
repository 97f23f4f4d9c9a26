"""Sets samples aside for validation."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from memfit.errors import UserError


def held_out(
    names: Sequence[str], keys: Sequence[str], digests: Sequence[str], share: float, seed: int
) -> set[str]:
    """The names to validate on. Empty if the samples cannot be parted.

    Samples with the same key stay on one side, and so do those with the same digest. The choice
    depends on the keys and the seed alone, whatever the machine or the files' order.
    """
    leader: dict[str, str] = {}

    def root(key: str) -> str:
        while leader.setdefault(key, key) != key:
            leader[key] = key = leader[leader[key]]
        return key

    first_with: dict[str, str] = {}
    for key, digest in zip(keys, digests, strict=True):
        low, high = sorted((root(key), root(first_with.setdefault(digest or key, key))))
        leader[high] = low
    groups = defaultdict(list)
    for name, key in zip(names, keys, strict=True):
        groups[root(key)].append(name)

    def rank(key: str) -> bytes:
        return hashlib.sha256(f"{seed} {key}".encode(errors="backslashreplace")).digest()

    chosen: set[str] = set()
    wanted = share * len(names)
    for key in sorted(groups, key=rank):
        if len(chosen) + len(groups[key]) / 2 <= wanted and len(chosen) + len(groups[key]) < len(
            names
        ):
            chosen.update(groups[key])
    if not chosen and len(groups) > 1:
        chosen.update(groups[min(groups, key=lambda key: (len(groups[key]), rank(key)))])
    return chosen


def digest_of_names(names: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(names)).encode()).hexdigest()[:16]


def group_of(name: str, pattern: str | None) -> str:
    if pattern is None:
        return name
    match = re.search(pattern, name)
    if match is None:
        raise UserError(f"data.group_by={pattern} finds nothing in {name}. Widen the pattern.")
    return match[1 if match.lastindex else 0]
