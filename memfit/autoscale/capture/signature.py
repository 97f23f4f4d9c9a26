"""What is known of a call from its arguments' shapes, worked out once for all calls like it."""

import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.aliases import is_invertible, is_view, view_steps
from memfit.autoscale.capture.effects import draws_blindly, draws_random_numbers, make_functional
from memfit.autoscale.capture.shadow import Meta, meta_of
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.device.torch_private import OpOverload
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Node, Value, make_node, name_of, target_of
from memfit.autoscale.ops import cost
from memfit.autoscale.ops.spec import hidden_writes, is_defined, spec_of

_MOST_SIGNATURES = 50_000
_NOT_THE_USERS = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_KNOWN_NAMESPACES = "aten", "prims", "torchvision"


@dataclass(frozen=True)
class Operand:
    """Stands for the call's tensor with this index."""

    index: int


class Form:
    """What calls share that differ only in numbers which no plan depends on."""

    def __init__(self, op: Any) -> None:
        self.op = op


@dataclass(eq=False, slots=True)
class Signature:
    op: Any
    arguments: dict[str, Any]
    operands: tuple[Meta, ...]
    place: str
    """Where the user's code first made such a call."""
    refusal: str | None = None
    """Why it cannot wait on the tape, and needs its operands' numbers now."""
    sizes_vary: bool = False
    form: Form | None = None
    results: list[Any] = field(default_factory=list)
    """Metas, and whatever else it returns."""
    container: type | None = None
    """What holds the results, if there are several."""
    views: list[list[Node]] | None = None
    """For a view, how each result derives from the first operand."""
    invertible: bool = True
    target: int | None = None
    """The operand that it changes and returns."""
    writes: tuple[int, ...] = ()
    """All the operands whose numbers it changes."""
    random: bool = False
    numbers: tuple[str, ...] = ()
    """The arguments that are left out of its form."""
    makes_blank: bool = False
    workspace: int = 0
    convolution: Any = None
    digest: int = 0
    """The same in every process."""

    def bound(self, operands: Sequence[Any]) -> dict[str, Any]:
        return {key: _bound(arg, operands) for key, arg in self.arguments.items()}

    def node(self, operands: Sequence[Value]) -> Node:
        outputs = [r.value if isinstance(r, Meta) else None for r in self.results]
        node = make_node(self.op, self.bound(operands), outputs)
        if self.target is not None:
            make_functional(node, private.written_arguments(self.op)[0])
        return node


def _bound(arg: Any, operands: Sequence[Any]) -> Any:
    if isinstance(arg, list):
        return [_bound(item, operands) for item in arg]
    return operands[arg.index] if isinstance(arg, Operand) else arg


