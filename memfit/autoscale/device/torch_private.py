"""Every private part of torch that memfit relies on, so that an upgrade has one file to check."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any, TypeVar

import torch
import torch.fx
from torch import Tensor, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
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
    "DynamicOutputShapeException",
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

T = TypeVar("T", bound=Tensor)

VALUE_DEPENDENCE = (DataDependentOutputException, DynamicOutputShapeException)

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl

wrapper: Any = Tensor._make_wrapper_subclass
no_dispatch: Any = torch._C._DisableTorchDispatch
without_dispatch_modes: Any = _disable_current_modes
no_torch_function: Any = torch._C.DisableTorchFunction
running_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
autograd_nodes_made: Callable[[], int] = torch._C._autograd._get_sequence_nr


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload | OpOverloadPacket)


def named_arguments(op: OpOverload, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of an operator call's arguments by name, defaults included."""
    parameters = op._schema.arguments
    given = {p.name: arg for p, arg in zip(parameters, args, strict=False)} | kwargs
    return {p.name: given.get(p.name, p.default_value) for p in parameters}


def positional(op: OpOverload, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Undo `named_arguments`, giving the form that dispatch modes expect."""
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


def is_sized_by(op: OpOverload, name: str) -> bool:
    """Say whether that argument is an index or a size, and not a number to compute with."""
    return any(p.name == name and "int" in str(p.type) for p in op._schema.arguments)


def argument_names(op: OpOverload) -> list[str]:
    return [p.name for p in op._schema.arguments]


@cache
def has_kernel(name: str, device: torch.device) -> bool:
    """Say whether that kind of device has a kernel of its own for an operator of ATen's."""
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def has_onednn_kernels(dtype: torch.dtype) -> bool:
    """Say whether oneDNN convolves in that dtype on this processor. If not, torch unfolds."""
    if dtype.itemsize >= 4:
        return dtype != torch.float64
    name = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


def has_bf16_instructions() -> bool:
    """Say whether the processor multiplies bfloat16 itself. Others emulate it, slowly."""
    return bool(torch.cpu._is_avx512_bf16_supported()) and has_onednn_kernels(torch.bfloat16)


def has_matrix_tiles() -> bool:
    """Say whether the processor has AMX, for which oneDNN lays 16-bit operands out anew."""
    return bool(torch.cpu._is_amx_tile_supported())


def is_composite(op: OpOverload) -> bool:
    """Say whether torch writes the operator in terms of others, on the CPU and on CUDA."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    key = torch._C.DispatchKey
    return has(key.CompositeImplicitAutograd) and not (has(key.CPU) or has(key.CUDA))


def composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Torch's own definition of an operator in terms of others, whatever overrides it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def storage_key(tensor: Tensor) -> int:
    """An offloaded tensor has that of its values on the host."""
    key: int = Tensor.untyped_storage(getattr(tensor, "on_host", tensor))._cdata
    return key


def forbid_raw_access(tensor: Tensor) -> None:
    """Have compiled code that asks for its memory get an error, and not a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def is_in_a_custom_function() -> bool:
    """Say whether the `forward` of a `torch.autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def mark_conjugate(tensor: Tensor) -> None:
    torch._C._set_conj(tensor, True)


def data_of(tensor: Tensor) -> Tensor:
    with nullcontext() if hasattr(tensor, "on_host") else no_dispatch():
        return tensor.data


def set_data(tensor: Tensor, data: Tensor) -> None:
    with no_dispatch():
        Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def alive(references: Iterable[Callable[[], T | None]]) -> list[T]:
    """Older releases must be told that Python again holds a tensor that only C++ did."""
    tensors = [tensor for each in references if (tensor := each()) is not None]
    with no_torch_function():
        for tensor in tensors:
            tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensors


def swap(first: Tensor, second: Tensor) -> None:
    """Swap two tensors. `torch.utils.swap_tensors` refuses those with views or weak references."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def swap_leaves(leaf: Tensor, new: Tensor) -> None:
    """Give a leaf another's insides, with its own hooks. Its old memory is freed."""
    hooks = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    leaf.grad = None
    swap(leaf, new)
    for name, table in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if table is not None:
            setattr(leaf, name, table)
    set_data(new, torch.empty(0, dtype=new.dtype, device=new.device))
    if new.requires_grad:  # An earlier graph may still lead to the old insides.
        new.register_hook(_refuse_a_stale_graph)


def _refuse_a_stale_graph(gradient: Tensor) -> None:
    raise RuntimeError(
        "A weight has moved to or from the host since this graph's forward pass. Repeat that pass."
    )


def has_other_users(leaf: Tensor) -> bool:
    """Say whether a view, an alias or an unspent autograd graph refers to it or its memory."""
    if leaf._use_count() > 1 + leaf.requires_grad:  # type: ignore[attr-defined]
        return True
    storage = leaf.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


@contextmanager
def without_modes() -> Iterator[None]:
    with no_torch_function(), _disable_current_modes():
        yield


def dispatch_state() -> Callable[[], AbstractContextManager[Any]]:
    """A way back to the present state from inside an operator, where autograd and more are off."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    key = torch._C.DispatchKey

    def restored() -> AbstractContextManager[Any]:
        # These two keys must be set exactly while there is a mode, and modes come and go.
        for_modes = torch._C.DispatchKeySet(key.Python).add(key.PythonTLSSnapshot)
        has_modes = torch._C._len_torch_dispatch_stack() > 0
        included = keys[0] | for_modes if has_modes else keys[0] - for_modes
        return torch._C._ForceDispatchKeyGuard(included, keys[1])

    return restored


def _stack_of(mode: Any) -> list[Any]:
    """Return this thread's modes of that kind. A mode is not among them while its handler runs."""
    is_dispatch = isinstance(mode, TorchDispatchMode)
    get: Any = _get_current_dispatch_mode_stack if is_dispatch else _get_current_function_mode_stack
    return [each for each in get() if not hasattr(each, "_mode_key")]  # Those have own places.


def _restack(mode: Any, stack: list[Any]) -> None:
    c: Any = torch._C
    is_dispatch = isinstance(mode, TorchDispatchMode)
    for _ in _stack_of(mode):
        c._pop_torch_dispatch_stack(None) if is_dispatch else c._pop_torch_function_stack()
    for each in stack:
        (c._push_on_torch_dispatch_stack if is_dispatch else c._push_on_torch_function_stack)(each)


def add_mode(mode: Any, beneath: bool) -> bool:
    """A mode `beneath` the others is left alone when their blocks end. Say whether it is new."""
    stack = _stack_of(mode)
    # Torch's mode for the default device insists on being the lowest.
    place = sum(isinstance(each, DeviceContext) for each in stack) if beneath else len(stack)
    if mode not in stack:
        _restack(mode, [*stack[:place], mode, *stack[place:]])
    return mode not in stack


def function_modes(kind: type) -> list[Any]:
    return [mode for mode in _get_current_function_mode_stack() if isinstance(mode, kind)]


def remove_modes(*modes: Any) -> None:
    for mode in modes:
        _restack(mode, [each for each in _stack_of(mode) if each is not mode])


@contextmanager
def modes_added(*modes: Any) -> Iterator[None]:
    added = [mode for mode in modes if add_mode(mode, beneath=True)]
    try:
        yield
    finally:
        remove_modes(*added)


@contextmanager
def modes_removed(*modes: Any) -> Iterator[None]:
    stacks = [(mode, _stack_of(mode)) for mode in modes]
    remove_modes(*modes)
    try:
        yield
    finally:
        for mode, stack in stacks:
            _restack(mode, stack)


def may_hook_saved_tensors() -> bool:
    """It may not under torch.func's transforms, nor over hooks of the user's own."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(False) is None
    try:  # Before torch 2.8, only this tells whether there are any.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


def extend(call: Callable[..., Any], engine: Callable[..., Any], backward: Any) -> None:
    """Put functions in front of a module's call, autograd's engine and the engine's callers.

    Each gets torch's own function as its first argument.
    """
    extend_engine(engine)
    for owner, name, extension in (
        (nn.Module, "_call_impl", call),
        (Tensor, "backward", backward),
        (torch.autograd, "backward", backward),
        (torch.autograd, "grad", backward),
    ):
        put_in_front(owner, name, extension)


def extend_state(on_saving: Callable[..., Any], on_loading: Callable[..., Any]) -> None:
    """The first sees each module's part of a `state_dict`, the second an optimiser's tensors."""
    put_in_front(nn.Module, "_save_to_state_dict", on_saving)
    put_in_front(torch.optim.Optimizer, "_process_value_according_to_param_policy", on_loading)


def extend_moves(move: Callable[..., Any]) -> None:
    """Put a function in front of what a module's `to`, `cuda` and `float` come down to."""
    put_in_front(nn.Module, "_apply", move)


def extend_engine(engine: Callable[..., Any]) -> None:
    put_in_front(torch.autograd, "_engine_run_backward", engine)


def put_in_front(owner: Any, name: str, extension: Callable[..., Any]) -> None:
    plain = getattr(owner, name)

    @wraps(plain)
    def extended(*args: Any, **kwargs: Any) -> Any:
        return extension(plain, *args, **kwargs)

    setattr(owner, name, extended)


def is_tracing(args: Iterable[Any]) -> bool:
    """Say whether torch is turning the code into a graph, as for an export."""
    is_symbolic = any(isinstance(arg, torch.fx.Proxy) for arg in args)
    return is_symbolic or bool(torch._C._is_tracing()) or is_faking()


def is_transformed() -> bool:
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._functorch.peek_interpreter_stack() is not None


def is_a_replica(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_replica", False))


def is_recomputing() -> bool:
    """Say whether a non-reentrant checkpoint is running its function again."""
    return torch._C._current_graph_task_id() >= 0 and not may_hook_saved_tensors()


def run_backward(loss: Tensor, seed: Tensor, keep_graph: bool) -> None:
    """This is `loss.backward(seed)`, which would switch off the function mode that it is under."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (seed,), keep_graph, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def creation_order(node: Any) -> int:
    return int(node._sequence_nr())


def own_parameters(module: nn.Module) -> Iterator[Tensor]:
    """Do what `parameters(recurse=False)` does, several times as fast."""
    return (weight for _, weight in module._parameters.items() if weight is not None)


def parameter_names(module: nn.Module) -> list[str]:
    return [name for name, _ in module._parameters.items()]


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Yield its own weights and buffers. A module that is still being built may have no tables."""
    for name in ("_parameters", "_buffers"):
        yield from (each for _, each in vars(module).get(name, {}).items() if each is not None)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of them. A scripted module's is no dict."""
    return module._buffers


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@contextmanager
def gradient_hooks_muted(tensors: Iterable[Tensor]) -> Iterator[None]:
    with no_torch_function():
        registered = [(t._backward_hooks, t._post_accumulate_grad_hooks) for t in tensors]
    tables = [(hooks, dict(hooks)) for pair in registered for hooks in pair if hooks]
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


def is_a_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version(tensor: Tensor) -> int:
    return tensor._version


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def for_each(name: str, tensors: list[Tensor], *others: Any) -> list[Tensor]:
    """Apply an elementwise operator to many tensors, with one kernel or a few on a GPU."""
    return list(getattr(torch, f"_foreach_{name}")(tensors, *others))


def norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order))


