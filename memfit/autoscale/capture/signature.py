"""Infers a call's results and side effects from its arguments' shapes, once for each distinct call.

FakeTensorMode is the authority, but takes up to milliseconds a call. Two shortcuts keep a new image
size cheap: common views run on meta tensors, and other common operators reuse what FakeTensorMode
gave for a call with the same pattern of sizes.
"""

import os
import re
import sys
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.aliases import is_invertible, is_view, view_steps
from memfit.autoscale.capture.effects import draws_blindly, draws_random_numbers, make_functional
from memfit.autoscale.capture.shadow import Meta, interned
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.device.host_tensor import HostTensor
from memfit.autoscale.device.torch_private import OpOverload
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Node, Number, Value, aten, make_node, name_of, target_of
from memfit.autoscale.ops import cost
from memfit.autoscale.ops.spec import hidden_writes, is_defined, spec_of

_MOST_SIGNATURES = 50_000
_NOT_THE_USERS = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_KNOWN_NAMESPACES = "aten", "memfit", "prims", "torchvision"
_COMMON_VIEWS = re.compile("(_unsafe_)?view|slice|select|permute|transpose|t|expand|unsqueeze")
_SIZE_ARGUMENTS = "output_size", "input_size", "input_sizes", "normalized_shape", "bias_sizes"
_REUSES_SIZES = re.compile(
    "_to_copy|fill_|cat|roll|sum|mm|bmm|addmm|slice_backward|convolution(_backward)?"
    "|(native_(batch|layer)_norm|upsample_(bilinear|nearest)2d)(_backward)?"
    "|(_log)?_softmax(_backward_data)?"
)
"""As with pointwise operators, each size of their results is in the call or in `_derived_sizes`."""


@dataclass(frozen=True)
class Operand:
    """Stands for the call's tensor with this index."""

    index: int


class Form:
    """Calls share a form if they differ only in scalars and offsets that no plan depends on."""

    def __init__(self, op: Any) -> None:
        self.op = op
        self.is_fixed = False
        """Whether a program depends on the offset of one of its slices, as one in bands does."""

    def fix(self) -> None:
        self.is_fixed = True


@dataclass(eq=False, slots=True)
class Signature:
    """All that is known of a call without its tensors' values."""

    op: Any
    arguments: dict[str, Any]
    operands: tuple[Meta, ...]
    place: str
    """Where the user's code first made such a call."""
    refusal: str | None = None
    """Why it cannot be recorded, and must run eagerly on its operands' values."""
    sizes_vary: bool = False
    exact_form: Form | None = None
    sliding_form: Form | None = None
    """The form that a slice shares with those at other offsets, once it has been seen to move."""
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
    """All the operands whose values it changes."""
    random: bool = False
    numbers: tuple[str, ...] = ()
    """The scalar arguments that are left out of its form, and given anew at each step."""
    makes_blank: bool = False
    workspace: int = 0
    kernels: Sequence[Hashable] = ()
    digest: int = 0
    """A checksum of the call, by which processes compare their steps."""

    @property
    def form(self) -> Form | None:
        sliding = self.sliding_form
        return sliding if sliding and not sliding.is_fixed else self.exact_form

    def new_numbers(self) -> dict[str, Number]:
        """Return a graph's stand-ins for the arguments that are given anew at each step."""
        on_fixing = self.sliding_form.fix if self.sliding_form else None
        return {name: Number(self.arguments[name], on_fixing) for name in self.numbers}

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
    """Return a key that tells 1, 1.0 and True apart. Tensors are appended to `tensors` instead."""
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
    """Return the innermost line of the call stack outside torch and the core."""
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
    """Yield the arguments that a call may change, with lists flattened."""
    if names := _written_names(op):
        named = private.named_arguments(op, args, kwargs)
        for name in names if named.get("training") is not False else private.written_arguments(op):
            yield from named[name] if isinstance(named[name], list) else [named[name]]


class _InferenceMode(private.FakeTensorMode):
    """A subclass keeps this mode apart from the one that an estimate's weights belong to."""


