"""Leaves the large results of inference uncomputed, until something small is read from them.

    logits = model(images)                    # This is recorded, and too large to exist whole.
    labels = logits.argmax(1)                 # This joins the recording.
    correct = (labels == masks).sum().item()  # All of it runs now, in pieces.

The tape has its own copies of all that it reads, so nothing has to watch the loop for writes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.shadow import Memory, Shadow, release
from memfit.autoscale.capture.tensors import is_at_hand, smallest
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.driver.attempt import Attempt
from memfit.autoscale.driver.inside import inside
from memfit.autoscale.driver.recording import LARGE, Recording, Work
from memfit.autoscale.driver.runner import Runner
from memfit.autoscale.ir.graph import is_strided
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import map_tensors, tensors_in

_MOST_PASSES, _LARGE_AFTER_THEM = 4, 1 / 2
"""Each read computes from the start, so a loop that reads again and again gets more at once."""


def is_worth_deferring(recording: Recording) -> bool:
    """It is if a result is large, and the copies that the tape would need are smaller."""
    tensors, device = recording.run.tensors, recording.run.meter.device
    waiting = (memory.meta for memory in tensors.pending() if not is_at_hand(memory))
    size = sum(meta.nbytes for meta in waiting if meta.device == device)
    copies = sum(tensor.nbytes for tensor in tensors.tape.inputs.values())
    return size > max(LARGE * recording.entry.room, copies) and not tensors.written()


class Deferred:
    """Takes over a recorded prediction. The shadows that the loop holds keep it alive."""

    def __init__(self, runner: Runner, attempt: Attempt, report: Callable[[Plan], None]) -> None:
        assert attempt.recording is not None
        self._recording = recording = attempt.recording
        self._passes = 0

        def computed(work: Work) -> list[Tensor]:
            attempt.resident = None  # The loop has gone on since it was measured.
            with inside():
                values = runner.retrying(attempt, work)
            assert recording.plan is not None
            report(recording.plan)
            return values

        attempt.let_go()
        recording.stop()
        recording.let_weights_move(False)
        recording.retrying, recording.is_whole = computed, False
        run = recording.run
        run.tape.reopen()
        run.tape.go_on()
        run.meter.real_peak = run.meter.real  # The results were not handed over after all.
        run.recorder.owner, run.tensors.fills_instead = self, self._with_small_ones
        self._own_its_inputs()

    @staticmethod
    def behind(inputs: Any) -> "Deferred | None":
        """Return the one that any of these tensors waits for."""
        refs = (tensor.ref for tensor in tensors_in(inputs) if isinstance(tensor, Shadow))
        owners = (getattr(ref.memory.filler, "owner", None) for ref in refs if ref)
        return next((owner for owner in owners if isinstance(owner, Deferred)), None)

    def join(self, function: Callable[..., Any], inputs: Any) -> Any:
        """Record a call that needs no gradient. `inputs` are its positional and named arguments."""
        run = self._recording.run

        def recorded(inputs: Any) -> Any:
            with ExitStack() as stack:
                stack.callback(self._own_its_inputs)
                stack.callback(run.leave)
                run.start(beneath=False)
                run.recorder.recording = True
                with inside(), torch.no_grad(), run.calling(inputs):
                    return function(*inputs[0], **inputs[1])

        return outside_inference_mode(recorded, inputs)

    def settle(self) -> None:
        """Compute the small results, each of which would keep all the tape's copies alive."""
        tensors = self._recording.run.tensors
        with private.without_modes():
            tensors.fill(smallest(tensors.pending(), LARGE * self._recording.entry.room))
        self._own_its_inputs()

    def _with_small_ones(self, wanted: list[Memory]) -> list[Memory]:
        if all(is_at_hand(memory) and not memory.written for memory in wanted):
            return wanted
        self._passes += 1
        share = LARGE if self._passes <= _MOST_PASSES else _LARGE_AFTER_THEM
        pending, indexed = self._recording.run.tensors.pending(), self._indexed_for(wanted)
        anyway = [memory for memory in pending if memory.slot in indexed]
        return [*wanted, *anyway, *smallest(pending, share * self._recording.entry.room)]

    def _indexed_for(self, wanted: list[Memory]) -> set[int]:
        """Return the slots from which single samples are taken, which then exist whole anyway."""
        tape = self._recording.run.tape
        calls = tape.needed_for([memory.slot for memory in wanted])
        views = ((c.operands[0], c.results[0]) for c in calls if getattr(c.what, "views", None))
        shapes = ((slot, tape.metas[slot].value, tape.metas[view].value) for slot, view in views)
        return {
            tape.roots[slot]
            for slot, whole, part in shapes
            if part.numel < whole.numel and part.shape[:1] != whole.shape[:1]
        }

    def _own_its_inputs(self) -> None:
        """Bring the real tensors up to date, and then let go of them."""
        tensors = self._recording.run.tensors
        with private.without_modes():
            tensors.fill([*filter(is_at_hand, tensors.pending()), *tensors.written()])
            filled = [shadow for shadow in tensors.alive() if not shadow.ref]
            release(filled, keep_graph=False)
            tensors.forget_shadows(filled)
            tensors.keep_copies_for(tensors.pending())


def outside_inference_mode(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Nothing is recorded in inference mode, so `no_grad` stands in for it."""
    if not torch.is_inference_mode_enabled():
        return function(inputs)
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def writable(tensor: Tensor) -> Tensor:
        """Outside that mode, its tensors cannot be changed in place."""
        if not (tensor.is_inference() and type(tensor) is Tensor and is_strided(tensor)):
            return tensor
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        originals[id(alias)] = alias.set_(tensor.untyped_storage(), *place), tensor
        return alias

    with torch.inference_mode(False), torch.no_grad():
        result = function(map_tensors(writable, inputs))
    return originals[id(result)][1] if id(result) in originals else result
