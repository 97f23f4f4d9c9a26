"""Lets torch trace on CUDA tensors that have shapes and no data, on a machine without a card."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.estimate.backward import PythonBackward

T = TypeVar("T")

DEVICE = torch.device("cuda", 0)


def is_possible() -> bool:
    """Autograd aborts the process on a CPU build or an older one. A real card is left alone."""
    built = torch.backends.cuda.is_built() and not torch.version.hip
    return bool(built and torch.__version__ >= "2.11" and not torch.cuda.is_available())


@contextmanager
def inserted() -> Iterator[None]:
    """Torch takes a card to be there. All that this changes is put back afterwards."""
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
        stack.enter_context(_RealTensorsOnTheHost())
        stack.enter_context(PythonBackward())
        yield


def moved(roots: T) -> T:
    """Copies of the modules in `roots`, with what `to` would move on the fake card."""
    modules = nn.ModuleList(m for m in private.tree_leaves(roots) if isinstance(m, nn.Module))
    fakes: dict[int, Any] = {}
    with private.FakeTensorMode():
        for real in (*modules.parameters(), *modules.buffers()):
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=DEVICE)
            is_weight = isinstance(real, nn.Parameter)
            fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if is_weight else fake
    return copy.deepcopy(roots, fakes)


class _RealTensorsOnTheHost(private.TorchDispatchMode):
    """Tracing computes a few small tensors for real, such as constants that the code reads."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        fake = private.is_faking() or any(isinstance(arg, private.FakeTensor) for arg in args)
        if kwargs.get("device") is not None and not fake:
            kwargs = kwargs | {"device": torch.device("cpu")}
        return func(*args, **kwargs)
