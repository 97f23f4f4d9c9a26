"""What a framework round an `Autoscaler` would have done in its own backward pass."""

import gc
import sys

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memfit.autoscale.device.group import Group


def group_around(model: nn.Module) -> Group | None:
    """That of a DistributedDataParallel which has the model as a part, as Lightning's has."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    weights = set(model.parameters())
    for wrapper in gc.get_objects():
        if issubclass(type(wrapper), DistributedDataParallel) and not weights.isdisjoint(
            wrapper.parameters()
        ):
            return Group(wrapper.process_group) if wrapper.process_group.size() > 1 else None
    return None


def refuse_bypassed_scaling(model: nn.Module, optimizer: Optimizer | None) -> None:
    """`accelerator.backward` divides the loss by its accumulation, and in fp16 multiplies it."""
    prepared = any(getattr(each, "_is_accelerate_prepared", False) for each in (model, optimizer))
    if not prepared:
        return
    state = sys.modules["accelerate.state"]
    steps, fp16 = (
        state.GradientState().num_steps,
        state.AcceleratorState().mixed_precision == "fp16",
    )
    if steps > 1 or fp16:
        setting = f"gradient_accumulation_steps={steps}" if steps > 1 else "mixed_precision='fp16'"
        raise ValueError(
            f"Autoscaler.backward would bypass accelerate's {setting}, and so scale the gradients "
            "wrongly. Use model = memfit.wrap(model) and accelerator.backward(loss) in its place."
        )
