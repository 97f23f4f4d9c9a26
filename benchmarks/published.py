"""Estimates what each published recipe needs on a GPU, and its time on smaller ones."""

from benchmarks.session import Session
from memfit.cli.api import composed_from
from memfit.cli.checking import validated
from memfit.config.base import Config
from memfit.data.geometry import shown
from memfit.task.base import task_of
from memfit.task.workload import Workload
from memfit.training.common_gpus import on_gpu
from memfit.training.optimisation import build_optimizer
from memfit.training.planning import Planning
from memfit.training.processes import Processes

_CLASSES = {"seg_segformer": 19, "seg_deeplab": 19, "seg_upernet": 150}
_GPUS = {"Time on 8 GB": 8, "6 GB": 6, "4 GB": 4}


def workload_of(name: str) -> tuple[Config, Workload]:
    config = validated(*composed_from(name, [f"data.num_classes={_CLASSES.get(name, 19)}"]))
    task = task_of(config)
    return config, task.build(task.assumed_metadata()[0]).workload


def recipes(session: Session) -> None:
    session.columns = {"Recipe": "", "Batch and crop": "", "Plain, GB": ".1f"}
    session.columns |= dict.fromkeys(_GPUS, ".2f")
    for name, _ in session.chosen(_CLASSES):
        config, work = workload_of(name)
        optimizer = build_optimizer(config.optim, work.network, config.model.rates())
        planning = Planning(work, optimizer, config.train, config.memory, Processes())
        gpus = (on_gpu(planning, size) for size in _GPUS.values())
        plans = [gpu.prepare(gpu.autoscaler()) for gpu in gpus]
        shape, plain = f"{config.train.batch_size} × {shown(work.crop)}", plans[0].plain_peak_bytes
        session.add(f"`{name}`", shape, plain / 1e9, *(plan.relative_time or 1 for plan in plans))
