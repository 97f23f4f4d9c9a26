"""Activation checkpointing of whole modules, for a model that runs as Python code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memfit.autoscale.capture.snapshot import Snapshot
from memfit.autoscale.device.torch_private import tree_flatten, tree_unflatten

Forward = Callable[..., Any]


@contextmanager
def forward_wrapped(
    module: nn.Module, wrap: Callable[[nn.Module, Forward], Forward]
) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = wrap(module, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def recomputed(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Each second run starts from the state that the first one saw, and leaves no trace."""

    def wrap(module: nn.Module, forward: Forward) -> Forward:
        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            # Flattened, so that a list that the caller extends later is replayed as it was.
            leaves, structure = tree_flatten((args, kwargs))
            first = Snapshot([module], device)

            def run(*leaves: Any) -> Any:
                args, kwargs = tree_unflatten(leaves, structure)
                return forward(*args, **kwargs)

            return checkpoint(
                run,
                *leaves,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (nullcontext(), _Rewound(first, module, device)),
            )

        return checkpointed

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(forward_wrapped(module, wrap))
        yield


class _Rewound:
    def __init__(self, first: Snapshot, module: nn.Module, device: torch.device) -> None:
        self._first, self._module, self._device = first, module, device

    def __enter__(self) -> None:
        self._present = Snapshot([self._module], self._device)
        self._first.restore()

    def __exit__(self, *error: object) -> None:
        self._present.restore()
