# @package _global_
# SLEAP's top-down pair: one model finds the animals, and one their parts. Give data.root.
defaults:
  - pose_single

pose:
  method: topdown
centroid:
  data:
    scale: 0.5
instance:
  model:
    width: 24
  pose:
    output_stride: 4
