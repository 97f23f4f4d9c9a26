"""Tensors that have a shape and no values, until somebody needs them."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.host_tensor import HostTensor, is_offloaded, loaded
from memfit.autoscale.ir.graph import Value


@dataclass(eq=False)
class Meta:
    """Describes all of a tensor but its values. Equal ones are one object."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """This counts from the first element of the tensor that it is a view of."""
    dtype: torch.dtype
    device: torch.device
    conjugate: bool
    value: Value = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.value = Value.strided(self.shape, self.strides, self.dtype, self.device)
        self.nbytes = self.value.nbytes

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def view_of(self, root: Tensor) -> Tensor:
        start = root.storage_offset() * root.dtype.itemsize // self.dtype.itemsize + self.offset
        if root.dtype == self.dtype:
            view = root.as_strided(self.shape, self.strides, start)
        else:
            view = root.new_empty(0, dtype=self.dtype)
            view.set_(root.untyped_storage(), start, self.shape, self.strides)
        return view if view.is_conj() == self.conjugate else view.conj()

    def laid_out(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy with these strides.

        One of another shape or type is left alone: torch's shape functions are wrong about some
        results that only a backward pass reads.
        """
        if (tensor.shape, tensor.dtype) != (self.shape, self.dtype):
            return tensor
        axes = zip(self.shape, self.strides, tensor.stride(), strict=True)
        if all(size == 1 or wanted == given for size, wanted, given in axes):
            return tensor
        return self.empty().copy_(tensor)


_metas: "weakref.WeakValueDictionary[Any, Meta]" = weakref.WeakValueDictionary()


def interned(*fields: Any) -> Meta:
    meta = _metas.get(fields)
    if meta is None:
        meta = _metas[fields] = Meta(*fields)
    return meta


def meta_of(tensor: Tensor, offset: int = 0) -> Meta:
    shape, strides = tuple(tensor.shape), tensor.stride()
    return interned(shape, strides, offset, tensor.dtype, tensor.device, tensor.is_conj())


class Filler(Protocol):
    def expose(self, tensors: list[Tensor], how: str, writable: bool) -> None:
        """Give these tensors their values, for code that reads them outside an operator."""


@dataclass(eq=False, slots=True)
class Memory:
    """A tensor and its views share one of these, as they would share a storage."""

    filler: Filler
    meta: Meta
    slot: int
    """This is its whole tensor's place on the tape."""
    real: Tensor | None = None
    """Set if it belongs to a tensor from outside the tape, or has been filled."""
    written: bool = False
    """The tape holds writes that `real` has not had."""
    filled: bool = False
    allocation: object = None
    is_weighted: bool = False
    """This says that a weight went into it."""


@dataclass(eq=False, slots=True)
class Ref:
    """A tensor as the tape knows it."""

    memory: Memory
    meta: Meta
    slot: int | None = None
    """This is None for the memory's whole tensor."""
    writable: bool = True
    """This says whether a graph can carry a write back through the views that made it."""

    def real(self) -> Tensor:
        root = self.memory.real
        assert root is not None
        return root if self.slot is None else self.meta.view_of(root)


class Shadow(Tensor):
    """Operators on it are recorded. Once filled, it computes as any tensor does."""

    ref: Ref | None
    """This is None once the shadow has its values."""

    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def of(cls, ref: Ref) -> "Shadow":
        meta = ref.meta
        shadow: Shadow = private.wrapper(
            cls, meta.shape, meta.strides, meta.offset, dtype=meta.dtype, device=meta.device
        )
        private.forbid_raw_access(shadow)
        if meta.conjugate:
            private.mark_conjugate(shadow)
        shadow.ref = ref
        return shadow

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """It is either filled, or used where the recorder is not, as in another thread."""
        _expose(private.tree_leaves((args, kwargs)), "code outside the step", writable=True)
        if any(map(is_offloaded, private.tree_leaves((args, kwargs)))):  # No kernel can read those.
            return HostTensor.__torch_dispatch__(func, types, args, kwargs)
        with private.no_dispatch():
            return func(*args, **(kwargs or {}))

    def fill(self, real: Tensor) -> None:
        """Give it its values. Its place in the autograd graph stays."""
        self.ref = None
        give_values(self, real)

    def reshaped(self, ref: Ref) -> "Shadow":
        """Change its shape in place, as `unsqueeze_` does."""
        self.ref, meta = ref, ref.meta
        with private.no_dispatch():
            self.as_strided_(meta.shape, meta.strides, meta.offset)
        return self

    def as_subclass(self, cls: Any) -> Any:
        """The result stays a shadow, and has what the subclass adds, such as MONAI's metadata."""
        with private.no_torch_function():
            alias = torch.ops.aten.alias.default(self)
        if not isinstance(alias, Shadow):
            return alias.as_subclass(cls)
        ref, alias.__class__ = vars(alias).pop("ref"), _with_subclass(cls)
        alias.ref = ref
        return alias