class Signatures:
    """The signatures of the calls that a model has made."""

    def __init__(self, hardware: Hardware) -> None:
        self.known: dict[Any, Signature] = {}
        self._hardware = hardware
        self._forms: weakref.WeakValueDictionary[Any, Form] = weakref.WeakValueDictionary()
        self._fake_mode = _InferenceMode(allow_fallback_kernels=False)
        self._slices: dict[Hashable, Signature] = {}
        """The first slice that each line of the user's code took from a tensor of each layout."""
        self._patterns: dict[Hashable, tuple[type | None, list[Any]]] = {}
        """For each pattern, the container of the results and their templates."""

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
        """Infer a new call's signature. For a function of ours, `shapes` makes empty results."""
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
            if shapes:
                self._note_results(signature, shapes)
            else:
                _note_effects(signature, args, kwargs)
                self._note_results_by_pattern(signature)
        except UntraceableError as error:
            signature.refusal = str(error)
        else:
            self._note_form(signature)
        if len(self.known) > _MOST_SIGNATURES:
            self.known.clear()
            self._patterns.clear()
            self._slices.clear()
        self.known[key] = signature
        return signature

    def _note_results_by_pattern(self, signature: Signature) -> None:
        pattern, sizes = _pattern(signature)
        if known := self._patterns.get(pattern):
            signature.container, templates = known
            signature.results = [each and _from_template(each, sizes) for each in templates]
            if signature.target is not None:
                signature.results = [signature.operands[signature.target]]
            return
        self._note_results(signature, None)
        if pattern and all(isinstance(result, Meta | None) for result in signature.results):
            fresh = signature.results if signature.target is None else []
            templates = [meta and _template(meta, sizes) for meta in fresh]
            if [each and _from_template(each, sizes) for each in templates] == fresh:
                self._patterns[pattern] = signature.container, templates

    def _note_results(self, signature: Signature, shapes: Callable[..., Any] | None) -> None:
        op, name, target = signature.op, name_of(signature.op), signature.target
        viewing = not shapes and is_view(op)
        on_meta = viewing and bool(_COMMON_VIEWS.fullmatch(name))
        if on_meta and name == "_unsafe_view":  # Its own meta kernel is in Python, and slow.
            op = aten.view.default
        try:
            with private.no_dispatch() if on_meta else self._fake_mode:
                fakes = [_empty(meta, on_meta) for meta in signature.operands]
                before = aten.alias.default(fakes[0]) if viewing else None
                named = signature.bound(fakes)
                args, kwargs = ((), named) if shapes else private.positional(op, named)
                returned = (shapes or op)(*args, **kwargs)
        except private.VALUE_DEPENDENCE as error:
            signature.sizes_vary = isinstance(error, private.DynamicOutputShapeException)
            what = "the size of its result" if signature.sizes_vary else "its result"
            raise UntraceableError(f"{name} is called, and {what} depends on values") from None
        except (
            Exception
        ):  # If the call is at fault, it fails in torch's own words when run eagerly.
            raise UntraceableError(f"{name} is called, which needs real values") from None

        signature.container = type(returned) if isinstance(returned, list | tuple) else None
        results = list(returned) if signature.container else [returned]
        tensors = [result for result in results if isinstance(result, Tensor)]
        starts_inside = not viewing and signature.target is None
        odd = (
            not is_plain(t) or t.is_neg() or (starts_inside and t.storage_offset()) for t in tensors
        )
        if returned is None or any(odd):
            raise UntraceableError(f"{name} is called, which does not return a plain tensor")
        device = signature.operands[0].device if on_meta else None
        signature.results = [_meta(r, device) if isinstance(r, Tensor) else r for r in results]
        if before is not None:
            signature.views = view_steps(op, named, before, tensors)
            for step in chain(*signature.views):
                step.output.device = device or step.output.device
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
            signature.kernels = cost.generated_kernels(node)
            if spec.takes_any_numbers:
                signature.numbers = tuple(
                    name
                    for name, arg in arguments.items()
                    if type(arg) in (int, float) and not private.is_sized_by(op, name)
                )
        fixed = [type(arg) if name in signature.numbers else arg for name, arg in arguments.items()]
        layouts = tuple(map(_without_offset, (*signature.operands, *signature.results)))
        signature.exact_form = self._forms.setdefault((op, repr(fixed), layouts), Form(op))
        if _may_slide(signature):
            key = op, arguments["dim"], arguments["step"], layouts, signature.place
            first = self._slices.setdefault(key, signature)
            if first.sliding_form or first.arguments["start"] != arguments["start"]:
                first.sliding_form = signature.sliding_form = first.sliding_form or Form(op)
                first.numbers = signature.numbers = "start", "end"
        leaves = chain(*(arg if isinstance(arg, list) else [arg] for arg in arguments.values()))
        numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
        sizes = [meta.shape for meta in signature.operands]
        signature.digest = zlib.crc32(repr((name_of(op), numbers, sizes)).encode())


def _may_slide(signature: Signature) -> bool:
    """Say whether a call is a crop or its gradient. A backward pass's own slices undo a `cat`."""
    op, bounds = signature.op, map(signature.arguments.get, ("start", "end"))
    is_crop = op is aten.slice.Tensor and not private.running_autograd_node()
    return (is_crop or op is aten.slice_backward.default) and all(type(n) is int for n in bounds)


