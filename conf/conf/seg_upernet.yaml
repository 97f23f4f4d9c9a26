# @package _global_
# mmsegmentation's swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.
# Give data.root.
defaults:
  - override /model: hf_upernet_swin_t

data:
  crop: 512
  short_side: 512
  ade20k: true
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
  name: adamw
  lr: 6e-5
  weight_decay: 0.01
  groups:
    - {match: "backbone.*(norm|relative_position_bias)", decay_mult: 0}
  warmup_steps: 1500
  power: 1.0
train:
  batch_size: 16
  steps: 160000
  val_every: 16000
