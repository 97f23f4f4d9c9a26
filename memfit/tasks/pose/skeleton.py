"""Holds body parts, and how they are joined and mirrored."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from memfit.errors import UserError

Pair = tuple[int, int]

_OPPOSITES = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "L": "R", "l": "r"}


@dataclass
class Skeleton:
    nodes: list[str]
    edges: list[Pair] = field(default_factory=list)
    symmetries: list[Pair] = field(default_factory=list)

    def index(self, key: str, name: Any) -> int:
        if str(name) not in self.nodes:
            raise UserError(
                f"{key}: there is no node {name}. The nodes are {', '.join(self.nodes)}."
            )
        return self.nodes.index(str(name))

    def pairs(self, key: str, names: list[Any]) -> list[Pair]:
        return [(self.index(key, first), self.index(key, second)) for first, second in names]

    def named(self, pairs: list[Pair]) -> str:
        return ", ".join(f"{self.nodes[a]}/{self.nodes[b]}" for a, b in pairs)

    def mirrored_order(self) -> list[int]:
        order = list(range(len(self.nodes)))
        for first, second in self.symmetries:
            order[first], order[second] = second, first
        return order

    def symmetries_by_name(self) -> list[Pair]:
        """Pair `leftear` with `rightear`, and `forelegL1` with `forelegR1`."""
        pairs: dict[int, int] = {}
        for index, name in enumerate(self.nodes):
            twins = (
                name[: found.start()] + right + name[found.end() :]
                for left, right in _OPPOSITES.items()
                for found in re.finditer(left, name)
            )
            twin = next((self.nodes.index(twin) for twin in twins if twin in self.nodes), None)
            if twin is not None and {index, twin}.isdisjoint({*pairs, *pairs.values()}):
                pairs[index] = twin
        return list(pairs.items())

    def tree(self, instances: np.ndarray) -> list[Pair]:
        """Return edges that reach every node once, from the root outwards.

        They are the skeleton's own where those will do, and else join the nodes that lie closest.
        """
        count = len(self.nodes)
        lengths = np.full((count, count), 1e9)
        sample = instances[:: max(1, len(instances) // 500)]
        distances = np.linalg.norm(sample[:, :, None] - sample[:, None], axis=3)
        known = np.isfinite(distances).sum(0)
        np.divide(np.nansum(distances, axis=0), known, out=lengths, where=known > 0)
        for first, second in self.edges:
            lengths[first, second] = lengths[second, first] = lengths[first, second] - 1e10
        sources = [a for a, _ in self.edges if all(b != a for _, b in self.edges)]
        reached, edges = sources[:1] or [int(known.diagonal().argmax())], []
        while len(reached) < count:
            rest = [node for node in range(count) if node not in reached]
            source, target = divmod(int(lengths[np.ix_(reached, rest)].argmin()), len(rest))
            edges.append((reached[source], rest[target]))
            reached.append(rest[target])
        return edges