def key_of(args: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All but the tensors, which are appended to `tensors`. 1, 1.0 and True are told apart."""
    key: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is int or arg is None:
            key.append(arg)
        elif kind is list:
            key.append(key_of(arg, tensors))
        elif isinstance(arg, Tensor):
            key.append(Tensor)
            tensors.append(arg)
        elif kind is float or kind is bool or kind is complex:
            key.append(repr(arg))
        else:
            key.append(kind if kind is torch.Generator else arg)
    return tuple(key)


def users_place() -> str:
    """The innermost line outside torch and the core."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@cache
def _written_names(op: OpOverload) -> list[str]:
    if op.namespace not in _KNOWN_NAMESPACES:  # Collectives, for one, declare no writes.
        return private.argument_names(op)
    return [*private.written_arguments(op), *hidden_writes(target_of(op))]


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that a call may change, with lists taken apart."""
    if names := _written_names(op):
        named = private.named_arguments(op, args, kwargs)
        for name in names if named.get("training") is not False else private.written_arguments(op):
            yield from named[name] if isinstance(named[name], list) else [named[name]]


class _InferenceMode(private.FakeTensorMode):
    """Of its own, beside any that the weights of an estimate belong to."""


class Signatures:
    def __init__(self, hardware: Hardware) -> None:
        self.known: dict[Any, Signature] = {}
        self._hardware = hardware
        self._forms: weakref.WeakValueDictionary[Any, Form] = weakref.WeakValueDictionary()
        self._fake_mode = _InferenceMode(allow_fallback_kernels=False)

    def add(
        self,
        key: Any,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        operands: tuple[Meta, ...],
        place: str,
        shapes: Callable[..., Any] | None = None,
    ) -> Signature:
        """`shapes` is given for a function of ours, and makes empty results from its arguments."""
        indices = iter(range(len(operands)))

        def marked(arg: Any) -> Any:
            if isinstance(arg, list):
                return [marked(item) for item in arg]
            if isinstance(arg, Tensor):
                return Operand(next(indices))
            return None if isinstance(arg, torch.Generator) else arg

        args, kwargs = marked(list(args)), {name: marked(arg) for name, arg in kwargs.items()}
        arguments = kwargs if shapes else private.named_arguments(op, args, kwargs)
        if "non_blocking" in arguments:
            # The user's own wait for this copy comes while it is only recorded, and so too early.
            arguments["non_blocking"] = False
        signature = Signature(op, arguments, operands, place)
        try:
            if not shapes:
                _note_effects(signature, args, kwargs)
            self._note_results(signature, shapes)
        except UntraceableError as error:
            signature.refusal = str(error)
        else:
            self._note_form(signature)
        if len(self.known) > _MOST_SIGNATURES:
            self.known.clear()
        self.known[key] = signature
        return signature

    def _note_results(self, signature: Signature, shapes: Callable[..., Any] | None) -> None:
        op, name, target = signature.op, name_of(signature.op), signature.target
        viewing = not shapes and is_view(op)
        try:
            with self._fake_mode:
                fakes = [_fake(meta) for meta in signature.operands]
                before = torch.ops.aten.alias.default(fakes[0]) if viewing else None
                named = signature.bound(fakes)
                args, kwargs = ((), named) if shapes else private.positional(op, named)
                returned = (shapes or op)(*args, **kwargs)
        except private.VALUE_DEPENDENCE as error:
            signature.sizes_vary = isinstance(error, private.DynamicOutputShapeException)
            what = "the size of its result" if signature.sizes_vary else "its result"
            raise UntraceableError(f"{name} is called, and {what} depends on values") from None
        except Exception:  # If the call is at fault, it fails in torch's own words on real numbers.
            raise UntraceableError(f"{name} is called, which needs real numbers") from None

        signature.container = type(returned) if isinstance(returned, list | tuple) else None
        results = list(returned) if signature.container else [returned]
        tensors = [result for result in results if isinstance(result, Tensor)]
        starts_inside = not viewing and signature.target is None
        odd = (
            not is_plain(t) or t.is_neg() or (starts_inside and t.storage_offset()) for t in tensors
        )
        if returned is None or any(odd):
            raise UntraceableError(f"{name} is called, which does not return a plain tensor")
        signature.results = [
            meta_of(r, int(r.storage_offset())) if isinstance(r, Tensor) else r for r in results
        ]
        if before is not None:
            signature.views = view_steps(op, named, before, tensors)
            signature.invertible = all(map(is_invertible, signature.views))
        elif target is not None and signature.results != [signature.operands[target]]:
            raise UntraceableError(f"{name} is called, which resizes its argument")

    def _note_form(self, signature: Signature) -> None:
        op, arguments = signature.op, signature.arguments
        if signature.views is None and any(isinstance(r, Meta) for r in signature.results):
            node = signature.node([meta.value for meta in signature.operands])
            spec = spec_of(node)
            signature.makes_blank = spec.makes_blank
            signature.workspace = sum(cost.workspace(node, self._hardware))
            signature.convolution = cost.convolution_kernel(node)
            if spec.takes_any_numbers:
                signature.numbers = tuple(
                    name
                    for name, arg in arguments.items()
                    if type(arg) in (int, float) and not private.is_sized_by(op, name)
                )
        fixed = [type(arg) if name in signature.numbers else arg for name, arg in arguments.items()]
        key = op, repr(fixed), signature.operands, tuple(signature.results)
        signature.form = self._forms.setdefault(key, Form(op))
        numbers = [x for x in private.tree_leaves(arguments) if isinstance(x, int | float)]
        sizes = [meta.shape for meta in signature.operands]
        signature.digest = zlib.crc32(repr((name_of(op), numbers, sizes)).encode())


def _fake(meta: Meta) -> Tensor:
    fake = meta.empty()
    if meta.offset:
        extent = fake.untyped_storage().nbytes() // meta.dtype.itemsize
        memory = fake.new_empty(meta.offset + max(extent, 1))
        fake = memory.as_strided(meta.shape, meta.strides, meta.offset)
    return fake.conj() if meta.conjugate else fake


def is_plain(tensor: Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if subclass and not isinstance(tensor, private.FakeTensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _note_effects(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    op, arguments = signature.op, signature.arguments
    name = name_of(op)
    # These keep state that their schemas do not declare.
    stateful = any(part in name for part in ("batch_norm", "rnn", "_fused_lstm"))
    if op.namespace not in _KNOWN_NAMESPACES or (stateful and not is_defined(op.overloadpacket)):
        raise UntraceableError(f"{name} is called, whose side effects are unknown")
    signature.random = draws_random_numbers(op, arguments)
    if signature.random and not draws_blindly(op, arguments, len(signature.operands)):
        raise UntraceableError(f"{name} is called, whose random numbers depend on values")
    if declared := private.written_arguments(op):
        if declared not in (["self"], ["out"]) or not isinstance(arguments[declared[0]], Operand):
            raise UntraceableError(f"{name} is called, which writes to its {declared[0]!r}")
        signature.target = arguments[declared[0]].index
    if not is_view(op):
        written = written_by(op, args, kwargs)
        signature.writes = tuple(arg.index for arg in written if isinstance(arg, Operand))
