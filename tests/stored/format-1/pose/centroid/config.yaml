format: 1
task: pose
about: ''
weights: null
seed: 0
device: cpu
logger: tensorboard
model:
  name: sleap_unet
  width: 2
  rate: 2.0
  max_stride: 4
data:
  root: /srv/format-1/pose/data
  val_share: 0.1
  split_seed: 0
  fold: null
  folds: 5
  scale: 1.0
  workers: null
  val_root: null
  far_points: refuse
  colour: auto
  num_nodes: null
  crop: auto
optim:
  name: adam
  lr: 0.01
  weight_decay: 0.0
  momentum: 0.9
  nesterov: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-07
  amsgrad: true
  clip_norm: null
  _target_: null
  args: {}
  groups: []
  decay_norms_and_biases: true
  layer_decay: 1.0
  frozen: []
  ema_decay: 0.96
  schedule: cosine
  warmup_steps: 50
  hold: 0.8
  min_lr: 0.0
  power: 0.9
  milestones: []
  factor: 0.5
  patience: 3
  cooldown: 0
train:
  batch_size: 4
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
pose:
  method: topdown
  output_stride: 2
  sigma: 2.5
  missing: ignore
  anchor: null
  paf_stride: 8
  paf_sigma: 75.0
  paf_weight: 1.0
  peak_weight: 10.0
  hard_weight: 0.0
  hard_ratio: 2.0
  min_hard: 2
  max_hard: null
  edges: null
  symmetries: null
augment:
  rotation: 15.0
  scale_range:
  - 1.0
  - 1.0
  shift: 0.0
  horizontal_flip: 0.0
  vertical_flip: 0.0
  steps: []
validation:
  threshold: 0.0
  max_instances: null
  oks_sigma: 0.025
centroid:
  data:
    scale: 0.5
instance:
  pose:
    output_stride: 4
