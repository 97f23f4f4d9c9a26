format: 1
task: segmentation
about: ''
weights: null
seed: 0
device: cpu
logger: tensorboard
model:
  name: unet
  width: 2
  depth: 2
  norm: batch
data:
  root: /srv/format-1/segmentation/data
  val_share: 0.15
  split_seed: 0
  fold: null
  folds: 5
  scale: 1.0
  workers: null
  format: auto
  generated: false
  _target_: null
  args: {}
  skip_unlabelled: false
  num_classes: null
  class_names: null
  class_values: null
  colours: null
  ignore_index: 255
  binary_threshold: null
  group_by: null
  crop: auto
  short_side: null
  channels: null
  window: null
  mean: null
  std: null
  bgr: false
optim:
  name: adamw
  lr: 0.01
  weight_decay: 0.01
  momentum: 0.9
  nesterov: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  clip_norm: null
  _target_: null
  args: {}
  groups: []
  decay_norms_and_biases: true
  layer_decay: 1.0
  frozen: []
  ema_decay: null
  schedule: polynomial
  warmup_steps: 0
  hold: 0.0
  min_lr: 0.0
  power: 0.9
  milestones: []
  factor: 0.5
  patience: 3
  cooldown: 0
train:
  batch_size: 8
  steps: 30
  epochs: null
  min_epoch_steps: null
  val_every: 30
  precision: fp32
  patience: null
  min_delta: 0.0
  min_steps: 0
  max_non_finite: 20
  save_minutes: 5.0
memory:
  budget: auto
  micro_batch: null
  accumulation_steps: null
  bands: null
  checkpointing: auto
  offload: true
  exact: true
augment:
  scale_range:
  - 0.75
  - 1.33
  antialias: false
  horizontal_flip: 0.5
  vertical_flip: 0.0
  rare_class_share: 0.0
  max_class_share: 1.0
  steps: []
loss:
  name: cross_entropy
  class_weights: null
  gamma: 2.0
  top_k: 4096
  threshold: 0.3
  dice_weight: 1.0
  ohem_threshold: 0.7
  ohem_min_kept: 100000
  aux_weights: []
  _target_: null
  args: {}
validation:
  window: null
  overlap: 0.3333333333333333
  flip: false
  scales:
  - 1.0
