# @package _global_
# mmsegmentation's segformer_mit-b0_8xb1-160k_cityscapes-1024x1024. Give data.root.
defaults:
  - override /model: hf_segformer_b0

data:
  crop: 1024
augment:
  scale_range: [0.5, 2.0]
  max_class_share: 0.75
  steps:
    - {name: RandomBrightnessContrast, brightness_limit: 0.125, contrast_limit: 0}
    - {name: RandomBrightnessContrast, brightness_limit: 0, contrast_limit: 0.5}
    - {name: ColorJitter, brightness: 0, contrast: 0, saturation: 0.5, hue: 0}
    - {name: ColorJitter, brightness: 0, contrast: 0, saturation: 0, hue: 0.1}
optim:
  name: adamw
  lr: 6e-5
  weight_decay: 0.01
  groups:
    - {match: head, lr_mult: 10}
    - {match: norm, decay_mult: 0}
  warmup_steps: 1500
  power: 1.0
train:
  batch_size: 8
  steps: 160000
  val_every: 16000
validation:
  window: 1024
  overlap: 0.25
