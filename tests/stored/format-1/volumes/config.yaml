format: 1
task: volumes
about: ''
weights: null
seed: 0
device: cpu
logger: tensorboard
model:
  name: dynunet
  width: 2
  residual: false
data:
  root: /srv/format-1/volumes/data
  val_share: 0.2
  split_seed: 0
  fold: null
  folds: 5
  scale: 1.0
  workers: null
  num_classes: null
  class_names: null
  class_values: null
  ignore_index: 255
  binary_threshold: null
  skip_unlabelled: false
  group_by: null
  window: null
  crop: 16
  spacing: null
  normalisation: auto
  cache_dir: null
optim:
  name: adamw
  lr: 0.01
  weight_decay: 0.0001
  momentum: 0.9
  nesterov: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  clip_norm: 12.0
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
  batch_size: 2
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
  foreground_share: 0.3333333333333333
  rotation: 15.0
  scale_range:
  - 0.85
  - 1.2
  flip: 0.0
  intensity: 0.15
loss:
  name: cross_entropy+dice
  class_weights: null
  gamma: 2.0
  top_k: 4096
  threshold: 0.3
  dice_weight: 1.0
  ohem_threshold: 0.7
  ohem_min_kept: 100000
  aux_weights: halving
  _target_: null
  args: {}
validation:
  overlap: 0.5
  flip: false
