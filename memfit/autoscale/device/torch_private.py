"""Every private part of torch that memfit relies on, so that an upgrade has one file to check."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "VALUE_DEPENDENCE",
    "BatchNorm",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

VALUE_DEPENDENCE = (DataDependentOutputException, DynamicOutputShapeException)

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_FIELDS = frozenset({"training", "_parameters", "_buffers", "_modules", *_MODULE_HOOKS})


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload | OpOverloadPacket)


def named_arguments(op: OpOverload, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an operator call's arguments by name, defaults included."""
    parameters = op._schema.arguments
    given = {p.name: arg for p, arg in zip(parameters, args, strict=False)} | kwargs
    return {p.name: given.get(p.name, p.default_value) for p in parameters}


def positional(op: OpOverload, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `named_arguments`, in the form that dispatch modes expect."""
    parameters = op._schema.arguments
    args = [named[p.name] for p in parameters if not p.kwarg_only]
    return args, {p.name: named[p.name] for p in parameters if p.kwarg_only}


def written_arguments(op: OpOverload) -> list[str]:
    return [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]


def out_of_place_twin(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`, where the two take the same arguments."""
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    twin: OpOverload | None = getattr(packet, op._overloadname, None)
    if twin is None or _signature(twin) != _signature(op):
        return None
    return twin


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(p.name, str(p.type)) for p in op._schema.arguments]


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in _MODULE_HOOKS)


def has_global_module_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _MODULE_HOOKS)


@contextmanager
def gradient_hooks_muted(tensors: Iterable[Tensor]) -> Iterator[None]:
    registered = (
        hooks for t in tensors for hooks in (t._backward_hooks, t._post_accumulate_grad_hooks)
    )
    tables = [(hooks, dict(hooks)) for hooks in registered if hooks]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


@contextmanager
def views_replayed() -> Iterator[None]:
    """Make autograd differentiate writes to views with view operators, not with raw strides."""
    with torch.autograd._force_original_view_tracking(True):  # type: ignore[attr-defined]
        yield


def uncompiled(model: nn.Module) -> nn.Module:
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


def version(tensor: Tensor) -> int:
    return tensor._version


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order))


def unscale_and_check(tensors: list[Tensor], scale: float) -> Tensor:
    """Divide dense real tensors of one device by `scale`, in place. Non-zero unless all finite."""
    device = tensors[0].device
    found = torch.zeros((), dtype=torch.float32, device=device)
    factor = torch.full((), 1 / scale, dtype=torch.float32, device=device)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, factor)
    return found


def configure_allocator(settings: str) -> None:
    """As `PYTORCH_CUDA_ALLOC_CONF` does at start-up."""
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or torch.cuda.memory._set_allocator_settings)(settings)


# The rest is for estimates alone.


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def creation_order(node: Any) -> int:
    return int(node._sequence_nr())


def expected_gradients(node: Any) -> list[tuple[list[int], torch.dtype, torch.device]]:
    """What an autograd node takes, for each result of its forward call."""
    return [(meta.shape, meta.dtype, meta.device) for meta in node._input_metadata]


def composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Torch's own definition of an operator in terms of others, whatever overrides it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def kernels_overridden(key: str, **kernels: Callable[..., Any]) -> Iterator[None]:
    """In the dispatcher, so that calls from inside torch's own functions are caught too."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in kernels.items():
                library.impl(name, kernel, key)
        yield


@contextmanager
def answering(owner: Any, name: str, answer: Any) -> Iterator[None]:
    """With one of torch's functions replaced by a constant."""
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: answer)
    try:
        yield
    finally:
        setattr(owner, name, function)


@contextmanager
def cuda_taken_as_started() -> Iterator[None]:
    """Also has `torch.tensor` make its tensor on the host, and move it where a mode can see it."""
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        with answering(torch.cuda, "_lazy_init", None):
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)
