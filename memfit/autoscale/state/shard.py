"""One process's part of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.group import DisagreementError, Group
from memfit.autoscale.device.torch_private import tree_leaves, tree_map_only
from memfit.autoscale.state.batch import map_batch, map_tensors
from memfit.autoscale.state.random_state import RandomState


@dataclass(frozen=True)
class Shard:
    """The batch is the processes' samples, one after another in the order of their ranks."""

    group: Group
    counts: tuple[int, ...]

    @classmethod
    def agree(cls, group: Group, batch: Any, count: int) -> "Shard":
        """`batch` is this process's inputs and targets, of `count` samples."""

        def describe(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if isinstance(leaf, int | float) else None
            if leaf.shape[:1] == (count,):
                return tuple(leaf.shape[1:]), leaf.dtype
            return tuple(leaf.shape), leaf.dtype, repr(float(leaf.detach().double().sum()))

        batch = map_batch(lambda rows: rows, batch, count, lambda items: "a list of samples")
        own = [item for item in map(describe, tree_leaves(batch)) if item is not None]
        counts, descriptions = zip(*group.exchange("a new batch", (count, own)), strict=True)
        for rank, description in enumerate(descriptions):
            if description != descriptions[0]:
                raise DisagreementError(
                    f"The batches of processes 0 and {rank} do not join into one: "
                    f"{descriptions[0]} against {description}. Samples must have one shape "
                    "everywhere, and whatever is not per sample must be equal."
                )
        return cls(group, counts)

    @property
    def batch(self) -> int:
        return sum(self.counts)

    @property
    def count(self) -> int:
        return self.counts[self.group.rank]

    @property
    def start(self) -> int:
        return sum(self.counts[: self.group.rank])

    def is_part(self, tensor: Tensor) -> bool:
        return tensor.shape[:1] == (self.count,)

    def own_rows(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.start + self.count]

    def joined(self, tree: Any) -> Any:
        """Return the tree with the whole batch in place of each part."""

        def join(part: Tensor) -> Tensor:
            if not self.is_part(part):
                return part
            whole = torch.zeros((self.batch, *part.shape[1:]), dtype=part.dtype, device=part.device)
            self.own_rows(whole).copy_(part.detach())
            self.group.add_up([whole.view(-1).view(torch.uint8)])
            return whole

        return tree_map_only(Tensor, join, tree)

    def joined_list(self, items: list[Any]) -> list[Any]:
        parts = self.group.exchange("a list of samples", map_tensors(Tensor.cpu, items))
        parts[self.group.rank] = items
        return [item for part in parts for item in part]

    @contextmanager
    def same_random_numbers(self, device: torch.device) -> Iterator[None]:
        """Every process draws what the first does, and the others' generators stay untouched."""
        own = RandomState(device)
        first = self.group.exchange("the random state", own)[0]
        first.restore(device)
        try:
            yield
        finally:
            if self.group.rank:
                own.restore()
