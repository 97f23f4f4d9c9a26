"""Finds this process's place among those that torchrun has started, if it has."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch
from torch import distributed as dist
from torch import nn

from memfit.autoscale.device.group import Group, PeerFailedError, Replicated
from memfit.errors import UserError, require

T = TypeVar("T")


def is_first() -> bool:
    """Say whether this is the process that prints and writes."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or os.environ.get("RANK", "0") == "0"


@dataclass(frozen=True)
class Processes:
    group: Group | None = None

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0

    @property
    def count(self) -> int:
        return self.group.size if self.group else 1

    def exchange(self, topic: str, item: T) -> list[T]:
        return self.group.exchange(topic, item) if self.group else [item]

    def replicated(self, model: nn.Module) -> nn.Module:
        return Replicated(model, self.group) if self.group else model

    def shard_of(self, batch_size: int) -> range:
        """Return the places in each batch that this process takes."""
        least = f"at least the number of processes, {self.count}"
        require(batch_size >= self.count, "train.batch_size", batch_size, least)
        start, stop = (-(-rank * batch_size // self.count) for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    @contextmanager
    def stopping_together(self) -> Iterator[None]:
        try:
            yield
            self.exchange("the end of the job", None)
        except Exception as error:
            if self.group is None:
                raise
            reports = self.group.failures(
                None if isinstance(error, PeerFailedError) else str(error)
            )
            if self.rank in reports:
                raise
            rank = min(reports)
            raise UserError(f"Process {rank} stopped: {reports[rank]}") from None


def join(device: torch.device) -> Processes:
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    return Processes(_group(device.type) if several else None)


@cache
def _group(kind: str) -> Group:
    """Make one group for all the jobs of a sweep, as a second one may fail to connect."""
    if not dist.is_initialized():
        backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
        dist.init_process_group(backend if dist.is_backend_available(backend) else "gloo")
        atexit.register(dist.destroy_process_group)
    return Group()
