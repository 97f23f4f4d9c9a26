"""Parity for user code with effects: two copies of all that it touches, one for each loop."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from memfit import Autoscaler
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.driver import pipeline
from memfit.autoscale.state.step import own_loss
from tests.autoscale.small import batch
from tests.parity import (
    assert_same,
    cross_entropy,
    descend,
    placed,
    plain_step,
    seed_everything,
    state_of,
)

ROUTES = {
    "whole": {},
    "micro-batches": {"micro_batch": 2},
    "recompute": {"checkpointing": True},
    "bands": {"bands": 3},
    "smallest": {"budget": "min"},
}


@dataclass
class World:
    model: Any
    loss_fn: Any = cross_entropy
    batch: Any = lambda step: batch(seed=step)
    before: Any = lambda step: None
    """Runs before each step."""
    seen: Any = field(default_factory=list)
    """Whatever else the code changes: any tree of tensors and numbers, or a function for it."""
    zeroes_gradients: bool = True

    def state(self, loss, given):
        attributes = [
            {key: value for key, value in vars(module).items() if not key.startswith("_")}
            for root in (self.model, self.loss_fn)
            if isinstance(root, torch.nn.Module)
            for module in root.modules()
        ]
        seen = self.seen() if callable(self.seen) else self.seen
        rest = seen, attributes, given, dict(self.model.named_parameters())
        state = state_of(loss, self.model, self.loss_fn)
        for path, leaf in private.tree_flatten_with_path(rest)[0]:
            if isinstance(leaf, Tensor):
                assert type(leaf) in (Tensor, torch.nn.Parameter), path
                state[str(path)] = leaf.detach().clone()
            elif isinstance(leaf, int | float):
                state[str(path)] = torch.tensor(leaf, dtype=torch.float64)
        return state


def assert_same_world(build, steps=4, **options):
    """Returns the autoscaler. The batch, the weights and the modules' attributes count too."""
    worlds = []
    for _ in range(2):
        seed_everything(100)
        worlds.append(build())
        placed((worlds[-1].model, worlds[-1].loss_fn))
    plain, ours = worlds
    auto = Autoscaler(ours.model, ours.loss_fn, **options)

    def take_plain_step(inputs, targets):
        return plain_step(plain.model, plain.loss_fn or own_loss, inputs, targets)

    for step in range(steps):
        states = []
        for world, run in ((plain, take_plain_step), (ours, auto.backward)):
            seed_everything(step)
            world.before(step)
            given = world.batch(step)
            states.append(world.state(run(*given), given))
            if world.zeroes_gradients:
                descend(world.model, world.loss_fn)
        assert_same(states[1], states[0])
    return auto


def count_plans(monkeypatch):
    """A list that gets an item whenever a graph is compiled."""
    compiled, compile_graph = [], pipeline.compile_graph

    def counting(graph, *args, **kwargs):
        compiled.append(graph)
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(pipeline, "compile_graph", counting)
    return compiled