def unscale_and_check(tensors: list[Tensor], scale: float) -> Tensor:
    """Divide dense real tensors of one device by `scale`, in place. Non-zero unless all finite."""
    device = tensors[0].device
    found = torch.zeros((), dtype=torch.float32, device=device)
    factor = torch.full((), 1 / scale, dtype=torch.float32, device=device)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, factor)
    return found


def roi_align_backward(*args: Any) -> Tensor:
    gradient: Tensor = torch.ops.torchvision._roi_align_backward(*args)
    return gradient


def pooling_levels(pooler: Any, maps: list[Tensor], boxes: Any, image_sizes: Any) -> Tensor:
    """Return each box's level under torchvision's `MultiScaleRoIAlign`, and set its `scales`."""
    if pooler.scales is None or pooler.map_levels is None:
        setup = sys.modules["torchvision.ops.poolers"]._setup_scales
        canonical = pooler.canonical_scale, pooler.canonical_level
        pooler.scales, pooler.map_levels = setup(maps, image_sizes, *canonical)
    levels: Tensor = pooler.map_levels(boxes)
    return levels


def configure_allocator(settings: str) -> None:
    """Set the allocator's options, as `PYTORCH_CUDA_ALLOC_CONF` does at start-up."""
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or torch.cuda.memory._set_allocator_settings)(settings)


# The rest is for estimates alone.


def packed_by(node: Any) -> list[Any]:
    """Return what the hooks made of the tensors that an autograd node has saved."""
    found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    return [saved.data for saved in tree_leaves(found)]


def expected_gradients(node: Any) -> list[tuple[list[int], torch.dtype, torch.device]]:
    """Return what an autograd node takes, for each result of its forward call."""
    return [(meta.shape, meta.dtype, meta.device) for meta in node._input_metadata]


@contextmanager
def kernels_overridden(key: str, **kernels: Callable[..., Any]) -> Iterator[None]:
    """Replace kernels in the dispatcher, so that torch's own functions get them too."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in kernels.items():
                library.impl(name, kernel, key)
        yield


@contextmanager
def answering(owner: Any, name: str, answer: Any) -> Iterator[None]:
    """Have one of torch's functions return a constant inside the block."""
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
