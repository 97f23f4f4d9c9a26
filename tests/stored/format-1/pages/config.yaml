format: 1
task: pages
about: ''
weights: null
seed: 0
device: cpu
logger: tensorboard
model:
  name: vgsl
  spec: '[1,96,0,3 Cr5,5,8,2,2 Gn2 Cr3,3,16,2,2 Gn2 Lbx4 Lby4 Cr3,3,8]'
data:
  root: /srv/format-1/pages/data
  val_share: 0.1
  split_seed: 0
  fold: null
  folds: 5
  scale: 1.0
  workers: null
  val_root: null
  height: null
optim:
  name: adam
  lr: 0.01
  weight_decay: 1.0e-05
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
  schedule: constant
  warmup_steps: 0
  hold: 0.0
  min_lr: 0.0
  power: 0.9
  milestones: []
  factor: 0.5
  patience: 3
  cooldown: 0
train:
  batch_size: 1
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
pages:
  line_types: null
  region_types: null
  merge_lines: null
  merge_regions: null
  line_width: 8.0
  line_position: null
  padding: null
  resize: fail
  dice_weight: 0.0
augment:
  rotation: 0.0
  scale_range:
  - 1.0
  - 1.0
  steps: []
validation:
  threshold: 0.3