def give_values(tensor: Tensor, real: Tensor) -> None:
    """A shadow whose values are on the host becomes a `HostTensor`, and so goes on sharing them."""
    if isinstance(real, HostTensor) and type(tensor) in (Shadow, HostTensor):
        private.set_data(tensor, real)
        tensor.__class__, vars(tensor)["on_host"] = HostTensor, real.on_host
    elif is_offloaded(tensor):
        tensor.data = real
    else:
        private.set_data(tensor, loaded(real))


_refs = WeakIdKeyDictionary()


class _Subclassed(Shadow):
    """Its `ref` is kept apart, since a subclass may copy or replace a tensor's attributes."""

    __torch_function__ = vars(Tensor)["__torch_function__"]
    subclass: type[Tensor]
    ref: Any = property(_refs.get, _refs.__setitem__)


@cache
def _with_subclass(cls: type[Tensor]) -> Any:
    if issubclass(cls, Shadow) or cls is Tensor:
        return Shadow if cls is Tensor else cls
    return type(cls.__name__, (cls, _Subclassed), {"subclass": cls})


READERS = (
    *("tolist", "item", "__repr__", "__format__", "__deepcopy__"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
)
"""These methods can get at a tensor's values without calling an operator."""
WRITERS = (
    *("numpy", "__array__", "__dlpack__", "__reduce_ex__", "data_ptr", "untyped_storage"),
    *("apply_", "map_", "share_memory_"),
)
"""These can also change the values."""


def _expose(leaves: list[Any], how: str, writable: bool) -> None:
    pending = [leaf for leaf in leaves if isinstance(leaf, Shadow) and leaf.ref]
    for filler in {shadow.ref.memory.filler for shadow in pending if shadow.ref}:
        own = [shadow for shadow in pending if shadow.ref and shadow.ref.memory.filler is filler]
        filler.expose(list(own), how, writable)


def _on_values(name: str) -> Callable[..., Any]:
    def method(self: Shadow, *args: Any, **kwargs: Any) -> Any:
        _expose([self], name, writable=name in WRITERS)
        with private.without_modes():
            return getattr(plain(self).requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


for _name in (*READERS, *WRITERS):
    setattr(Shadow, _name, _on_values(_name))


def plain(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor on the same memory, outside the autograd graph."""
    with private.no_torch_function():
        if type(tensor) not in (Tensor, nn.Parameter) and not isinstance(tensor, Shadow):
            return tensor.detach()
        with private.no_dispatch():
            return tensor.detach()


def in_its_graph(shadow: Tensor) -> Tensor:
    """Return an ordinary tensor for a filled shadow, through which gradients reach its history."""
    if not shadow.grad_fn:
        return private.data_of(shadow)
    with torch.enable_grad(), private.no_dispatch():
        alias: Tensor = torch.ops.aten.alias.default(shadow)
    return alias


def release(shadows: list[Shadow], keep_graph: bool) -> None:
    """Turn filled shadows into ordinary tensors, in place.

    With `keep_graph` each becomes an alias of what it was, and so keeps its place in autograd.
    """
    shadows = [shadow for shadow in shadows if not is_offloaded(shadow)]
    with private.no_torch_function(), torch.inference_mode(False):
        gradients = [s.grad if s.is_leaf or s.retains_grad else None for s in shadows]
        pairs = sorted(zip(shadows, gradients, strict=True), key=lambda pair: pair[1] is not None)
        for shadow, gradient in pairs:
            is_leaf = shadow.requires_grad and shadow.is_leaf
            if gradient is not None:
                shadow.grad = gradient = (in_its_graph if keep_graph else private.data_of)(gradient)
            if keep_graph and (shadow.retains_grad or (is_leaf and gradient is None)):
                continue  # Autograd will still give this very tensor a gradient.
            if keep_graph and shadow.grad_fn:
                ordinary = in_its_graph(shadow)
            else:
                if shadow.retains_grad:  # Its autograd node refers to it, which forbids the swap.
                    with suppress(RuntimeError), private.no_dispatch():
                        shadow.detach_()
                ordinary = private.data_of(shadow).requires_grad_(is_leaf)
            if gradient is not None:
                ordinary.grad = gradient
            is_weight = vars(shadow).get("_is_param")  # So torch marks a subclass's Parameter.
            ordinary.__class__ = nn.Parameter if is_weight else getattr(shadow, "subclass", Tensor)
            with suppress(RuntimeError):  # Then it stays a shadow, which works like any tensor.
                private.swap(shadow, ordinary)
                vars(shadow).pop("ref", None)
                ordinary.ref = None  # type: ignore[attr-defined]
