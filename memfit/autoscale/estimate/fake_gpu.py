"""Lets torch trace on CUDA tensors that have shapes and no data, on a machine without a GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from memfit.autoscale.device import torch_private as private

DEVICE = torch.device("cuda", 0)


def is_possible() -> bool:
    """Autograd would abort the process on a CPU build, an older one, or beside a real GPU."""
    built = torch.backends.cuda.is_built() and not torch.version.hip
    return bool(built and torch.__version__ >= "2.11" and not torch.accelerator.is_available())


@contextmanager
def inserted() -> Iterator[private.FakeTensorMode]:
    """Torch takes a GPU to be there. All that this changes is put back afterwards."""
    answers = (
        (torch.cuda, "get_rng_state", torch.zeros(1, dtype=torch.uint8)),
        (torch.cuda, "set_rng_state", None),
        (torch.cuda, "is_bf16_supported", True),
        (torch.cuda.amp.common, "amp_definitely_not_available", False),
    )
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(private.answering(owner, name, answer))
        stack.enter_context(private.cuda_taken_as_started())
        mode = private.FakeTensorMode(allow_non_fake_inputs=True)
        stack.enter_context(_FakingTheGpu(mode))
        yield mode


class _FakingTheGpu(private.TorchDispatchMode):
    """What is computed at once on the GPU, such as a constant, is a fake tensor."""

    def __init__(self, mode: private.FakeTensorMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_gpu = kwargs.get("device") is not None and kwargs["device"].type == "cuda"
        if private.is_faking():
            return func(*args, **kwargs)
        with self._mode if on_gpu else nullcontext():
            return func(*args, **kwargs)
