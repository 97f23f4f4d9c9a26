"""Ways to combine the micro-batches' results into the whole batch's."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Value

_MOST_WAITING = 16


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def merged_moments(means: Tensor, variances: Tensor) -> Tensor:
    """Merge the moments of equal groups by the law of total variance, which cancels no digits."""
    between, mean = torch.var_mean(means, dim=0, correction=0)
    return torch.stack([mean, variances.mean(dim=0) + between], -2)


class Reduction(ABC):
    def __init__(self, value: Value, batch: int, start: int) -> None:
        """`start` is the first sample that this process adds. Over bands, read rows for samples."""
        self._value, self._batch, self._start = value, batch, start

    @abstractmethod
    def add(self, part: Tensor, start: int, stop: int) -> None:
        """Take the result for samples `start` to `stop`."""

    @abstractmethod
    def summand(self, rank: int, processes: int) -> Tensor:
        """Return a contiguous tensor. Once it is all-reduced, `result` covers all processes."""

    @abstractmethod
    def result(self) -> Tensor: ...


ReductionFactory = Callable[[Value, int, int], Reduction]


class Sum(Reduction):
    _copies = True

    def add(self, part: Tensor, start: int, stop: int) -> None:
        if start == self._start:
            self._total: Tensor = part.to(statistics_dtype(part.dtype), copy=self._copies)
        else:
            self._total.add_(part)

    def summand(self, rank: int, processes: int) -> Tensor:
        self._total = self._total.contiguous()
        return self._total

    def result(self) -> Tensor:
        return self._total.to(self._value.dtype)


class SumInPlace(Sum):
    """Adds into the first part, which suits a kernel whose results alias nothing."""

    _copies = False


class SumOfVectors(SumInPlace):
    """Collects small parts and adds many at once, which saves calls."""

    def add(self, part: Tensor, start: int, stop: int) -> None:
        if start == self._start:
            self._parts: list[Tensor] = []
        self._parts.append(part.to(statistics_dtype(part.dtype)))
        if len(self._parts) == _MOST_WAITING:
            self._add_up()

    def summand(self, rank: int, processes: int) -> Tensor:
        self._add_up()
        self._parts = [super().summand(rank, processes)]
        return self._parts[0]

    def result(self) -> Tensor:
        self._add_up()
        return super().result()

    def _add_up(self) -> None:
        parts = self._parts
        self._total = torch.stack(parts).sum(0) if parts[2:] else sum(parts[1:], parts[0])
        self._parts = [self._total]


class Mean(Sum):
    def add(self, part: Tensor, start: int, stop: int) -> None:
        share = (stop - start) / self._batch
        super().add(part.to(statistics_dtype(part.dtype)) * share, start, stop)


class Repeated(Reduction):
    """Applies a reduction, such as a maximum or a norm, to its own partial results."""

    def __init__(self, reduce: Callable[..., Tensor], value: Value, batch: int, start: int) -> None:
        super().__init__(value, batch, start)
        self._reduce = reduce

    def add(self, part: Tensor, start: int, stop: int) -> None:
        parts = part.to(statistics_dtype(part.dtype))[None]
        if start != self._start:
            parts = self._reduce(torch.cat([self._parts, parts]), dim=0, keepdim=True)
        self._parts: Tensor = parts

    def summand(self, rank: int, processes: int) -> Tensor:
        own, self._parts = self._parts[0], self._parts.new_zeros(processes, *self._parts.shape[1:])
        self._parts[rank] = own
        return self._parts.view(-1).view(torch.uint8)

    def result(self) -> Tensor:
        return self._reduce(self._parts, dim=0).to(self._value.dtype)


def reduced_by(reduce: Callable[..., Tensor]) -> ReductionFactory:
    return partial(Repeated, reduce)


class Moments(Reduction):
    """Merges means and biased variances, which are stacked along the last axis but one."""

    def __init__(self, value: Value, batch: int, start: int) -> None:
        super().__init__(value, batch, start)
        self._parts: list[tuple[Tensor, int, int]] = []
        self._shared: Tensor | None = None

    def add(self, part: Tensor, start: int, stop: int) -> None:
        self._parts.append((part, start, stop))

    def summand(self, rank: int, processes: int) -> Tensor:
        first = self._parts[0][0]
        self._shared = first.new_zeros(self._batch, *first.shape)
        for part, start, stop in self._parts:
            self._shared[start:stop] = part  # Once per sample: the weighting by count.
        return self._shared

    def result(self) -> Tensor:
        if self._shared is not None:
            return merged_moments(*self._shared.unbind(-2))
        by_size = defaultdict(list)
        for part, start, stop in self._parts:
            by_size[stop - start].append(part)
        total, count = self._parts[0][0], 0
        for size, parts in by_size.items():
            merged = merged_moments(*torch.stack(parts).unbind(-2)) if parts[1:] else parts[0]
            share = size * len(parts) / (count + size * len(parts))
            total = _mixed_moments(total, merged, share) if count else merged
            count += size * len(parts)
        return total


def _mixed_moments(first: Tensor, second: Tensor, share: float) -> Tensor:
    """Merge the moments of two groups, of which the second is `share` of the whole."""
    mixed, gap = first.lerp(second, share), (second - first).select(-2, 0)
    mixed.select(-2, 1).addcmul_(gap, gap, value=share * (1 - share))
    return mixed


class Gather(Reduction):
    """Joins the pieces into the whole value, for the caller or an operator that is not split."""

    def __init__(self, axis: int, value: Value, batch: int, start: int) -> None:
        super().__init__(value, batch, start)
        self._axis = axis

    def add(self, part: Tensor, start: int, stop: int) -> None:
        if start == self._start:
            self._value = self._value.as_made(part, self._axis)
            self._whole = self._value.empty()
        self._samples(start, stop).copy_(part)
        self._stop = stop

    def add_band(self, part: Tensor, start: int, stop: int, axis: int, first_row: int) -> None:
        if start == self._start and not first_row:
            self._value = self._value.as_made(part, self._axis, axis)
            self._whole = self._value.empty()
        self._samples(start, stop).narrow(axis, first_row, part.shape[axis]).copy_(part)
        self._stop = stop

    def summand(self, rank: int, processes: int) -> Tensor:
        self._samples(0, self._start).zero_()
        self._samples(self._stop, self._batch).zero_()
        return self._whole.permute(self._value.order).view(-1).view(torch.uint8)

    def _samples(self, start: int, stop: int) -> Tensor:
        return narrow(self._whole, self._axis, self._batch, start, stop)

    def result(self) -> Tensor:
        return self._whole


def narrow(tensor: Tensor, axis: int, count: int, start: int, stop: int) -> Tensor:
    """Return samples `start` to `stop` of the `count` that lie along `axis`."""
    length = tensor.shape[axis] // count
    return tensor.narrow(axis, start * length, (stop - start) * length)
