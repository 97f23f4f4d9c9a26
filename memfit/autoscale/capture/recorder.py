"""Writes down the operators that Python code calls, without computing anything."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.aliases import Aliases, is_view, view_steps
from memfit.autoscale.capture.effects import add_draw, draws_random_numbers, make_functional
from memfit.autoscale.capture.reads import unobserved
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.torch_private import FakeTensor, OpOverload
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Graph, Value, aten, make_node, name_of
from memfit.autoscale.ops.spec import is_defined, spec_of
from memfit.autoscale.state.random_state import TorchRandomState

_LARGEST_CONSTANT = 4096


class _RecordingMode(private.FakeTensorMode):
    """Tells a trace's fake tensors from others, such as the weights of a model in an estimate."""


def _is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and isinstance(tensor.fake_mode, _RecordingMode)


class Recorder(private.TorchDispatchMode):
    """While active, operators return fake tensors and are appended to `graph`.

    Real tensors are never written to. Each one that the code touches becomes a graph input.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.graph = Graph()
        self.aliases = Aliases(self.graph)
        self.refusal: UntraceableError | None = None
        """Kept here as well as raised, in case the traced code swallows the exception."""
        self._device = device
        self._literals: dict[Value, Tensor] = {}
        self._fake_mode = _RecordingMode(allow_fallback_kernels=False)
        self._random_state = TorchRandomState(device)

    def placeholder(self, like: Tensor, rows: int | None = None) -> Tensor:
        """A fake tensor for a value that is given anew at each step, with `rows` if they differ."""
        _require_plain(like)
        fake = self.fake_like(like)
        if rows:
            value = Value.of(like)
            with self._fake_mode:
                fake = value.empty((rows, *value.shape[1:]))
        fake.requires_grad_(like.requires_grad)
        self.graph.inputs.append(Value.of(fake))
        self.aliases.define(fake, self.graph.inputs[-1])
        return fake

    def fake_like(self, like: Tensor, contiguous: bool = False) -> Tensor:
        size, stride, dtype, device = like.shape, like.stride(), like.dtype, like.device
        with self._fake_mode:
            if contiguous:
                return torch.empty(size, dtype=dtype, device=device)
            return torch.empty_strided(size, stride, dtype=dtype, device=device)

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self.aliases:
            _require_plain(tensor)
            if _is_traced(tensor) or tensor.grad_fn is not None:
                raise UntraceableError("it reads a tensor that was computed before the step")
            value = Value.of(tensor)
            self.graph.captured[value] = tensor
            self.aliases.define(tensor, value)
        return self.aliases.read(tensor)

    def source(self, tensor: Tensor) -> Value | None:
        """The graph input that `tensor` stands for, if it was not made by the traced code."""
        self.value(tensor)
        return self.aliases.source(tensor)

    def check_generators(self) -> None:
        if self._random_state != TorchRandomState(self._device):
            raise UntraceableError("it seeds or rewinds torch's random generator")

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **(kwargs or {}))
        try:
            with unobserved():
                return self._record(func, args, kwargs or {})
        except private.VALUE_DEPENDENCE:
            self.refusal = UntraceableError(
                f"a size, number or branch depends on tensor values ({name_of(func)})"
            )
        except UntraceableError as error:
            self.refusal = error
        raise self.refusal

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            return self._record_literal(args[0])
        _require_replayable(op)
        tensors = private.named_arguments(op, args, kwargs)
        values = private.tree_map_only(Tensor, self.value, tensors)
        if is_view(op):
            return self._record_view(op, tensors)

        if op is aten._local_scalar_dense.default:
            known = _constant(values["self"], self._literals)
            if known is not None:
                return known.item()

        written = private.written_arguments(op)
        if written:
            self._require_writable(op, written, tensors)
        result = self._infer(op, tensors)
        results = list(result) if isinstance(result, list | tuple) else [result]
        outputs = [Value.of(r) if isinstance(r, Tensor) else None for r in results]
        if not any(outputs):  # A question about shapes, or a check with nothing to return.
            return result

        node = make_node(op, values, outputs)
        if written:
            make_functional(node, written[0])
        if draws_random_numbers(op, tensors):
            self._move_generators_on()
            lowered = add_draw(self.graph, node, op, tensors)
        else:
            lowered = spec_of(node).lower(self.graph, node)

        if written:
            assert lowered[0] is not None
            self.aliases.write(tensors[written[0]], lowered[0])
            return tensors[written[0]]
        hidden = spec_of(node).hidden_writes
        for key, value in zip(hidden, lowered[len(results) :], strict=False):
            if value is not None:
                self.aliases.write(tensors[key], value)
        for tensor, value in zip(results, lowered, strict=False):
            if value is not None:
                self.aliases.define(tensor, value)
        return result

    def _infer(self, op: OpOverload, tensors: dict[str, Any]) -> Any:
        def fake(tensor: Tensor) -> Tensor:
            return tensor if _is_traced(tensor) else self.fake_like(tensor)

        args, kwargs = private.positional(op, private.tree_map_only(Tensor, fake, tensors))
        with self._fake_mode:
            return op(*args, **kwargs)

    def _record_literal(self, literal: Tensor) -> Tensor:
        with self._fake_mode:
            fake: Tensor = aten.lift_fresh.default(literal)
        value = self.value(literal)
        self._literals[value] = literal
        self.aliases.define(fake, self.graph.call(aten.clone.default, value, self=value))
        return fake

    def _record_view(self, op: OpOverload, tensors: dict[str, Any]) -> Any:
        source = next(iter(tensors.values()))
        before = source
        if torch.Tag.inplace_view in op.tags:
            if not _is_traced(source):
                raise UntraceableError(f"it reshapes a stored tensor with {name_of(op)}")
            before = aten.alias.default(source)
        result = self._infer(op, tensors)
        views = list(result) if isinstance(result, list | tuple) else [result]
        if not _is_traced(before):
            before = self.fake_like(before)
        for view, steps in zip(views, view_steps(op, tensors, before, views), strict=True):
            self.aliases.define_view(view, source, steps)
        return result

    def _move_generators_on(self) -> None:
        """That shows up any later rewinding, such as torch's checkpoint does."""
        self.check_generators()
        for device in {self._device, torch.device("cpu")}:
            torch.rand(1, device=device)
        self._random_state = TorchRandomState(self._device)

    def _require_writable(self, op: OpOverload, written: list[str], args: dict[str, Any]) -> None:
        target = args[written[0]]
        if (
            written not in (["self"], ["out"])
            or not isinstance(target, Tensor)
            or not target.numel()
        ):
            raise UntraceableError(f"{name_of(op)} writes to its {written[0]!r} argument")
        differentiable = torch.is_grad_enabled() and any(
            arg.requires_grad for arg in args.values() if isinstance(arg, Tensor)
        )
        if differentiable and self.aliases.source(target) in self.graph.captured:
            raise UntraceableError("it stores a result that has a gradient in a lasting tensor")


