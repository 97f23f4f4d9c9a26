"""A tensor that reports the training device as its own, and keeps its values on the host.

What is computed from such tensors alone, as an optimiser's update is, runs on the host and stays
there. Where one meets an ordinary tensor, as in a plain forward pass, it is fetched for that call.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.scratch import mapped_copy, release_pages

SMALLEST_BYTES = 1 << 14
"""A smaller tensor is not worth offloading."""
_OVER_LISTS = "_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd", "_amp_foreach_"
_OWN_ATTRIBUTES = "on_host", "_is_param", "is_trained"


class HostTensor(Tensor):
    on_host: Tensor
    """For a CPU, this lies in a mapped file, unless it is a temporary."""
    is_trained = False
    """A training plan has put this weight here, so no prediction may take it back."""

    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Tensor, device: torch.device) -> "HostTensor":
        _extend_torch()
        geometry = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(False):
            made: HostTensor = private.wrapper(cls, *geometry, dtype=values.dtype, device=device)
        private.forbid_raw_access(made)
        made.on_host = values
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if private.is_composite(op):  # They come whole in inference mode.
            return private.composite(op, *args, **(kwargs or {}))
        run = _one_by_one if op.overloadpacket.__name__.startswith(_OVER_LISTS) else _call
        return run(op, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, new: Tensor) -> None:
        with private.without_modes():
            if isinstance(new, HostTensor):
                is_temporary = new.is_cpu and not new.untyped_storage().filename
                new = offloaded(new.on_host) if is_temporary else new.detach()
                private.set_data(self, new)
                self.on_host = new.on_host  # type: ignore[attr-defined]
            else:
                new.untyped_storage()  # This computes a tensor that is only recorded so far.
                replace_values(self, private.data_of(new))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HostTensor({self.on_host!r}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(copied, self.requires_grad)
        return copied.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds an ordinary tensor on the CPU."""
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.on_host, self.requires_grad).__reduce_ex__(protocol)
        return self.on_host.__reduce_ex__(protocol)


def _of_the_values(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.on_host, name)(*args, **kwargs)


for _name in ("numpy", "tolist", "data_ptr", "untyped_storage"):
    setattr(HostTensor, _name, _of_the_values(_name))


def is_offloaded(tensor: Any) -> bool:
    return type(tensor) is HostTensor


def offloaded(self: Tensor, device: torch.device | None = None) -> Tensor:
    """Return it as a `HostTensor` of that device, which by default is its own."""
    if is_offloaded(self):
        return self
    device, values = device or self.device, self.detach()
    return HostTensor.of(mapped_copy(values) if device.type == "cpu" else values.cpu(), device)


def loaded(self: Tensor) -> Tensor:
    """Return it as an ordinary tensor on its device."""
    if not isinstance(self, HostTensor):
        return self
    copied = self.on_host.to(self.device, copy=True)
    release_pages(self.on_host)
    return copied


def placed_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """Return a weight's gradient or state on the side of the bus where the weight is."""
    if tensor.layout != torch.strided or tensor.nbytes < SMALLEST_BYTES:
        return tensor
    return offloaded(tensor, weight.device) if is_offloaded(weight) else loaded(tensor)


