"""A batch, and the state to go back to if its step fails."""

import gc
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from memfit.autoscale.device.accelerator import empty_caches
from memfit.autoscale.device.torch_private import storage_key
from memfit.autoscale.driver.recording import Recording
from memfit.autoscale.errors import is_out_of_memory
from memfit.autoscale.state.batch import sizes_of
from memfit.autoscale.state.placement import Placement
from memfit.autoscale.state.random_state import RandomState
from memfit.autoscale.state.resident import ResidentBytes
from memfit.autoscale.state.snapshot import Attributes, Buffers, Contents
from memfit.autoscale.state.step import Step


class Attempt:
    def __init__(self, step: Step, inputs: Any, targets: Any, planning: bool = False) -> None:
        self.step, self.inputs, self.targets = step, inputs, targets
        self.sizes = sizes_of(inputs)
        self.recording: Recording | None = None
        """This is set from the start of the user's code until the step is over or undone."""
        self.is_recorded = False
        """Once this is set, a failure repeats only the program, and not the user's code."""
        self.resident: ResidentBytes | None = None
        self.moves = Placement.moves
        """Those bytes were measured at this count."""
        self.evacuated: list[Tensor] = []
        """These weights have been offloaded for it, before it had a plan."""
        self.expects_training = planning or step.loss_fn is not None
        if any(map(is_lazy, step.weights)):
            raise ValueError("The model has lazy layers. Run it once, so that their weights exist.")
        self._random_state = RandomState(step.device)
        owner = getattr(step.loss_fn, "__self__", step.loss_fn)
        self._attributes = Attributes([*step.modules, owner], everything=planning)
        self._protected: Contents | None = None
        self._can_be_undone = True
        try:
            self.buffers = Buffers(step.modules)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            free_memory()
            self.buffers = Buffers(step.modules)

    def begin(self, recording: Recording) -> None:
        self.recording = recording
        if not recording.entry.is_eager:
            tensors = recording.run.tensors
            tensors.journal.leave_out(self.buffers.tensors)
            tensors.steady.update(map(storage_key, self.buffers.tensors))

    def protect(self, tensors: list[Tensor]) -> None:
        """Keep copies of tensors that eager code writes to unseen."""
        if tensors and not self._protected:
            self._protected = Contents(tensors)

    def let_go(self) -> None:
        """The user's loop goes on from here, so nothing can be taken back any more."""
        assert self.recording is not None
        self.is_recorded, self._can_be_undone = True, False
        self.recording.run.tensors.journal.forget()
        self.recording.run.tensors.journal.is_kept = False
        self.inputs = self._protected = None
        self.buffers, self._attributes = Buffers([]), Attributes([], everything=False)

    def undo(self, computing: bool = True) -> None:
        """Go back to before the step. `computing` is as for `Recording.abandon`."""
        if self._can_be_undone:
            self._attributes.restore()
            self.skip(computing)
            self._random_state.restore()

    def skip(self, computing: bool = True) -> None:
        """Take back what the step has done to tensors. Its code still counts as having run."""
        self.buffers.rebind()
        if self.recording:
            self.recording.abandon(computing)
            self.recording.run.tensors.journal.undo()
            self.close()
        self.buffers.restore()
        if self._protected:
            self._protected.restore()

    def close(self) -> None:
        if self.recording:
            self.recording.stop()
            self.recording.run.close()
        self.recording, self.is_recorded = None, False


def free_memory() -> None:
    gc.collect()
    empty_caches()
