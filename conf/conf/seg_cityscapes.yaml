# @package _global_
# FC-HarDNet-70's published recipe: batch 16, crop 1024, bootstrapped cross-entropy.
defaults:
  - override /model: hardnet_xavier

about: >-
  FC-HarDNet-70's published Cityscapes recipe. The published 77.7 mIoU began from ImageNet
  weights; from random ones, expect less.
data:
  format: cityscapes
  num_classes: 19
  crop: 1024
  bgr: true
augment:
  scale_range: [0.5, 2.0]
  antialias: true
loss:
  name: bootstrapped
  top_k: 4096
  threshold: 0.3
optim:
  name: sgd
  lr: 0.02
  momentum: 0.9
  weight_decay: 5e-4
  schedule: polynomial
  power: 0.9
train:
  batch_size: 16
  steps: 90000
  val_every: 500
