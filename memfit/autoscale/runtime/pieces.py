"""A value of the batch between two stages, which may each have their own micro-batch."""

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Value
from memfit.autoscale.ops.reductions import narrow
from memfit.autoscale.runtime.stores import Store


def _piece_shape(value: Value, axis: int, batch: int, samples: int) -> list[int]:
    shape = list(value.shape)
    shape[axis] = shape[axis] // batch * samples
    return shape


class Kept:
    """In memory, as the micro-batches that produced it, so each can be freed on its own."""

    def __init__(self, value: Value, axis: int, batch: int) -> None:
        self._value, self._axis, self._batch = value, axis, batch
        self._pieces: list[tuple[int, int, Tensor]] = []

    def put(self, tensor: Tensor, start: int, stop: int) -> None:
        self._pieces.append((start, stop, tensor))

    def take(self, start: int, stop: int, release: bool) -> Tensor:
        parts = []
        for first, last, piece in self._pieces:
            if start <= first and last <= stop:
                parts.append(piece)
            elif first < stop and last > start:
                inside = max(start, first) - first, min(stop, last) - first
                parts.append(narrow(piece, self._axis, last - first, *inside))
        if release:
            self._pieces = [piece for piece in self._pieces if piece[1] > stop]
        if len(parts) == 1:
            return parts[0]
        joined = self._value.empty(_piece_shape(self._value, self._axis, self._batch, stop - start))
        return torch.cat(parts, self._axis, out=joined)


class Offloaded:
    """In a store, sample after sample. This process has `count` of the batch's."""

    def __init__(self, value: Value, axis: int, batch: int, count: int, store: Store) -> None:
        self._value, self._axis, self._batch, self._store = value, axis, batch, store
        self._order = [axis, *(other for other in value.order if other != axis)]
        self._sample_bytes = value.nbytes // batch
        self._region = store.reserve(self._sample_bytes * count)

    def put(self, tensor: Tensor, start: int, stop: int) -> None:
        flat = tensor.permute(self._order).contiguous()
        self._store.write(self._region, start * self._sample_bytes, flat)

    def take(self, start: int, stop: int) -> Tensor:
        value = self._value
        shape = _piece_shape(value, self._axis, self._batch, stop - start)
        tensor = torch.empty_permuted(shape, self._order, dtype=value.dtype, device=value.device)
        self._store.read(self._region, start * self._sample_bytes, tensor.permute(self._order))
        return tensor
