"""A loss that cannot be traced, run as it is on the model's gathered output."""

from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.fallbacks import UnusedOutputs
from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.snapshot import rehearsal
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.ops.losses import gathered_loss
from memfit.autoscale.state.step import Outcome, Step, leaves_of, samples, tensors_in

_COPIES_IF_UNKNOWN = 10


class GatheredLoss:
    """One opaque node, from the model's outputs to their gradients.

    Args:
        reason: Why the loss is not traced.
        unused: The outputs it ignores. They give no gradient, which to an optimiser differs from
            a zero one.
    """

    def __init__(
        self, step: Step, reason: str, hardware: Hardware, batch: int, unused: UnusedOutputs
    ) -> None:
        self.reason = reason
        self.targets: Any = None
        """Set before each step."""
        self._outcome: Outcome | UnusedOutputs | None = None
        self._step, self._hardware, self._batch = step, hardware, batch
        self._unused = unused

    def record(
        self, recorder: Recorder, output: Any, targets: Any, meter: Meter
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Add the node. Returns the outputs to differentiate, and their fake gradients."""
        leaves, self._structure = private.tree_flatten(output)
        for leaf in leaves:
            if not isinstance(leaf, Tensor | int | float | str | None):
                raise UntraceableError(f"it returns a {type(leaf).__name__}, and so {self.reason}")
        self._differentiable = [
            i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad
        ]
        workspace = self._measure(leaves, targets)
        if self._step.shard:
            workspace = max(self._step.shard.group.exchange("the loss's memory", workspace))
        roots = [leaves[i] for i in self._differentiable if i not in self._unused.indices]
        node = recorder.graph.add(
            gathered_loss,
            [Value.of(root).like(root.shape) for root in roots],
            run=self._run,
            output=[recorder.value(x) if isinstance(x, Tensor) else x for x in leaves],
            scale=recorder.graph.inputs[0],
            workspace=workspace,
        )
        node.random = True
        meter.peak = max(meter.peak, meter.live + workspace)
        seeds = [recorder.fake_like(root, contiguous=True) for root in roots]
        for seed, value in zip(seeds, node.results, strict=True):
            recorder.aliases.define(seed, value)
        return roots, seeds

    def take_outcome(self) -> Outcome | UnusedOutputs:
        """After a step: the loss, its extras and the gradients of its own parameters.

        If it ignored other outputs than the traced backward pass expects, those instead.
        """
        outcome, self._outcome = self._outcome, None
        assert outcome is not None
        return outcome

    def _measure(self, output: list[Any], targets: Any) -> int:
        """The bytes that the loss allocates, from a rehearsal on one made-up output."""
        step, batch = self._step, self._batch
        held = step.shard.count if step.shard else batch
        meter = Meter(step.device, self._hardware)

        def made_up(fake: Tensor) -> Tensor:
            shape = (1, *fake.shape[1:]) if fake.shape[:1] == (batch,) else fake.shape
            return torch.rand(shape, device=step.device).to(fake.dtype)

        try:
            with rehearsal([step.loss_fn], step.device):
                given = private.tree_map_only(Tensor, made_up, output)
                with meter:
                    self._differentiate(given, samples(targets, held, 0, 1), torch.ones(()))
        except Exception:  # It needs the whole batch, or has a fault that the real step will show.
            return _COPIES_IF_UNKNOWN * sum(fake.nbytes for fake in tensors_in(output))
        return meter.peak * batch

    def _run(self, output: list[Any], scale: Tensor) -> list[Tensor]:
        seeds, self._outcome = self._differentiate(output, self.targets, scale)
        unused = UnusedOutputs(frozenset(self._differentiable).difference(seeds))
        if unused == self._unused:
            return [seed.contiguous() for seed in seeds.values()]
        self._outcome = unused
        expected = (output[i] for i in self._differentiable if i not in self._unused.indices)
        return [tensor.new_zeros(tensor.shape) for tensor in expected]

    def _differentiate(
        self, output: list[Any], targets: Any, scale: Tensor
    ) -> tuple[dict[int, Tensor], Outcome]:
        sources = {i: output[i].detach().requires_grad_() for i in self._differentiable}
        with torch.enable_grad():
            # A loss may write to the output, which autograd forbids on a leaf and the backward
            # pass may still need.
            given = [sources.get(i, x) for i, x in enumerate(output)]
            given = [x.clone() if isinstance(x, Tensor) else x for x in given]
            loss, extras = self._step.loss(private.tree_unflatten(given, self._structure), targets)
            del given
            leaves = leaves_of(loss)
            with private.gradient_hooks_muted(leaves):
                found = torch.autograd.grad(loss * scale, leaves, allow_unused=True)
        gradients = {
            leaf: grad for leaf, grad in zip(leaves, found, strict=True) if grad is not None
        }
        seeds = {i: gradients.pop(source) for i, source in sources.items() if source in gradients}
        return seeds, Outcome((loss.detach(), extras), list(gradients.items()))
