"""Plain data parallelism, for a step that fits in no other way. It is not exact."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from memfit.autoscale.eager.route import EagerRoute
from memfit.autoscale.state.shard import Shard
from memfit.autoscale.state.step import Outcome, Step


@dataclass
class AveragedRoute:
    """Averages gradients, losses and buffers over the processes, weighted by their samples."""

    local: EagerRoute
    shard: Shard

    def run(self, step: Step, inputs: Any, targets: Any, scale: float) -> Outcome:
        fraction = self.shard.count / self.shard.batch
        outcome = self.local.run(step, inputs, targets, scale * fraction)
        modules = nn.ModuleList(m for m in (step.model, step.loss_fn) if isinstance(m, nn.Module))
        weights, gradients = list(modules.parameters()), dict(outcome.gradients)
        used = self.shard.group.exchange("the weights used", [w in gradients for w in weights])
        sums = {
            w: gradients[w].contiguous() if w in gradients else w.new_zeros(w.shape)
            for w, *by_process in zip(weights, *used, strict=True)
            if any(by_process)
        }
        loss, extras = outcome.result
        loss = loss * fraction
        buffers = [buffer for buffer in modules.buffers() if buffer.is_floating_point()]
        with torch.no_grad():
            means = [(buffer * fraction).contiguous() for buffer in buffers]
        self.shard.group.add_up([loss, *sums.values(), *means])
        writes = list(zip(buffers, means, strict=True))
        return Outcome((loss, extras), list((gradients | sums).items()), writes)
