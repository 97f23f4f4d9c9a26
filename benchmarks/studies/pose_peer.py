"""Trains sleap-nn with the settings that pose.py has written. It runs in sleap-nn's environment."""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

from sleap_nn.config.get_config import get_trainer_config
from sleap_nn.config.trainer_config import CosineAnnealingWarmupConfig
from sleap_nn.inference.run import predict
from sleap_nn.train import train
from sleap_nn.training.lightning_modules import LightningModel

_STEPS_AN_EPOCH = 25
"""Its rate changes once an epoch."""


def _heads(stage: dict) -> dict:
    pose = stage["pose"]
    maps = {"sigma": pose["sigma"], "output_stride": pose["output_stride"]}
    anchored = {"confmaps": maps | {"anchor_part": pose["anchor"]}}
    fields = {"sigma": pose["paf_sigma"], "output_stride": pose["paf_stride"], "loss_weight": 1.0}
    return {
        "single": {"single_instance": {"confmaps": maps}},
        "centroid": {"centroid": anchored},
        "instance": {"centered_instance": anchored},
        "bottomup": {"bottomup": {"confmaps": maps | {"loss_weight": 1.0}, "pafs": fields}},
    }[stage["stage"]]


def _train(stage: dict, folder: Path) -> float:
    """Return the median seconds from one step's start to the next."""
    model, optim, turn = stage["model"], stage["optim"], stage["augment"]["rotation"]
    epochs, starts = stage["train"]["steps"] // _STEPS_AN_EPOCH, []
    unet = dict(filters=model["width"], filters_rate=model["rate"], max_stride=model["max_stride"])

    def on_start(*arguments: object) -> None:
        starts.append(time.perf_counter())

    def with_our_schedule(**settings: object) -> object:
        """`train` offers no cosine schedule, although the configuration has one."""
        config, warmup = get_trainer_config(**settings), optim["warmup_steps"] // _STEPS_AN_EPOCH
        config.lr_scheduler.cosine_annealing_warmup = CosineAnnealingWarmupConfig(
            warmup_epochs=warmup, warmup_start_lr=optim["lr"] / warmup / 2
        )
        return config

    with (
        mock.patch.object(LightningModel, "on_train_batch_start", on_start),
        mock.patch("sleap_nn.train.get_trainer_config", with_our_schedule),
    ):
        train(
            train_labels_path=[str(folder / "train.slp")],
            val_labels_path=[str(folder / "watched.slp")],
            data_pipeline_fw="torch_dataset_cache_img_memory",
            ensure_grayscale=True,
            scale=stage["data"]["scale"],
            crop_size=stage["crop"] if stage["stage"] == "instance" else None,
            geometry_aug=dict(rotation_min=-turn, rotation_max=turn, scale_min=1.0, scale_max=1.0),
            backbone_config={"unet": unet | {"output_stride": stage["pose"]["output_stride"]}},
            head_configs=_heads(stage),
            init_weight="xavier",
            batch_size=stage["train"]["batch_size"],
            train_steps_per_epoch=_STEPS_AN_EPOCH,
            min_train_steps_per_epoch=_STEPS_AN_EPOCH,
            max_epochs=epochs,
            learning_rate=optim["lr"],
            amsgrad=optim["amsgrad"],
            trainer_accelerator="cpu",
            enable_progress_bar=False,
            seed=stage["seed"],
            save_ckpt=True,
            ckpt_save_last=True,
            ckpt_dir=str(folder),
            run_name=stage["stage"],
        )
    run = folder / stage["stage"]
    (run / "last.ckpt").replace(run / "best.ckpt")  # Which is what `predict` reads.
    return statistics.median(after - before for before, after in pairwise(starts))


if __name__ == "__main__":
    place = Path(sys.argv[1])
    stages = json.loads((place / "stages.json").read_text())
    (place / "seconds.json").write_text(json.dumps([_train(stage, place) for stage in stages]))
    models = [str(place / stage["stage"]) for stage in stages]
    predict(str(place / "val.slp"), model_paths=models, device="cpu").save(str(place / "found.slp"))
