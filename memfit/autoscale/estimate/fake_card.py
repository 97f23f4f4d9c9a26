"""Lets torch trace on CUDA tensors that have shapes and no data, on a machine without a card."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from memfit.autoscale.device import torch_private as private

T = TypeVar("T")

DEVICE = torch.device("cuda", 0)


def is_possible() -> bool:
    """Autograd aborts the process on a CPU build or an older one. A real card is left alone."""
    built = torch.backends.cuda.is_built() and not torch.version.hip
    return bool(built and torch.__version__ >= "2.11" and not torch.cuda.is_available())


@contextmanager
def inserted() -> Iterator[private.FakeTensorMode]:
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
        mode = private.FakeTensorMode(allow_non_fake_inputs=True)
        stack.enter_context(_FakingTheCard(mode))
        yield mode


def moved(roots: T, mode: private.FakeTensorMode) -> T:
    """Copies of the modules in `roots`, with what `to` would move on the fake card."""
    modules = nn.ModuleList(m for m in private.tree_leaves(roots) if isinstance(m, nn.Module))
    fakes: dict[int, Any] = {}
    with mode:
        for real in (*modules.parameters(), *modules.buffers()):
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=DEVICE)
            is_weight = isinstance(real, nn.Parameter)
            fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if is_weight else fake
    return copy.deepcopy(roots, fakes)


class _FakingTheCard(private.TorchDispatchMode):
    """What is computed at once on the card, such as a constant, is a fake tensor."""

    def __init__(self, mode: private.FakeTensorMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_card = kwargs.get("device") is not None and kwargs["device"].type == "cuda"
        if private.is_faking():
            return func(*args, **kwargs)
        with self._mode if on_card else nullcontext():
            return func(*args, **kwargs)