def replace_values(tensor: Tensor, new: Tensor) -> None:
    """Turn an ordinary leaf into an offloaded one, or back. It stays the same Python object."""
    is_weight, gradient = isinstance(tensor, nn.Parameter), tensor.grad
    new = new.detach().requires_grad_(tensor.requires_grad)
    own = {"on_host": new.on_host, "_is_param": is_weight} if isinstance(new, HostTensor) else {}
    new.__class__ = nn.Parameter if is_weight and not own else new.__class__
    private.swap_leaves(tensor, new)
    for name in _OWN_ATTRIBUTES:
        vars(tensor).pop(name, None)
    vars(tensor).update(own)
    if gradient is not None and (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = placed_like(tensor, gradient).to(tensor.device)


def _call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    hosted = [tensor for tensor in tensors if isinstance(tensor, HostTensor)]
    named, device = private.named_arguments(op, args, kwargs), hosted[0].device
    written = private.tree_leaves([named[name] for name in private.written_arguments(op)])
    meets_others = any(tensor.numel() > 1 and not is_offloaded(tensor) for tensor in tensors)
    draws = torch.Tag.nondeterministic_seeded in op.tags  # The device has its own generator.
    is_a_copy, is_cpu = op is torch.ops.aten.copy_.default, device.type == "cpu"
    on_device = draws or (meets_others and not any(map(is_offloaded, written)))

    def operand(tensor: Tensor) -> Tensor:
        if isinstance(tensor, HostTensor):
            return tensor.on_host.to(device) if on_device and not is_a_copy else tensor.on_host
        return tensor if on_device or is_a_copy else tensor.cpu()

    operands = {id(tensor): operand(tensor) for tensor in tensors}
    args, kwargs = private.tree_map_only(Tensor, lambda t: operands[id(t)], (args, kwargs))
    asked = kwargs.get("device") or device
    stays = not on_device and asked.type == device.type and asked.index in (None, device.index)
    if stays and kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    returned = op(*args, **kwargs)

    for tensor in written:
        home = tensor.on_host if isinstance(tensor, HostTensor) else tensor
        if home is not None and home is not operands[id(tensor)]:
            home.copy_(operands[id(tensor)])
        elif home is not None and is_offloaded(tensor) and torch.Tag.inplace_view in op.tags:
            private.set_data(tensor, HostTensor.of(home, device))
    for tensor in hosted if is_cpu and not op.is_view else ():
        release_pages(tensor.on_host)
    originals = {id(operands[id(tensor)]): tensor for tensor in written if tensor is not None}

    def result(tensor: Tensor) -> Tensor:
        if id(tensor) in originals or not stays:
            return originals.get(id(tensor), tensor)  # type: ignore[no-any-return]
        if tensor.nbytes < SMALLEST_BYTES and not op.is_view:
            return tensor.to(device)
        return offloaded(tensor, device) if _makes_state(op) else HostTensor.of(tensor, device)

    return private.tree_map_only(Tensor, result, returned)


def _makes_state(op: Any) -> bool:
    """Other results are taken for temporaries, which a CPU need not write to a file."""
    name: str = op.overloadpacket.__name__
    return name == "clone" or name.endswith("_like") or name.startswith("new_")


def _one_by_one(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Split a call on lists into one for each offloaded item, and one for all the others."""
    named, count = private.named_arguments(op, args, kwargs), len(args[0])
    lists = {k: v for k, v in named.items() if isinstance(v, list | tuple) and len(v) == count}
    hosted = [i for i in range(count) if any(is_offloaded(own[i]) for own in lists.values())]
    results: dict[int, Tensor] = {}
    for group in filter(None, [*([i] for i in hosted), sorted(set(range(count)) - set(hosted))]):
        part: dict[str, Any] = named | {key: [own[i] for i in group] for key, own in lists.items()}
        if isinstance(part.get("scalars"), Tensor):
            part["scalars"] = named["scalars"][group]
        own_args, own_kwargs = private.positional(op, part)
        is_hosted = any(map(is_offloaded, private.tree_leaves(part)))
        made = _call(op, own_args, own_kwargs) if is_hosted else op(*own_args, **own_kwargs)
        results.update(zip(group, made or (), strict=False))
    return [results[i] for i in range(count)] if results else None


def _ordinary(tree: Any) -> Any:
    return private.tree_map_only(HostTensor, lambda tensor: tensor.on_host.detach(), tree)


@cache
def _extend_torch() -> None:
    """A `state_dict` gets ordinary tensors, and state that is loaded goes where its weight is."""

    def of_a_module(plain: Any, module: nn.Module, state: Any, prefix: str, keep_vars: Any) -> None:
        plain(module, state, prefix, keep_vars)
        names = () if keep_vars else (prefix + name for name in private.parameter_names(module))
        state.update({name: _ordinary(state[name]) for name in names if name in state})

    def of_an_optimiser(plain: Any, optimizer: Optimizer) -> Any:
        state = plain(optimizer)
        is_hosted = any(map(is_offloaded, private.tree_leaves(state.get("state"))))
        return state | {"state": _ordinary(state["state"])} if is_hosted else state

    def on_loading(plain: Any, weight: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_offloaded(weight) and value.nbytes >= SMALLEST_BYTES:
            value = offloaded(value.to(weight.dtype), weight.device)
        return plain(weight, value, *args, **kwargs)

    private.extend_state(of_a_module, on_loading)
    private.put_in_front(Optimizer, "state_dict", of_an_optimiser)