def _constant(value: Value, known: dict[Value, Tensor]) -> Tensor | None:
    """Its numbers, if it is small and made from literals alone, as `torch.arange(3)` is."""
    node = value.node
    if value not in known and node and not node.random and value.numel <= _LARGEST_CONSTANT:
        if any(_constant(source, known) is None for source in node.inputs):
            return None
        result = node.op(**private.tree_map_only(Value, known.__getitem__, node.args))
        results = [result] if isinstance(result, Tensor) else result
        known.update((v, tensor) for v, tensor in zip(node.outputs, results, strict=True) if v)
    return known.get(value)


def _require_plain(tensor: Tensor) -> None:
    subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if (
        tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or (subclass and not isinstance(tensor, FakeTensor))
    ):
        raise UntraceableError("it uses a tensor that is not a plain dense one")


def _require_replayable(op: OpOverload) -> None:
    name = name_of(op)
    # These keep state that their schemas do not declare, or talk to other processes.
    stateful = ("batch_norm", "rnn", "_fused_lstm", "c10d", "embedding_renorm_")
    if any(part in name for part in stateful) and not is_defined(op.overloadpacket):
        raise UntraceableError(f"it calls {name}")
    if op.namespace not in ("aten", "prims", "torchvision"):
        raise UntraceableError(f"it calls {name}, whose side effects are unknown")
