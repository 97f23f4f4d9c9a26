"""A pass over a validation set, and the autoscalers that serve it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any, TypeVar

from memfit.autoscale import Autoscaler, Plan
from memfit.autoscale.state.batch import tensors_in
from memfit.bars import bar
from memfit.data.feeding import Feeder
from memfit.training.processes import Processes

T = TypeVar("T")


@dataclass
class SharedPass:
    """Each item goes to exactly one process."""

    feeder: Feeder
    processes: Processes
    should_stop: Callable[[], object] = bool
    cut_short: bool = False

    def items(self, load: Callable[[int], T], count: int) -> Iterator[T]:
        numbers = range(self.processes.rank, count, self.processes.count)
        quiet = self.processes.rank > 0
        with closing(self.feeder.feed(load, numbers)) as items:
            for item in bar(items, "Validating", len(numbers), disable=quiet):
                if self.should_stop():
                    self.cut_short = True
                    return
                yield item

    def gathered(self, result: T) -> list[T]:
        parts = self.processes.exchange("the end of a validation", (result, self.cut_short))
        self.cut_short = any(cut_short for _, cut_short in parts)
        return [result for result, _ in parts]


@dataclass
class MeasuredPredictor:
    """Measuring slows a CPU down, so it is done only for an input larger than any before."""

    auto: Autoscaler
    measured: Callable[[], AbstractContextManager[None]]
    largest: int = 0

    def prepare_predict(self, inputs: Any) -> Plan:
        return self.auto.prepare_predict(inputs)

    def predict(self, inputs: Any) -> Any:
        size = sum(tensor.numel() for tensor in tensors_in(inputs))
        if size <= self.largest:
            return self.auto.predict(inputs)
        self.largest = size
        with self.measured():
            return self.auto.predict(inputs)
