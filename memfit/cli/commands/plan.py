"""Runs the `plan` command."""

import time
from pathlib import Path
from typing import Any

import torch

from memfit.autoscale.device.budget import Budget
from memfit.cli.commands.check import workload_without_data
from memfit.cli.schema import of_stage
from memfit.config.base import Config
from memfit.data.geometry import shown
from memfit.training.common_gpus import ASSUMED_SIZE, gpus_table, on_gpu, survey_gpus
from memfit.training.devices import choose_device, count_of, describe_device, parse_device
from memfit.training.optimisation import build_optimizer
from memfit.training.planning import Planning
from memfit.training.processes import Processes
from memfit.training.reporting import say
from memfit.training.run_folder import RunFolder


def plan(config: Config, run_dir: Path) -> dict[str, Any]:
    plans = {}
    for name in config.stages():
        if name:
            say(f"Stage {name}")
        plans[name] = _plan_stage(of_stage(config, name))
    largest = max(plans.values(), key=lambda plan: plan["peak_bytes"])
    return RunFolder(run_dir).write_json(
        "plan.json", largest | ({} if "" in plans else {"stages": plans})
    )


def _plan_stage(config: Config) -> dict[str, Any]:
    deadline = time.monotonic() + config.plan.seconds
    workload, assumed = workload_without_data(config)
    device = parse_device(config.device)
    is_estimate = device.type == "cuda" and device.index >= count_of("cuda")

    def planning_on(place: torch.device) -> Planning:
        for module in (workload.model, workload.loss_fn):
            module.to(place, config.train.dtype).train()
        optimizer = build_optimizer(config.optim, workload.network, config.model.rates())
        return Planning(workload, optimizer, config.train, config.memory, Processes())

    if is_estimate:
        sized = Budget.parse(config.memory.budget).unit in ("auto", "%")
        kind = f"cuda of {ASSUMED_SIZE} GB" if sized else "cuda"
        say(f"Device: {kind}. An estimate, with no GPU here.")
    else:
        device = (
            device if device.type == "cpu" else choose_device(config.device, config.train.dtype)
        )
        say(f"Device: {describe_device(device)}")
    train = config.train
    say(f"Recipe: batch {train.batch_size}, crop {shown(workload.crop)}, {train.precision}")
    if assumed:
        say(f"Without data, this assumes {' and '.join(assumed)}.")
    planning = on_gpu(planning_on(torch.device("cpu"))) if is_estimate else planning_on(device)
    auto = planning.autoscaler()
    chosen = planning.plan(auto, deadline - time.monotonic())
    if config.plan.explain:
        say(auto.explain(*planning.example()))
    say(chosen)
    gpus, is_complete = survey_gpus(planning_on(torch.device("cpu")), deadline)
    if gpus:
        say(gpus_table(gpus))
    if not is_complete:
        say("There was no time to plan for every GPU. For that, set plan.seconds=600")
    about = {"device": device.type, "estimate": is_estimate, "cards": gpus}
    return chosen.as_dict() | about
