format: 1
task: segmentation
about: ''
weights: null
seed: 0
device: cpu
model:
  name: unet
  width: 2
  depth: 1
  norm: batch
data:
  root: null
  format: auto
  generated: true
  _target_: null
  args: {}
  skip_unlabelled: false
  num_classes: 3
  class_names: null
  class_values: null
  colours: null
  ignore_index: 255
  binary_threshold: null
  val_share: 0.15
  split_seed: 0
  group_by: null
  crop: 16
  scale: 1.0
  channels: null
  window: null
  mean: null
  std: null
  bgr: false
  workers: null
optim:
  name: adamw
  lr: 0.05
  weight_decay: 0.0
  momentum: 0.9
  nesterov: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  clip_norm: null
  schedule: polynomial
  warmup_steps: 0
  min_lr: 0.0
  power: 0.9
  milestones: []
  factor: 0.5
  patience: 3
train:
  batch_size: 4
  steps: 20
  epochs: null
  val_every: 40
  precision: fp32
  patience: null
  min_delta: 0.0
  min_steps: 0
  max_non_finite: 20
  save_minutes: 5.0
memory:
  budget: auto
  micro_batch: 4
  accumulation_steps: null
  checkpointing: auto
  offload: true
  exact: true
augment:
  scale_range:
  - 1.0
  - 1.0
  horizontal_flip: 0.5
  vertical_flip: 0.0
  rare_class_share: 0.0
  steps: []
loss:
  name: cross_entropy
  class_weights: null
  gamma: 2.0
  top_k: 4096
  threshold: 0.3
  dice_weight: 1.0
validation:
  window: null
  overlap: 0.3333333333333333
  flip: false
  scales:
  - 1.0
