"""Runs a pass over a validation set, of which each process takes a part."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from memfit.data.loading import Loader
from memfit.progress_bars import progress_bar
from memfit.training.processes import Processes

T = TypeVar("T")


@dataclass
class SharedPass:
    """Each item goes to exactly one process."""

    loader: Loader
    processes: Processes
    should_stop: Callable[[], object] = bool
    cut_short: bool = False

    def items(self, load: Callable[[int], T], count: int) -> Iterator[T]:
        numbers = range(self.processes.rank, count, self.processes.count)
        quiet = self.processes.rank > 0
        with closing(self.loader.feed(load, numbers)) as items:
            for item in progress_bar(items, "Validating", len(numbers), disable=quiet):
                if self.should_stop():
                    self.cut_short = True
                    return
                yield item

    def gathered(self, result: T) -> list[T]:
        parts = self.processes.exchange("the end of a validation", (result, self.cut_short))
        self.cut_short = any(cut_short for _, cut_short in parts)
        return [result for result, _ in parts]
