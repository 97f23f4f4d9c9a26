# @package _global_
# SLEAP's single-instance model, for one animal in each frame. Give data.root.
defaults:
  - override /task: pose
  - override /model: sleap_unet

optim:
  name: adam
  lr: 1e-3
  amsgrad: true
  eps: 1e-7
  warmup_steps: 50
  schedule: cosine
  hold: 0.8
  ema_decay: 0.96
train:
  batch_size: 4
  steps: 10000
  val_every: 200
