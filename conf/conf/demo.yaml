# @package _global_
# A small UNet on generated scenes. It is the default.
defaults:
  - override /model: unet_small

about: >-
  This is the demo. Give conf= for another recipe. It asks for memory.micro_batch=4, to show a split
  step even where the whole batch fits, which takes longer. memory.budget=auto lifts that.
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
