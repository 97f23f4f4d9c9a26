# @package _global_
# A UNet on your own images and masks. Give data.root.
defaults:
  - override /model: unet

augment:
  scale_range: [0.75, 1.33]
optim:
  name: adamw
  lr: 1e-3
  weight_decay: 0.01
train:
  batch_size: 8
  steps: 2000
  val_every: 200
