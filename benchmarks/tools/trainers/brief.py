"""nnU-Net's trainer has no options for its seed and its length."""

import os

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class Brief(nnUNetTrainer):
    def initialize(self):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        self.num_epochs, self.num_val_iterations_per_epoch = int(os.environ.get("EPOCHS", 1)), 1
        self.num_iterations_per_epoch = int(os.environ["STEPS"])
        super().initialize()
