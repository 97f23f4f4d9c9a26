"""Cellpose's own `train_seg` and network, on a narrower and shallower encoder."""

import sys
from pathlib import Path

import numpy as np
import tifffile
import torch
from cellpose import train, vit
from segment_anything.build_sam import _build_sam

data, steps = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
vit.sam_model_registry = {"vit_l": lambda checkpoint: _build_sam(192, 6, 3, [2, 5])}
image, mask = (
    np.stack([tifffile.imread(data / "img2d.tif")] * 3),
    tifffile.imread(data / "mask2d.tif"),
)
samples = dict(train_data=[image], train_labels=[mask], test_data=[image], test_labels=[mask])
sizes = dict(batch_size=8, n_epochs=steps, nimg_per_epoch=8, nimg_test_per_epoch=8)
train.train_seg(vit.CPSAM(), **samples, **sizes, channel_axis=0, learning_rate=1e-4)
