"""Plans a workload, and says which recipe changes would fit where it does not."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.device.torch_private import tree_map_only
from memfit.autoscale.errors import BudgetError, UnsplittableError
from memfit.autoscale.plan import Plan
from memfit.autoscale.schedule import stored
from memfit.autoscale.schedule.search import OutOfTimeError, until
from memfit.config.base import ADVICE_SECONDS
from memfit.config.training import MemorySettings, TrainSettings
from memfit.data.cache import Cache
from memfit.errors import UserError
from memfit.task.remedies import over_budget
from memfit.task.workload import Workload
from memfit.training.processes import Processes
from memfit.training.reporting import say


def as_dtype(batch: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, batch)


@dataclass(frozen=True)
class Planning:
    workload: Workload
    optimizer: torch.optim.Optimizer
    train: TrainSettings
    memory: MemorySettings
    processes: Processes
    kind: type[Autoscaler] = Autoscaler

    def autoscaler(self) -> Autoscaler:
        model = self.processes.replicated(self.workload.model)
        options = self.memory.options(self.train)
        return self.kind(model, self.workload.loss_fn, optimizer=self.optimizer, **options)

    def example(self) -> Any:
        """Return inputs and targets in the shape of this process's batches."""
        count = len(self.processes.shard_of(self.train.batch_size))
        with torch.random.fork_rng(devices=[]):
            return as_dtype(self.workload.example(count, self.workload.crop), self.train.dtype)

    def prepare(self, auto: Autoscaler) -> Plan:
        try:
            with self._schedules_kept():
                return auto.prepare(*self.example())
        except UnsplittableError as error:
            keys = str(error).replace("micro_batch", "memory.micro_batch")
            raise UserError(keys.replace("exact=False", "memory.exact=false")) from None

    @contextmanager
    def _schedules_kept(self) -> Iterator[None]:
        """Cache schedules, except among several processes, which must all have the same plan."""
        if self.processes.count > 1:
            yield
            return
        with closing(Cache("schedules", stored.FORMAT)) as cache, stored.schedules_kept_in(cache):
            yield

    def plan(self, auto: Autoscaler, seconds: float = ADVICE_SECONDS) -> Plan:
        """Return the plan, or raise a `UserError` with overrides to paste if nothing fits.

        The search for those ends `seconds` after planning began.
        """
        deadline, changes = time.monotonic() + seconds, []
        try:
            return self.prepare(auto)
        except BudgetError as error:
            cause = f"memory.budget={self.memory.budget}:"
            if _share(error):
                say(f"{cause} {error}\nLooking for changes to the recipe that would fit.")
            try:
                for change in self._changes(error, deadline):
                    changes.append(change)
            except OutOfTimeError:
                say("That search was cut short. With plan.seconds=600, memfit plan goes on.")
            raise over_budget(cause, error, changes) from None

    def _changes(self, error: BudgetError, deadline: float) -> Iterator[str]:
        share = _share(error)
        if not share:
            return
        halved = replace(self.train, precision="bf16")
        if (
            self.train.precision == "fp32"
            and share > 0.45
            and not self._error(deadline, "16 bits", train=halved)
        ):
            yield "train.precision=bf16"

        stride, longest = self.workload.stride, max(self.workload.crop)

        def crop(cells: int) -> tuple[int, int]:
            sides = (max(1, side * cells // longest) * stride for side in self.workload.crop)
            height, width = sides
            return height, width

        def with_crop(cells: int) -> BudgetError | None:
            return self._error(
                deadline, "a smaller input", workload=replace(self.workload, crop=crop(cells))
            )

        keeps_its_network = not self.workload.smallest_crop
        failing = -(-longest // stride)
        if keeps_its_network and (cells := _largest(with_crop, error, 2, failing, power=2)):
            height, width = crop(cells)
            if self.workload.scale:
                factor = self.workload.scale * height / self.workload.crop[0]
                yield f"data.scale={math.floor(1000 * factor) / 1000}"
            elif height == width:
                yield f"data.crop={height}"
            else:
                yield f"'data.crop=[{height},{width}]'"

        def with_batch(size: int) -> BudgetError | None:
            return self._error(
                deadline, "a smaller batch", train=replace(self.train, batch_size=size)
            )

        least = max(2, self.processes.count)
        if size := _largest(with_batch, error, least, self.train.batch_size, power=1):
            yield f"train.batch_size={size}"

    def _error(self, deadline: float, what: str, **changes: Any) -> BudgetError | None:
        changed = replace(self, **changes)
        try:
            with until(deadline):
                say(f"  trying {what}")
                changed.prepare(changed.autoscaler())
        except BudgetError as error:
            return error
        return None


def _largest(
    attempt: Callable[[int], BudgetError | None],
    error: BudgetError,
    least: int,
    failing: int,
    power: int,
) -> int | None:
    """Find the largest size that fits. The first guess is that memory goes with its `power`."""
    fitting, near = least - 1, 0
    while failing - fitting > 1:
        guess = int(failing * _share(error) ** (1 / power))
        if near > 1:  # The guesses keep missing, so offload has loosened the tie to the size.
            guess = (fitting + failing) // 2
        size = min(max(guess, fitting + 1), failing - 1)
        try:
            again = attempt(size)
        except OutOfTimeError:
            if fitting < least:
                raise
            break
        if again:
            failing, error = size, again
        else:
            fitting = size
        near += 1
    return fitting if fitting >= least else None


def _share(error: BudgetError) -> float:
    """Return the share of the smallest plan's activations that the budget has room for."""
    fixed = error.fixed_bytes
    return max(0.0, (error.budget_bytes - fixed) / max(1, error.minimum_bytes - fixed))
