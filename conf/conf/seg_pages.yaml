# @package _global_
# kraken 6's baseline recipe, on whole pages with PAGE or ALTO labels. Give data.root.
defaults:
  - override /task: pages
  - override /model: vgsl

optim:
  name: adam
  lr: 2e-4
  weight_decay: 1e-5
  schedule: constant
train:
  batch_size: 1
  epochs: 50
  val_every: epoch
