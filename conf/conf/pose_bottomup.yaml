# @package _global_
# SLEAP's bottom-up model, which finds all parts at once and then groups them. Give data.root.
defaults:
  - override /task: pose
  - override /model: sleap_unet_deep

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
pose:
  method: bottomup
  peak_weight: 10
  output_stride: 4
  paf_stride: 8
