"""A batch, and the state to go back to if its step fails."""

import gc
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from memfit.autoscale.device.accelerator import empty_caches
from memfit.autoscale.driver.recorded_step import RecordedStep
from memfit.autoscale.errors import is_out_of_memory
from memfit.autoscale.state.random_state import RandomState
from memfit.autoscale.state.snapshot import Attributes, Buffers, Contents
from memfit.autoscale.state.step import Step


class Attempt:
    def __init__(self, step: Step, inputs: Any, targets: Any, planning: bool = False) -> None:
        self.step, self.inputs, self.targets = step, inputs, targets
        self.recorded: RecordedStep | None = None
        """Set from the start of the user's code until the step is over or undone."""
        self.is_recorded = False
        self.resident = 0
        if any(map(is_lazy, step.weights)):
            raise ValueError("The model has lazy layers. Run it once, so that their weights exist.")
        self._random_state = RandomState(step.device)
        owner = getattr(step.loss_fn, "__self__", step.loss_fn)
        self._attributes = Attributes([*step.modules, owner], everything=planning)
        self._protected: Contents | None = None
        try:
            self.buffers = Buffers(step.modules)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            free_memory()
            self.buffers = Buffers(step.modules)

    def begin(self, recorded: RecordedStep) -> None:
        self.recorded = recorded
        recorded.run.journal.leave_out(self.buffers.tensors)

    def protect(self, tensors: list[Tensor]) -> None:
        """From code that writes to them unseen."""
        if tensors and not self._protected:
            self._protected = Contents(tensors)

    def undo(self, computing: bool = True) -> None:
        """Go back to before the step. `computing` is as for `RecordedStep.abandon`."""
        self._attributes.restore()
        self.skip(computing)
        self._random_state.restore()

    def skip(self, computing: bool = True) -> None:
        """Take back what the step has done to tensors. Its code still counts as having run."""
        self.buffers.rebind()
        if self.recorded:
            self.recorded.abandon(computing)
            self.recorded.run.journal.undo()
            self.close()
        self.buffers.restore()
        if self._protected:
            self._protected.restore()

    def close(self) -> None:
        if self.recorded:
            self.recorded.run.close()
        self.recorded, self.is_recorded = None, False


def free_memory() -> None:
    gc.collect()
    empty_caches()
