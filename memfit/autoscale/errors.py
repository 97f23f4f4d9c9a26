"""What can go wrong with memory, and how to recognise it."""

_OUT_OF_MEMORY = (
    "out of memory",
    "allocation on device",
    "_alloc_failed",
    "_allocation_failed",
    "can't allocate memory",
    "not enough memory",
    "invalid buffer size",
    # cuBLAS and cuDNN say these when their workspace cannot be allocated.
    "cublas_status_not_initialized",
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
)
_NO_VALUES = ("data is not allocated yet", "Cannot access data pointer")


class BudgetError(RuntimeError):
    """No plan fits. `minimum_bytes` is the budget that the smallest plan needs."""

    def __init__(
        self, message: str, minimum_bytes: int, budget_bytes: int = 0, fixed_bytes: int = 0
    ) -> None:
        super().__init__(message, minimum_bytes, budget_bytes, fixed_bytes)
        self.minimum_bytes = minimum_bytes
        self.budget_bytes = budget_bytes
        self.fixed_bytes = fixed_bytes
        """No smaller batch or crop would save this part of the minimum."""

    def __str__(self) -> str:
        return str(self.args[0])


class UnsplittableError(ValueError):
    """A micro-batch is forced on a model that cannot be split exactly."""


class UntraceableError(Exception):
    """A call needs real values, or a graph would not replay it faithfully."""


class NoValuesError(Exception):
    """In an estimate, the code reads the values of a tensor on the fake GPU."""


class OffloadError(Exception):
    """The store cannot take or return a value."""


def is_missing_values(error: BaseException) -> bool:
    """Say whether torch refused something because it ran on shadows."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_VALUES)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    text = str(error).lower()
    return isinstance(error, RuntimeError) and any(words in text for words in _OUT_OF_MEMORY)
