"""Makes any task's training samples, from the seed, the epoch and the index alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import Dataset

from memfit.data.order import sample_generator
from memfit.task.pictures import sheet

S = TypeVar("S")
T = TypeVar("T")

_CACHED_BYTES = 256 * 10**6


class Samples(Dataset[Any], ABC, Generic[S]):
    """It is indexed by `(epoch, index)`. `S` is an augmented sample with its labels."""

    sheet_shape = 3, 4
    """The contact sheet has so many rows and columns."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed
        self._steps: Any = None
        self._cache: dict[Hashable, Any] = {}

    @abstractmethod
    def sample(self, index: int, rng: np.random.Generator) -> S:
        """Load and augment a sample, with no other randomness than that generator's."""

    @abstractmethod
    def encode(self, sample: S) -> tuple[Any, Any]:
        """Return the network's input and the loss's target."""

    @abstractmethod
    def draw(self, sample: S) -> np.ndarray:
        """Return a picture of it with its labels."""

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: tuple[int, int]) -> tuple[Any, Any]:
        return self.encode(self.augmented(*key))

    def augmented(self, epoch: int, index: int) -> S:
        return self.sample(index, sample_generator(self._seed, epoch, index))

    def cached(self, key: Hashable, load: Callable[[], T]) -> T:
        """Keep an image, or a tuple that starts with one, as far as there is room."""
        loaded: Any = self._cache[key] if key in self._cache else load()
        image = loaded[0] if isinstance(loaded, tuple) else loaded
        if (len(self._cache) + 1) * image.nbytes <= _CACHED_BYTES:
            self._cache[key] = loaded
        return loaded  # type: ignore[no-any-return]

    def add_steps(self, steps: list[Any], example: Callable[[], np.ndarray]) -> None:
        """Have `shaded` apply the user's steps, which move nothing, and try them on an image."""
        if steps:
            from memfit.data.augmentation import Augmentation  # Albumentations is slow to load.

            self._steps, image = Augmentation(steps, (0, 0), 0), example()
            self._steps.try_on(image, np.zeros(image.shape[:2], np.uint8))

    def shaded(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self._steps:
            image = self._steps(image, np.zeros(image.shape[:2], np.uint8), rng)[0]
        return image

    def contact_sheet(self) -> np.ndarray:
        """Draw samples from all over the set."""
        rows, columns = self.sheet_shape
        keys = ((n, n * len(self) // (rows * columns)) for n in range(rows * columns))
        return sheet([self.draw(self.augmented(*key)) for key in keys], columns)
