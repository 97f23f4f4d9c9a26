"""The plans for a model that cannot be traced."""

from collections.abc import Iterator, Sequence

from torch import nn

from memfit.autoscale.driver.choice import Choice, Request
from memfit.autoscale.eager.averaged import AveragedRoute
from memfit.autoscale.eager.probe import Measurement, Probe
from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.errors import OffloadError, UnsplittableError, is_out_of_memory
from memfit.autoscale.runtime.stores import store_for

_Variant = tuple[Measurement, Sequence[nn.Module]]


class EagerPlanner:
    def __init__(self, request: Request, reason: str) -> None:
        step = request.step
        self._request, self._reason = request, reason
        self._training = step.loss_fn is not None
        self._store = store_for(step.device) if request.options.offload and self._training else None
        self._probe = Probe(
            step, request.inputs, request.targets, request.memory.hardware, self._store
        )

    def choices(self) -> Iterator[Choice]:
        """The exact ones from fast to small, and then the inexact ones."""
        options, batch = self._request.options, self._request.local_batch
        if self._request.step.shard and options.exact:
            raise UnsplittableError(
                "Several processes need a model that can be split, and this one cannot be traced: "
                f"{self._reason}. Train in one process, or set exact=False to accept plain data "
                "parallelism, in which each has its own BatchNorm statistics and loss."
            )
        size = min(options.micro_batch or batch, batch)
        if size < batch and options.exact:
            raise UnsplittableError(
                f"micro_batch={size} needs a model that can be split, and this one cannot be "
                f"traced: {self._reason}. Leave micro_batch unset to run it whole, with recompute "
                "and offload, or set exact=False to accept plain gradient accumulation."
            )
        variants = []
        for variant in self._variants():
            variants.append(variant)
            yield self._choice(variant, size, offload=False)
        for variant in variants if self._store else ():
            yield self._choice(variant, size, offload=True)
        if not options.exact and not options.micro_batch:
            for smaller in range(batch - 1, 0, -1):
                yield self._choice(variants[0], smaller, offload=False)

    def _variants(self) -> Iterator[_Variant]:
        """Without recompute and with it. The second is measured only if it is asked for."""
        checkpointing = self._training and self._request.options.checkpointing
        if checkpointing is not True:
            yield self._probe.plain, ()
        recomputing = self._recomputing() if checkpointing else None
        if recomputing or checkpointing is True:
            yield recomputing or (self._probe.plain, ())

    def _recomputing(self) -> _Variant | None:
        segments = self._probe.segments()
        try:
            return (self._probe.measure(segments), segments) if segments else None
        except Exception as error:  # A module whose input is overwritten later, for one.
            if is_out_of_memory(error) or isinstance(error, OffloadError):
                raise
            return None

    def _choice(self, variant: _Variant, size: int, offload: bool) -> Choice:
        request, (measured, segments) = self._request, variant
        shard, whole = request.step.shard, size == request.local_batch
        exact = whole and not shard
        route = EagerRoute(
            request.step, segments, self._store if offload else None, None if whole else size
        )
        how = "runs unsplit" if exact else "is split with BatchNorm and the loss of each part alone"
        return request.choice(
            AveragedRoute(route, shard) if shard else route,
            self._peak(measured, size, offload),
            self._peak(self._probe.plain, request.local_batch, offload=False),
            micro_batch=size,
            exact=exact,
            recomputed=len(segments),
            offloaded_bytes=round(measured.stored * size) if offload else 0,
            notes=(f"the model {how}, as it cannot be traced: {self._reason}",),
        )

    def _peak(self, measured: Measurement, size: int, offload: bool) -> int:
        per_sample = measured.offloaded if offload else measured.kept
        return self._request.memory.peak(per_sample * size + measured.fixed, measured.convolutions)
