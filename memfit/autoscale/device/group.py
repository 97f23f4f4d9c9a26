"""Collective operations that a failure in one process cannot turn into a hang.

Each begins with a roll call. A process that has failed answers the next one, whichever operation
the others are at, and so all learn of the failure at the same point.
"""

import zlib
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

T = TypeVar("T")

_LARGEST_BUNDLED_BYTES = 1 << 20


class PeerFailedError(Exception):
    """Another process has failed. `Group.failures` must be called next."""


class DisagreementError(RuntimeError):
    """The processes are not taking the same step."""


class Group:
    def __init__(self, group: Any = None) -> None:
        self._group = group or dist.group.WORLD
        self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)
        self._host_group = self._group
        if "gloo" not in dist.get_backend(self._group):  # A roll call must not need the GPU.
            ranks = dist.get_process_group_ranks(self._group)
            self._host_group = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)

    def exchange(self, topic: str, item: T) -> list[T]:
        """Every process's item, in the order of their ranks."""
        self._roll_call(topic)
        return self._gathered(item)

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each contiguous tensor with its sum over the processes."""
        small = defaultdict(list)
        for tensor in tensors:
            if tensor.nbytes <= _LARGEST_BUNDLED_BYTES:
                small[tensor.dtype, tensor.device].append(tensor.view(-1))
        bundles = [torch.cat(parts) for parts in small.values()]
        large = [tensor for tensor in tensors if tensor.nbytes > _LARGEST_BUNDLED_BYTES]
        self._roll_call(f"sums of {[tensor.numel() for tensor in tensors]}")
        for tensor in (*bundles, *large):
            dist.all_reduce(tensor, group=self._host_group if tensor.is_cpu else self._group)
        for bundle, parts in zip(bundles, small.values(), strict=True):
            for part, total in zip(parts, bundle.split([len(p) for p in parts]), strict=True):
                part.copy_(total)

    def failures(self, report: T | None) -> dict[int, T]:
        """Every process calls this, with None after a `PeerFailedError`. Returns the reports."""
        if report is not None:
            self._highest(1, 0, 0)
        return {rank: each for rank, each in enumerate(self._gathered(report)) if each is not None}

    def _roll_call(self, topic: str) -> None:
        code = zlib.crc32(topic.encode())
        failed, highest, negated_lowest = self._highest(0, code, -code)
        if failed:
            raise PeerFailedError
        if highest != -negated_lowest:
            raise DisagreementError(
                f"The processes are out of step: process {self.rank} is at {topic[:60]}. Each must "
                "call backward equally often, with the same model, loss and options."
            )

    def _highest(self, *numbers: int) -> list[int]:
        tensor = torch.tensor(numbers, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return tensor.tolist()

    def _gathered(self, item: T) -> list[T]:
        items = [item] * self.size
        dist.all_gather_object(items, item, self._host_group)
        return items


class Replicated(nn.Module):
    """Marks a model of which each process has a copy, without DistributedDataParallel's buckets."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        super().__init__()
        self.module, self.group = module, group
