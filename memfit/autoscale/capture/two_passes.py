"""A module's forward pass and its backward pass, with the user's own code running between them."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.saved import Offload
from memfit.autoscale.capture.shadow import Shadow, plain, release
from memfit.autoscale.capture.shadow_run import ShadowRun
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import is_strided
from memfit.autoscale.state.batch import batch_size, cut_from_their_graphs, map_batch, tensors_in
from memfit.autoscale.state.gradients import leaves_behind
from memfit.autoscale.state.step import Outcome, Step

_COPIES_FOR_THE_LOSS = 3
"""Of each output that gets a gradient, as cross-entropy needs at its peak."""

Attach = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]
"""Gives some values a place in the user's autograd graph, as results of some sources."""


class TwoPasses(ShadowRun):
    """The module's autograd graph is kept apart from the user's, where one node stands for it.

    Whatever tensor of the forward pass the user's code still holds is a result of that node.
    """

    def __init__(self, step: Step, recorder: Recorder) -> None:
        super().__init__(step, recorder)
        self.sources: list[Tensor] = []
        """The user's tensors that the results depend on, and that need gradients."""
        self._source_edges: list[Any] = []
        self._result_edges: list[Any] = []
        self._reached: list[bool] = []
        self._watched: list[tuple[Tensor, int]] = []
        self._given: list[Tensor] = []
        self._upstream: dict[Tensor, Tensor] = {}
        self._offload: Offload | None = None

    def forward(self, inputs: Any, offload: Offload | None, buffers: list[Tensor]) -> Any:
        """On shadows. `hand_over` gives them their numbers."""
        step, self._offload = self._step, offload
        self._tensors.volatile = set(map(private.storage_key, buffers))
        self._given = list(filter(is_strided, tensors_in(inputs)))
        inputs, self._upstream = cut_from_their_graphs(inputs)
        inputs = map_batch(lambda t: self._stand_in(t, "model"), inputs, batch_size(inputs), list)
        self._recorder.made = []
        with self._recording(offload):
            return step.forward(inputs)

    def hand_over(self, usual_count: int, attach: Attach) -> int:
        """Returns how many pieces of memory were held. If unusually many, some may be garbage."""
        tensors = self._tensors
        if len(tensors.pending()) != usual_count:
            gc.collect()
        held = tensors.pending()
        tensors.fill([*held, *tensors.written()])
        read = {private.storage_key(tensor) for tensor in self.tape.inputs.values()}
        self._watched = [
            _watch(tensor)
            for tensor in (*tensors.entered, *self._given)
            if private.storage_key(tensor) in read
        ]
        tensors.entered.clear()
        alive = private.alive(self._attached(attach))
        sharing = Counter(map(private.storage_key, alive))
        self._watched += [_watch(t) for t in alive if sharing[private.storage_key(t)] > 1]
        return len(held)

    def backward(self, gradients: Sequence[Tensor | None]) -> None:
        if any(private.version(tensor) != version for tensor, version in self._watched):
            raise RuntimeError(
                "A weight, an input or one of two outputs that share memory has been modified by "
                "an inplace operation between a wrapped module's forward and backward passes. "
                "memfit computes from them again, so change a clone, or change them afterwards."
            )
        pairs = zip(self._result_edges, gradients, strict=True)
        given = {edge: gradient for edge, gradient in pairs if gradient is not None}
        self._count_the_loss(list(given.values()))
        self.tape.reopen()
        self.tape.backward_starts = min(self.tape.backward_starts, len(self.tape.entries))
        keep, leaves = private.keeps_graph(), [t for t in self.sources if t.is_leaf]
        with private.gradient_hooks_muted(leaves), self._recording(self._offload):
            found = private.gradients_at([*given], [*given.values()], self._source_edges, keep)
            self._gradients = [
                (source, self._ref_or_real(gradient))
                for source, gradient in zip(self.sources, found, strict=True)
                if gradient is not None
            ]
        self._reached = [gradient is not None for gradient in found]

    def by_source(self, outcome: Outcome) -> list[Tensor | None]:
        """One tensor can be several sources."""
        gradients = (gradient for _, gradient in outcome.gradients)
        return [next(gradients) if reached else None for reached in self._reached]

    def close(self) -> None:
        """The garbage collector cannot follow a cycle through an autograd node."""
        super().close()
        self._result_edges, self._source_edges, self._given, self.sources = [], [], [], []

    def _attached(self, attach: Attach) -> list[weakref.ref[Tensor]]:
        made = private.alive(self._recorder.made or ())
        shadows, self._recorder.made = self._tensors.alive(), None
        inner = [
            *(shadow for shadow in shadows if shadow.requires_grad),
            *(tensor for tensor in made if tensor.grad_fn and type(tensor) is not Shadow),
        ]
        # Torch's checkpoint keeps its state in the node of an empty tensor.
        inner = list(dict.fromkeys([*filter(Tensor.numel, inner), *self._upstream]))
        self._result_edges = list(map(get_gradient_edge, inner))
        for leaf in leaves_behind([edge.node for edge in self._result_edges]):
            source = self._originals.get(leaf, leaf)
            if source in self._upstream:
                leaf.register_post_accumulate_grad_hook(_refuse_a_way_round)
            self.sources.append(self._upstream.get(source, source))
            self._source_edges.append(get_gradient_edge(leaf))
        self._originals.clear()
        self._upstream.clear()
        release([shadow for shadow in shadows if not shadow.requires_grad])
        self._tensors.forget_shadows()
        results = attach(list(map(plain, inner)), self.sources) if inner else ()
        for tensor, result in zip(inner, results, strict=True):
            with suppress(RuntimeError):  # Autograd then finds its own way, or says that it cannot.
                private.swap(tensor, result)
                vars(tensor).pop("ref", None)
                result.ref = None  # type: ignore[attr-defined]
        return list(map(weakref.ref, inner))

    def _count_the_loss(self, gradients: list[Tensor]) -> None:
        meter = self.meter
        needed = _COPIES_FOR_THE_LOSS * sum(g.nbytes for g in gradients if g.device == meter.device)
        meter.real_peak = max(meter.real_peak, meter.real + needed)
        meter.plain_peak = max(meter.plain_peak, meter.plain + needed)
        for gradient in gradients:
            if gradient.layout == torch.strided:
                meter.count(gradient)


def _watch(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor that counts its versions and holds none of its memory, and the present one."""
    with private.no_torch_function():
        alias = plain(tensor)
    if alias.is_inference():
        return torch.empty(0), 0
    alias.data = alias.new_empty(0)
    return alias, private.version(alias)


def _refuse_a_way_round(leaf: Tensor) -> NoReturn:
    raise RuntimeError(
        "A gradient came into a wrapped module through a tensor that called retain_grad() in its "
        "forward pass. Call that afterwards, or use memfit.Autoscaler."
    )
