# @package _global_
# mmsegmentation's deeplabv3_r50-d8_4xb2-40k_cityscapes-512x1024. Give data.root.
defaults:
  - override /model: deeplabv3_resnet50

data:
  crop: [512, 1024]
augment:
  scale_range: [0.5, 2.0]
  max_class_share: 0.75
  steps:
    - {name: RandomBrightnessContrast, brightness_limit: 0.125, contrast_limit: 0}
    - {name: RandomBrightnessContrast, brightness_limit: 0, contrast_limit: 0.5}
    - {name: ColorJitter, brightness: 0, contrast: 0, saturation: 0.5, hue: 0}
    - {name: ColorJitter, brightness: 0, contrast: 0, saturation: 0, hue: 0.1}
loss:
  aux_weights: [0.4]
optim:
  name: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 5e-4
  power: 0.9
  min_lr: 1e-4
train:
  batch_size: 8
  steps: 40000
  val_every: 4000
