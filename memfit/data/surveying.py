"""Looks at every sample of a set once: in parallel, with a cache and a progress bar."""

import hashlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from memfit.data.cache import Cache
from memfit.progress_bars import progress_bar

S = TypeVar("S")
Found = dict[str, Any]
"""A finding is in JSON's types, and has the image's `size` or else an `error`."""

_LARGE_PIXELS = 1 << 25


def pixel_digest(image: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:16]


@dataclass(frozen=True)
class Survey:
    name: str
    version: int
    """It must rise whenever the findings for an unchanged file would change."""

    def over(
        self,
        samples: Sequence[S],
        stamp: Callable[[S], str | None],
        inspect: Callable[[S], Found],
        parallel: bool = True,
    ) -> Iterator[Found]:
        """A sample without a stamp is never cached, and never read beside another."""
        results = self._results(
            samples, stamp, inspect, min(8, os.cpu_count() or 1) if parallel else 1
        )
        yield from progress_bar(results, "Checking the data", len(samples))

    def _results(
        self,
        samples: Sequence[S],
        stamp: Callable[[S], str | None],
        inspect: Callable[[S], Found],
        threads: int,
    ) -> Iterator[Found]:
        waiting: deque[tuple[str | None, Future[Found]]] = deque()
        ahead = 0  # Until the images are known to be small enough to hold several.
        with closing(Cache(self.name, self.version)) as cache, ThreadPoolExecutor(threads) as pool:

            def finished() -> Found:
                nonlocal ahead
                key, future = waiting.popleft()
                found = future.result()
                if key and not found.get("error"):
                    cache.put(key, found)
                ahead = 0 if math.prod(found.get("size", ())) > _LARGE_PIXELS else threads
                return found

            for sample in samples:
                key = stamp(sample)
                if known := key and cache.get(key):
                    waiting.append((None, pool.submit(dict, known)))
                else:
                    waiting.append((key, pool.submit(inspect, sample)))
                while len(waiting) > (ahead if key else 0):
                    yield finished()
            while waiting:
                yield finished()
