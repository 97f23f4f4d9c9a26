# @package _global_
# A small UNet on generated scenes. It is the default.
defaults:
  - override /model: unet_small

data:
  generated: true
  num_classes: 5
  crop: 96
optim:
  lr: 0.01
train:
  batch_size: 16
  steps: 80
  val_every: 40
memory:
  micro_batch: 4