def _without_offset(item: Any) -> Hashable:
    if isinstance(item, Meta):
        return item.shape, item.strides, item.dtype, item.device, item.conjugate
    return repr(item)


def _meta(tensor: Tensor, device: torch.device | None) -> Meta:
    layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return interned(*layout, tensor.dtype, device or tensor.device, tensor.is_conj())


def _empty(meta: Meta, on_meta: bool) -> Tensor:
    device = "meta" if on_meta else meta.device
    empty = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)
    if meta.offset:
        extent = empty.untyped_storage().nbytes() // meta.dtype.itemsize
        memory = empty.new_empty(meta.offset + max(extent, 1))
        empty = memory.as_strided(meta.shape, meta.strides, meta.offset)
    return empty.conj() if meta.conjugate else empty


def _pattern(signature: Signature) -> tuple[Hashable, list[int]]:
    """Return a call with each size replaced by its index in a list of sizes, and that list.

    Calls of one pattern agree in which sizes are 1, which are equal, and how each operand is laid
    out. So they pass the same checks, and their results differ only in those sizes. The pattern is
    None for a call of which that is not certain.
    """
    op, operands, name = signature.op, signature.operands, name_of(signature.op)
    if not (torch.Tag.pointwise in op.tags or _REUSES_SIZES.fullmatch(name)) or is_view(op):
        return None, []
    # These choose between contiguous and channels-last results by size.
    reordered = (list(meta.strides) != sorted(meta.strides, reverse=True) for meta in operands)
    uncertain = name.startswith(("convolution", "upsample")) and any(reordered)
    if uncertain or signature.arguments.get("transposed"):
        return None, []
    fixed = {key: arg for key, arg in signature.arguments.items() if key not in _SIZE_ARGUMENTS}
    groups: list[Sequence[int]] = [meta.shape for meta in operands]
    try:
        groups.append(_derived_sizes(name, signature.bound(operands)))
    except (IndexError, ValueError, ZeroDivisionError):
        return None, []
    if min(chain(*groups), default=1) < 1:
        return None, []
    groups += [signature.arguments.get(key) or () for key in _SIZE_ARGUMENTS]
    if name == "slice_backward":
        del fixed["start"], fixed["end"]
    sizes = list(dict.fromkeys(chain((0, 1), *groups)))
    indices = tuple(tuple(map(sizes.index, group)) for group in groups)
    layouts = tuple(map(_layout, operands))
    return (op, repr(fixed), min(sizes), indices, layouts, torch.get_default_dtype()), sizes


def _derived_sizes(name: str, args: dict[str, Any]) -> list[int]:
    """Return the sizes that an operator computes, for its results or for its checks."""
    if name == "cat":
        return [sum(meta.shape[args["dim"]] for meta in args["tensors"])]
    if name == "slice_backward":
        along = range(args["input_sizes"][args["dim"]])
        return [len(along[args["start"] : args["end"] : args["step"]])]
    if not name.startswith("convolution"):
        return []
    (filters, channels, *kernel), groups = args["weight"].shape, args["groups"]
    settings = args["input"].shape[2:], kernel, args["padding"], args["dilation"], args["stride"]
    sides = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, d, s in zip(*settings, strict=True)
    ]
    return [channels * groups, filters % groups + 1, *sides]


def _axes_outwards(meta: Meta) -> list[int]:
    return sorted(range(len(meta.shape)), key=lambda i: (meta.strides[i], meta.shape[i]))


def _layout(meta: Meta) -> Hashable:
    """Describe strides without sizes, by the axes' order and by any repeats and gaps."""
    axes, inner, dense = [], 0, 1
    for axis in _axes_outwards(meta):
        stride = meta.strides[axis]
        axes.append((axis, stride == inner, stride < dense, stride > dense))
        inner, dense = stride, stride * meta.shape[axis] or 1
    return tuple(axes), meta.dtype, meta.device, meta.conjugate


def _template(meta: Meta, sizes: list[int]) -> tuple[Any, ...]:
    """Describe a dense result without sizes. One that is not in `sizes` becomes 0."""
    indices = [sizes.index(size) if size in sizes else 0 for size in meta.shape]
    return indices, _axes_outwards(meta), meta.dtype, meta.device, meta.conjugate


def _from_template(template: tuple[Any, ...], sizes: list[int]) -> Meta:
    indices, axes, *rest = template
    shape, strides, stride = tuple(sizes[index] for index in indices), [0] * len(axes), 1
    for axis in axes:
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return interned(shape, tuple(strides), 0, *rest)


def is_plain(tensor: Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if subclass and not isinstance(tensor, private.FakeTensor | HostTensor):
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
