# @package _global_
# A pretrained backbone with a light decoder: the best start for a small set. Give data.root.
defaults:
  - override /model: pretrained

augment:
  scale_range: [0.75, 1.5]
  rare_class_share: 0.3
  steps:
    - {name: RandomBrightnessContrast}
loss:
  name: cross_entropy+dice
optim:
  name: adamw
  lr: 4e-3
  betas: [0.9, 0.99]
  weight_decay: 0.01
  decay_norms_and_biases: false
  warmup_steps: 100
  clip_norm: 1.0
train:
  batch_size: 4
  steps: 2000
  val_every: 200
  precision: auto
validation:
  window: 512
