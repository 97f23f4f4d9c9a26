"""What each published recipe needs on a card, and how it fits smaller ones. These are estimates."""

import argparse

import torch

from memfit.autoscale.errors import BudgetError
from memfit.cli.api import composed_from
from memfit.cli.checking import validated
from memfit.data.geometry import shown
from memfit.training.common_gpus import on_gpu
from memfit.training.planning import Planning
from memfit.training.processes import Processes

CLASSES = {"seg_segformer": 19, "seg_deeplab": 19, "seg_upernet": 150}
_CARDS = 8, 6, 4


def row(name: str) -> list[str]:
    config = validated(*composed_from(name, [f"data.num_classes={CLASSES[name]}"]))
    recipe = config.recipe()
    work = recipe.workload(recipe.assumed_metadata()[0])
    optimizer: torch.optim.Optimizer = config.optim.build(work.network)
    planning, plain, cells = (
        Planning(work, optimizer, config.train, config.memory, Processes()),
        0,
        [],
    )
    for size in _CARDS:
        card = on_gpu(planning, size)
        try:
            plan = card.prepare(card.autoscaler())
        except BudgetError as error:
            cells.append(f"needs {error.minimum_bytes / 1e9:.1f} GB")
        else:
            plain = plan.plain_peak_bytes
            cells.append(f"{plan.relative_time or 1:.2f}")
    return [
        f"`{name}`",
        f"{config.train.batch_size} × {shown(work.crop)}",
        f"{plain / 1e9:.1f}",
        *cells,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(CLASSES))
    print(
        "| Recipe | Batch and crop | Plain, GB | Time on 8 GB | 6 GB | 4 GB |\n" + "|---" * 6 + "|"
    )
    for name in parser.parse_args().recipes:
        print(f"| {' | '.join(row(name))} |", flush=True)


if __name__ == "__main__":
    main()
