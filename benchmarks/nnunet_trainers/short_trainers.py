"""nnU-Net's trainer and ours, seeded and cut short."""

import json
from pathlib import Path

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks import measure
from benchmarks.cases import Problem, Variant
from benchmarks.gauge import HostGauge, bytes_of
from memfit.nnunet.memfit_trainer import nnUNetTrainerMemfit


class _Short:
    def initialize(self):
        measure.warm_up(Problem("unet", 2, 64, "cpu"), Variant("memfit"))
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 3, 4, 1
        super().initialize()
        self.measured, self.gauge = {"losses": [], "peak": 0}, HostGauge()

    def train_step(self, batch):
        if not self.measured["losses"]:
            self.gauge.start(held=bytes_of(self.network))
        self.gauge.reset_peak()
        result = super().train_step(batch)
        if not self.current_epoch:  # Plots and validation then load more of Python.
            self.measured["peak"] = max(self.measured["peak"], self.gauge.peak())
        self.measured["losses"].append(float(result["loss"]))
        Path(self.output_folder, "measured.json").write_text(json.dumps(self.measured))
        return result


class ShortPlain(_Short, nnUNetTrainer):
    def perform_actual_validation(self, save_probabilities=False):
        """Only its steps are wanted."""


class ShortMemfit(_Short, nnUNetTrainerMemfit):
    pass


class FourHundredSteps(nnUNetTrainer):
    def initialize(self):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        self.num_epochs, self.num_iterations_per_epoch = 20, 20
        self.num_val_iterations_per_epoch = 1
        super().initialize()
