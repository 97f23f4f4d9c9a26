# @package _global_
# A 3-D UNet on NIfTI volumes or TIFF stacks, made to suit their size and spacing. Give data.root.
defaults:
  - override /task: volumes
  - override /model: dynunet

loss:
  name: cross_entropy+dice
  aux_weights: halving
optim:
  name: adamw
  lr: 2e-3
  weight_decay: 1e-4
  clip_norm: 12
train:
  batch_size: 2
  steps: 25000
  val_every: 1000
