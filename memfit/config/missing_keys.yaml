# A stored run that lacks a key ran with the value below. Never change one of these.
# A new key gets an entry here too: the value under which memfit behaves as it did without it.
shared:
  about: ''
  weights: null
  seed: 0
  device: auto
  logger: tensorboard
  optim: {name: adamw, lr: 0.001, weight_decay: 0.0, momentum: 0.9, nesterov: false, betas: [0.9,
      0.999], eps: 1.0e-08, amsgrad: false, clip_norm: null, _target_: null, args: {}, groups: [],
    decay_norms_and_biases: true, layer_decay: 1.0, frozen: [], ema_decay: null, schedule: polynomial,
    warmup_steps: 0, hold: 0.0, min_lr: 0.0, power: 0.9, milestones: [], factor: 0.5, patience: 3,
    cooldown: 0, warmup_share: null, stages_by_number: false}
  train: {batch_size: 8, steps: 2000, epochs: null, min_epoch_steps: null, val_every: 500, precision: fp32,
    patience: null, min_delta: 0.0, min_steps: 0, max_non_finite: 20, save_minutes: 5.0}
  memory: {budget: auto, micro_batch: null, accumulation_steps: null, bands: null, checkpointing: auto,
    offload: true, exact: true}
tasks:
  segmentation:
    data: {root: null, val_share: 0.15, split_seed: 0, fold: null, folds: 5, scale: 1.0, workers: null,
      format: auto, generated: false, _target_: null, args: {}, skip_unlabelled: false, num_classes: null,
      class_names: null, class_values: null, colours: null, ignore_index: 255, binary_threshold: null,
      group_by: null, crop: auto, short_side: null, channels: null, window: null, mean: null, std: null,
      bgr: false, ade20k: false}
    augment: {scale_range: [1.0, 1.0], antialias: false, horizontal_flip: 0.5, vertical_flip: 0.0,
      rare_class_share: 0.0, max_class_share: 1.0, steps: []}
    loss: {name: cross_entropy, class_weights: null, gamma: 2.0, top_k: 4096, threshold: 0.3, dice_weight: 1.0,
      ohem_threshold: 0.7, ohem_min_kept: 100000, aux_weights: [], _target_: null, args: {}}
    validation: {window: null, overlap: 0.3333333333333333, flip: false, scales: [1.0]}
  volumes:
    data: {root: null, val_share: 0.2, split_seed: 0, fold: null, folds: 5, scale: 1.0, workers: null,
      num_classes: null, class_names: null, class_values: null, ignore_index: 255, binary_threshold: null,
      skip_unlabelled: false, group_by: null, window: null, crop: auto, spacing: null, normalisation: auto,
      cache_dir: null}
    augment: {foreground_share: 0.3333333333333333, rotation: 15.0, scale_range: [0.85, 1.2], flip: 0.0,
      intensity: 0.15}
    loss: {name: cross_entropy, class_weights: null, gamma: 2.0, top_k: 4096, threshold: 0.3, dice_weight: 1.0,
      ohem_threshold: 0.7, ohem_min_kept: 100000, aux_weights: [], _target_: null, args: {}}
    validation: {overlap: 0.5, flip: false}
  pose:
    data: {root: null, val_share: 0.1, split_seed: 0, fold: null, folds: 5, scale: 1.0, workers: null,
      val_root: null, far_points: refuse, colour: auto, num_nodes: null, crop: auto, mean: null,
      std: null}
    pose: {method: single, output_stride: 2, sigma: 2.5, missing: ignore, anchor: null, paf_stride: 8,
      paf_sigma: 75.0, paf_weight: 1.0, peak_weight: 0.0, hard_weight: 0.0, hard_ratio: 2.0, min_hard: 2,
      max_hard: null, edges: null, symmetries: null}
    augment: {rotation: 15.0, scale_range: [1.0, 1.0], shift: 0.0, horizontal_flip: 0.0, vertical_flip: 0.0,
      steps: []}
    validation: {threshold: 0.2, max_instances: null, oks_sigma: 0.025}
    centroid: {}
    instance: {}
  pages:
    data: {root: null, val_share: 0.1, split_seed: 0, fold: null, folds: 5, scale: 1.0, workers: null,
      val_root: null, height: null}
    pages: {line_types: null, region_types: null, merge_lines: null, merge_regions: null, line_width: 8.0,
      line_position: null, padding: null, resize: fail, dice_weight: 0.0}
    augment: {rotation: 0.0, scale_range: [1.0, 1.0], steps: []}
    validation: {threshold: 0.3}
models:
  unet: {width: 32, depth: 4, norm: batch}
  hardnet: {xavier: false}
  hardnet_unet: {variant: '68'}
  sleap_unet: {width: 16, rate: 2.0, max_stride: 16}
  vgsl: {spec: null}
  pretrained: {backbone: facebook/dinov2-small, backbone_lr_mult: 0.01, pretrained: true, args: {}}
  smp: {arch: unet, encoder: resnet34, pretrained: true, args: {}, stride: 32}
  hf: {repo: null, arch: null, pretrained: true, args: {}, stride: 32}
  torchvision: {arch: deeplabv3_resnet50, pretrained: true, args: {}}
  dynunet: {width: null, residual: false}
  custom: {_target_: '', args: {}, stride: 32}
